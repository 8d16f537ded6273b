namespace Draftline.Client;

/// <summary>A call failed, and any retries with it.</summary>
/// <param name="error">Why.</param>
/// <param name="message">The reason in words.</param>
/// <param name="innerException">The transport's own exception.</param>
public sealed class DraftlineException(DraftlineError error, string message, Exception? innerException = null)
    : Exception(message, innerException)
{
    /// <summary>Why the call failed.</summary>
    public DraftlineError Error { get; } = error;

    /// <summary>How long the server asked its caller to wait. Negative: do not try again.</summary>
    public TimeSpan? RetryAfter { get; init; }

    /// <summary>Whether the same call may succeed later.</summary>
    public bool IsTransient =>
        Error is DraftlineError.Overloaded or DraftlineError.Unavailable && !(RetryAfter < TimeSpan.Zero);
}
