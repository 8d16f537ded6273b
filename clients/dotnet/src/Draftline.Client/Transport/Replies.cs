namespace Draftline.Client;

/// <summary>Turns the contract's replies into the records.</summary>
internal static class Replies
{
    public static TokenChunk FromWire(this V1.TokenChunk chunk) => new(
        chunk.HasTokenId ? chunk.TokenId : TokenChunk.NoToken,
        chunk.Text,
        chunk.IsSpeculativeAccepted,
        chunk.LatencyMs)
    {
        Logprob = chunk.HasLogprob ? chunk.Logprob : null,
        TopLogprobs = chunk.TopLogprobs.Select(top => new TokenLogprob(top.TokenId, top.Logprob)).ToArray(),
        Seed = chunk.HasSeed ? chunk.Seed : null,
        FinishReason = chunk.FinishReason.FromWire(),
        Usage = chunk.Usage?.FromWire(),
        ToolCalls = chunk.ToolCalls.Select(FromWire).ToArray(),
    };

    public static DraftCandidateTree FromWire(this V1.DraftCandidateTree tree) =>
        new(tree.CandidateTokens.ToArray(), tree.DraftProbabilities.ToArray(), tree.LookaheadWindowK)
        {
            ParentIndices = tree.ParentIndices.ToArray(),
            Seed = tree.HasSeed ? tree.Seed : null,
        };

    public static SpeculativeVerificationResult FromWire(this V1.VerificationResult result) => new(
        result.AcceptedTokens.ToArray(),
        result.HasCorrectedToken ? result.CorrectedToken : null,
        result.SpeculativeAcceptedCount,
        result.CompletedSequence)
    {
        AcceptanceMask = result.AcceptanceMask.ToArray(),
        FinishReason = result.FinishReason.FromWire(),
        Seed = result.Seed,
        Text = result.Text,
        Usage = result.Usage?.FromWire() ?? default,
        ToolCalls = result.ToolCalls.Select(FromWire).ToArray(),
    };

    private static ToolCall FromWire(this V1.ToolCall call) => new(call.Id, call.Name, call.Arguments);

    private static FinishReason? FromWire(this V1.FinishReason reason) => reason switch
    {
        V1.FinishReason.Unspecified => null,
        V1.FinishReason.Length => FinishReason.Length,
        V1.FinishReason.ToolCalls => FinishReason.ToolCalls,
        // A reason from a newer server still ends the output.
        _ => FinishReason.Stop,
    };

    private static InferenceUsage FromWire(this V1.Usage usage) => new()
    {
        PromptTokens = usage.PromptTokens,
        CachedPromptTokens = usage.CachedPromptTokens,
        OutputTokens = usage.OutputTokens,
        DraftedTokens = usage.DraftedTokens,
        AcceptedTokens = usage.AcceptedTokens,
        TargetSteps = usage.TargetSteps,
    };
}
