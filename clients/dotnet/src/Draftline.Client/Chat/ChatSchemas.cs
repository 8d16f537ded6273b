using System.Text.Json;
using System.Text.Json.Nodes;

namespace Draftline.Client;

/// <summary>Prepares the schemas of types and functions for the server.</summary>
internal static class ChatSchemas
{
    private const string TimeOfDay = @"^([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,7})?$";

    private static readonly string[] Combinators = ["allOf", "anyOf", "oneOf"];
    private static readonly string[] MemberKeywords = ["items", "prefixItems", "additionalProperties"];
    private static readonly string[] MemberMaps = ["properties", "patternProperties"];

    public static string Prepare(JsonElement schema)
    {
        if (schema.ValueKind is not JsonValueKind.Object)
        {
            return schema.GetRawText();
        }

        var root = JsonObject.Create(schema)!;
        Rebase(root);
        var nodes = Within(root);
        var open = nodes.SelectMany(MustStayOpen).ToHashSet();
        foreach (var node in nodes)
        {
            // .NET leaves objects open, so a model could spend its tokens on properties nobody reads.
            if (node.ContainsKey("properties") && !open.Contains(node))
            {
                node.TryAdd("additionalProperties", false);
            }

            // A reference to a list is exported with this filler, and the server takes none beside a circular one.
            if (node.ContainsKey("$ref") && node["items"] is JsonObject { Count: 0 })
            {
                node.Remove("items");
            }

            // TimeOnly is exported with this format, but cannot read the offset that it requires.
            if (Text(node["format"]) is "time")
            {
                node.Remove("format");
                node.TryAdd("pattern", TimeOfDay);
            }
        }

        return root.ToJsonString();
    }

    /// <summary>GetResponseAsync moves a root that is no object under "data", and leaves its pointers behind.</summary>
    private static void Rebase(JsonObject root)
    {
        // Only what was once a root has a $schema of its own.
        if (root["properties"] is not JsonObject { Count: 1 } properties
            || properties["data"] is not JsonObject data
            || !data.ContainsKey("$schema")
            || data.ContainsKey("$id"))
        {
            return;
        }

        foreach (var node in Reach(data, node => Members(node).Concat(Branches(node))))
        {
            // A pointer that already starts from the new root leads nowhere from the old one.
            if (Target(node, data) is not null)
            {
                node["$ref"] = $"#/properties/data{Text(node["$ref"])![1..]}";
            }
        }
    }

    /// <summary>The schemas that this one needs open, since closing them would change what else it allows.</summary>
    private static IEnumerable<JsonObject> MustStayOpen(JsonObject node)
    {
        var views = Reach(node, SameValue);
        // Only one branch of anyOf has to hold, whereas oneOf also depends on those that fail.
        var parts = Items(node["allOf"]).Length + Items(node["oneOf"]).Length
            + (node.ContainsKey("anyOf") ? 1 : 0) + (node.ContainsKey("$ref") ? 1 : 0);
        var hasOwn = node.ContainsKey("properties") || Members(node).Any(member => member is JsonObject { Count: > 0 });
        if (parts + (hasOwn ? 1 : 0) > 1)
        {
            // A member that two parts describe has its own properties in two places.
            var shared = views.SelectMany(Members).OfType<JsonObject>()
                .GroupBy(member => member.Parent is JsonObject ? member.GetPropertyName() : "items")
                .Where(members => members.Count() > 1);
            return views.Concat(shared.SelectMany(members => members.SelectMany(Within)));
        }

        var required = Items(node["required"]).Select(Text).OfType<string>();
        return views.Where(view => view["properties"] is JsonObject listed && !required.All(listed.ContainsKey));
    }

    private static HashSet<JsonObject> Within(JsonObject node) =>
        Reach(node, next => Members(next).Concat(SameValue(next)));

    // Walking by keyword keeps a property's name, or a default value, from passing for a schema.
    private static IEnumerable<JsonNode?> Members(JsonObject node) => MemberMaps
        .SelectMany(keyword => node[keyword] as JsonObject ?? [], (_, member) => member.Value)
        .Concat(MemberKeywords.SelectMany(keyword => Items(node[keyword])));

    private static IEnumerable<JsonNode?> Branches(JsonObject node) =>
        Combinators.SelectMany(keyword => Items(node[keyword]));

    private static IEnumerable<JsonNode?> SameValue(JsonObject node) => Branches(node).Append(Target(node, node.Root));

    private static JsonNode? Target(JsonObject node, JsonNode root) =>
        Text(node["$ref"])?.Split('/') is ["#", .. var steps] ? steps.Aggregate((JsonNode?)root, Step) : null;

    private static JsonNode? Step(JsonNode? from, string step) => from switch
    {
        JsonObject map => map[Uri.UnescapeDataString(step).Replace("~1", "/").Replace("~0", "~")],
        JsonArray list when int.TryParse(step, out var index) => list.ElementAtOrDefault(index),
        _ => null,
    };

    private static HashSet<JsonObject> Reach(JsonObject start, Func<JsonObject, IEnumerable<JsonNode?>> next)
    {
        HashSet<JsonObject> seen = [start];
        Queue<JsonObject> pending = new(seen);
        while (pending.TryDequeue(out var node))
        {
            foreach (var found in next(node).OfType<JsonObject>().Where(seen.Add))
            {
                pending.Enqueue(found);
            }
        }

        return seen;
    }

    private static JsonNode?[] Items(JsonNode? node) => node switch
    {
        null => [],
        JsonArray list => [.. list],
        _ => [node],
    };

    private static string? Text(JsonNode? node) => node?.GetValueKind() is JsonValueKind.String ? (string?)node : null;
}
