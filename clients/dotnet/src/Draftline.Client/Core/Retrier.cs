namespace Draftline.Client;

/// <summary>Decides whether to try again, and waits. Every call is stateless, so any may repeat.</summary>
/// <remarks>gRPC's own retries end with a stream's first chunk, and would multiply with these.</remarks>
internal sealed class Retrier(
    RetryOptions options, TimeProvider time, Action<DraftlineException, TimeSpan>? onRetry = null)
{
    public async ValueTask<T> RunAsync<T>(Func<Task<T>> call, DateTimeOffset? deadline, CancellationToken ct)
    {
        for (var failures = 1; ; failures++)
        {
            try
            {
                return await call().ConfigureAwait(false);
            }
            catch (DraftlineException failure) when (Allows(failure, failures))
            {
                await WaitAsync(failure, failures, deadline, ct).ConfigureAwait(false);
            }
        }
    }

    public bool Allows(DraftlineException failure, int failures) =>
        failure.IsTransient && failures < options.MaxAttempts;

    public Task WaitAsync(
        DraftlineException failure, int failures, DateTimeOffset? deadline, CancellationToken ct)
    {
        ct.ThrowIfCancellationRequested();
        var wait = failure.RetryAfter ?? Backoff(failures);
        if (time.GetUtcNow() + wait >= deadline)
        {
            throw new TimeoutException($"The deadline leaves no time to retry: {failure.Message}", failure);
        }

        onRetry?.Invoke(failure, wait);
        return Task.Delay(wait, time, ct);
    }

    private TimeSpan Backoff(int failures)
    {
        var doubled = Math.ScaleB(options.InitialBackoff.TotalSeconds, failures - 1);
        var longest = TimeSpan.FromSeconds(Math.Min(doubled, options.MaxBackoff.TotalSeconds));
        // All the streams of a dead replica fail at once, and should not all come back at once.
        return longest * (1 - (Random.Shared.NextDouble() / 2));
    }
}
