namespace Draftline.Client;

/// <summary>Generates text as a stream, or one round of proposing and verifying at a time.</summary>
/// <remarks>
/// A cancel throws <see cref="OperationCanceledException"/>, a deadline <see cref="TimeoutException"/>, and
/// any other failure of a call <see cref="DraftlineException"/>.
/// </remarks>
public interface ISpeculativeInferenceEngine
{
    /// <summary>Streams the output, one chunk for each token. Leaving the loop stops the work.</summary>
    /// <param name="context">What to continue, and how.</param>
    /// <param name="ct">Cancels the call.</param>
    IAsyncEnumerable<TokenChunk> StreamInferenceAsync(
        InferenceSessionContext context, CancellationToken ct = default);

    /// <summary>Asks the drafter for a tree of tokens that may come next.</summary>
    /// <param name="context">What to continue, and how.</param>
    /// <param name="lookaheadK">How deep to draft.</param>
    /// <param name="ct">Cancels the call.</param>
    ValueTask<DraftCandidateTree> ProposeDraftCandidatesAsync(
        InferenceSessionContext context, int lookaheadK, CancellationToken ct = default);

    /// <summary>Checks a tree in one pass of the target, and returns the stream's next tokens.</summary>
    /// <param name="context">What to continue, and how.</param>
    /// <param name="candidates">A tree from any source. If it is empty, the answer is one token.</param>
    /// <param name="ct">Cancels the call.</param>
    ValueTask<SpeculativeVerificationResult> VerifyCandidatesParallelAsync(
        InferenceSessionContext context, DraftCandidateTree candidates, CancellationToken ct = default);
}
