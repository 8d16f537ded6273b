using System.Runtime.CompilerServices;

namespace Draftline.Client.Tests;

/// <summary>Like a server, its tokens depend only on the seed and the position. It ends with a call.</summary>
internal sealed class FakeEngine : ISpeculativeInferenceEngine
{
    public static readonly ToolCall Call = new("call_1", "f", "{}");

    private long _nextSeed = 1000;

    /// <summary>How many drafts are right, from the round and the depth. Null: the drafter abstains.</summary>
    public Func<int, int, int?> Right { get; init; } = (_, depth) => depth / 2;

    public List<int> Depths { get; } = [];

    public async IAsyncEnumerable<TokenChunk> StreamInferenceAsync(
        InferenceSessionContext context, [EnumeratorCancellation] CancellationToken ct = default)
    {
        await Task.Yield();
        var seed = context.Sampling.Seed ?? _nextSeed++;
        var (start, end) = (context.GeneratedTokens.Count, context.MaxOutputTokens!.Value);
        Sequence(Enumerable.Range(0, start).Select(at => TokenAt(seed, at)), context.GeneratedTokens);
        var accepted = Enumerable.Range(start, end - start).Count(IsAccepted);
        for (var at = start; at < end; at++)
        {
            var isLast = at == end - 1;
            yield return new TokenChunk(TokenAt(seed, at), $"{TokenAt(seed, at)} ", IsAccepted(at), 1)
            {
                Seed = at == start ? seed : null,
                FinishReason = isLast ? FinishReason.ToolCalls : null,
                ToolCalls = isLast ? [Call] : [],
                Usage = isLast ? Usage(end - start, accepted, accepted, end - start - accepted) : null,
            };
        }
    }

    public ValueTask<DraftCandidateTree> ProposeDraftCandidatesAsync(
        InferenceSessionContext context, int lookaheadK, CancellationToken ct = default)
    {
        var seed = context.Sampling.Seed ?? _nextSeed++;
        var right = Right(Depths.Count, lookaheadK);
        Depths.Add(lookaheadK);
        var tokens = Enumerable.Range(0, right is null ? 0 : lookaheadK)
            .Select(node => TokenAt(seed, context.GeneratedTokens.Count + node) + (node < right ? 0 : 1));
        return new(DraftCandidateTree.Chain(tokens.ToArray()) with { Seed = seed });
    }

    public ValueTask<SpeculativeVerificationResult> VerifyCandidatesParallelAsync(
        InferenceSessionContext context, DraftCandidateTree candidates, CancellationToken ct = default)
    {
        var seed = context.Sampling.Seed ?? candidates.Seed ?? _nextSeed++;
        var start = context.GeneratedTokens.Count;
        var rest = Enumerable.Range(start, context.MaxOutputTokens!.Value - start)
            .Select(at => TokenAt(seed, at)).ToArray();
        var accepted = candidates.CandidateTokens.Span.CommonPrefixLength(rest);
        var tokens = rest.Take(accepted + 1).ToArray();
        var hasEnded = tokens.Length == rest.Length;
        int? corrected = tokens.Length > accepted ? tokens[^1] : null;
        return new(new SpeculativeVerificationResult(rest.AsMemory(..accepted), corrected, accepted, hasEnded)
        {
            Seed = seed,
            Text = string.Concat(tokens.Select(token => $"{token} ")),
            FinishReason = hasEnded ? FinishReason.ToolCalls : null,
            ToolCalls = hasEnded && tokens.Length > 0 ? [Call] : [],
            Usage = new() { PromptTokens = 7, TargetSteps = 1 },
        });
    }

    private static int TokenAt(long seed, int at) => (int)(((seed * 31) + (at * at)) % 997);

    private static bool IsAccepted(int at) => at % 3 == 1;

    private static InferenceUsage Usage(int output, int drafted, int accepted, int steps) => new()
    {
        PromptTokens = 7,
        OutputTokens = output,
        DraftedTokens = drafted,
        AcceptedTokens = accepted,
        TargetSteps = steps,
    };
}
