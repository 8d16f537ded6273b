using System.Runtime.CompilerServices;

namespace Draftline.Client.Tests;

/// <summary>Breaks each call after the next of these numbers of chunks. Once they run out, it holds.</summary>
internal sealed class FlakyLink(ISpeculativeInferenceEngine engine, params int[] cuts)
{
    /// <summary>Null: the stream just ends.</summary>
    public Exception? Failure { get; init; } = new DraftlineException(DraftlineError.Unavailable, "gone");

    public RetryOptions Retry { get; } = new();

    public InstantClock Clock { get; } = new();

    public List<InferenceSessionContext> Requests { get; } = [];

    public int OpenCalls { get; private set; }

    public IAsyncEnumerable<TokenChunk> ReadAsync(
        InferenceSessionContext context, CancellationToken ct = default) =>
        ResumingStream.ReadAsync(CallAsync, context, new Retrier(Retry, Clock), ct);

    private async IAsyncEnumerable<TokenChunk> CallAsync(
        InferenceSessionContext context, [EnumeratorCancellation] CancellationToken ct)
    {
        int? cut = Requests.Count < cuts.Length ? cuts[Requests.Count] : null;
        Requests.Add(context);
        OpenCalls++;
        try
        {
            await foreach (var chunk in engine.StreamInferenceAsync(context, ct).Take(cut ?? int.MaxValue))
            {
                yield return chunk;
            }

            if (cut is not null && Failure is not null)
            {
                throw Failure;
            }
        }
        finally
        {
            OpenCalls--;
        }
    }
}
