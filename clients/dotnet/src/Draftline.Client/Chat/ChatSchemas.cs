using System.Text.Json;
using Microsoft.Extensions.AI;

namespace Draftline.Client;

/// <summary>Prepares the schemas of types and functions for the server.</summary>
internal static class ChatSchemas
{
    private static readonly AIJsonSchemaTransformOptions Closing = new() { DisallowAdditionalProperties = true };

    // Under these, one object's properties may be listed in several places.
    private static readonly string[] Combinators = ["allOf", "anyOf", "oneOf"];

    /// <summary>.NET leaves objects open, so a model could spend its tokens on properties nobody reads.</summary>
    public static string Closed(JsonElement schema)
    {
        var text = schema.GetRawText();
        bool Uses(string keyword) => text.Contains($"\"{keyword}\"", StringComparison.Ordinal);
        return Uses("properties") && !Combinators.Any(Uses)
            ? AIJsonUtilities.TransformSchema(schema, Closing).GetRawText()
            : text;
    }
}
