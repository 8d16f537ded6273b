namespace Draftline.Client;

/// <summary>Whether the model calls tools.</summary>
public enum ToolMode
{
    /// <summary>It answers with text or with calls.</summary>
    Auto,

    /// <summary>It is not shown the tools, and answers with text.</summary>
    None,

    /// <summary>It answers with calls alone.</summary>
    Required,
}
