namespace Draftline.Client;

/// <summary>A call of a tool.</summary>
/// <param name="Id">Ties the result to the call.</param>
/// <param name="Name">The tool.</param>
/// <param name="Arguments">A JSON object. In a reply it always fits the tool's parameters.</param>
public sealed record ToolCall(string Id, string Name, string Arguments);
