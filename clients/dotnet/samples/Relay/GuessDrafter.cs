using System.Text;
using Draftline.Client;

namespace Relay;

/// <summary>Drafts from a guess at the whole answer, and leaves the rest to the server.</summary>
internal sealed class GuessDrafter(ISpeculativeInferenceEngine server, int[] guess)
    : ISpeculativeInferenceEngine
{
    public ValueTask<DraftCandidateTree> ProposeDraftCandidatesAsync(
        InferenceSessionContext context, int lookaheadK, CancellationToken ct = default) =>
        new(DraftCandidateTree.Chain(guess.Skip(context.GeneratedTokens.Count).Take(lookaheadK).ToArray()));

    public ValueTask<SpeculativeVerificationResult> VerifyCandidatesParallelAsync(
        InferenceSessionContext context, DraftCandidateTree candidates, CancellationToken ct = default) =>
        server.VerifyCandidatesParallelAsync(context, candidates, ct);

    public IAsyncEnumerable<TokenChunk> StreamInferenceAsync(
        InferenceSessionContext context, CancellationToken ct = default) =>
        server.StreamInferenceAsync(context, ct);

    public static async Task<string> ProofreadAsync(string text, DraftlineClient client, CancellationToken ct)
    {
        var context = new InferenceSessionContext
        {
            Messages = [PromptMessage.User($"Correct the spelling: {text}")],
            MaxOutputTokens = 128,
            Sampling = new() { Temperature = 0 },
        };
        var answer = new StringBuilder();

        var drafter = new GuessDrafter(client, await client.TokenizeAsync(text, ct));
        var dispatcher = new SpeculativeTokenDispatcher(drafter);
        await foreach (var chunk in dispatcher.StreamSpeculativeGenerationAsync(context, ct: ct))
        {
            answer.Append(chunk.Text);
        }

        return answer.ToString();
    }
}
