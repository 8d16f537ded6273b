namespace Draftline.Client;

/// <summary>Why an output ended.</summary>
public enum FinishReason
{
    /// <summary>An end-of-sequence token, a stop token or a stop string.</summary>
    Stop,

    /// <summary>It reached its limit, or the end of the model's context.</summary>
    Length,

    /// <summary>The model called tools.</summary>
    ToolCalls,
}
