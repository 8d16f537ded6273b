namespace Draftline.Client;

/// <summary>How a call is tried again, or a stream resumed, after a transient failure.</summary>
public sealed class RetryOptions
{
    /// <summary>The most failures in a row. Each new token starts the count again; 1 never retries.</summary>
    public int MaxAttempts { get; set; } = 8;

    /// <summary>The longest first wait, which then doubles. A server's pushback replaces it.</summary>
    public TimeSpan InitialBackoff { get; set; } = TimeSpan.FromMilliseconds(100);

    /// <summary>Where the doubling stops.</summary>
    public TimeSpan MaxBackoff { get; set; } = TimeSpan.FromSeconds(5);
}
