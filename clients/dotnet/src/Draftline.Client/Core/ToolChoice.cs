namespace Draftline.Client;

/// <summary>What the model may do with the tools.</summary>
/// <param name="Mode">Whether it may, must or must not call.</param>
/// <param name="Name">With <see cref="ToolMode.Required"/>: it must call this tool, once.</param>
/// <param name="SingleCall">Allow at most one call in the answer.</param>
public sealed record ToolChoice(ToolMode Mode, string? Name = null, bool SingleCall = false);
