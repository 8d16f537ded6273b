namespace Draftline.Client;

/// <summary>Tokens that may come next. The root is the context's last token, and is not listed.</summary>
/// <param name="CandidateTokens">One token for each node. Empty if the drafter abstains.</param>
/// <param name="DraftProbabilities">The drafter's confidence in each node. Verifying needs none.</param>
/// <param name="LookaheadWindowK">The tree's depth.</param>
public readonly record struct DraftCandidateTree(
    ReadOnlyMemory<int> CandidateTokens, ReadOnlyMemory<float> DraftProbabilities, int LookaheadWindowK)
{
    /// <summary>Each node's parent, or -1 for the root. Parents come first. Empty means a chain.</summary>
    public ReadOnlyMemory<int> ParentIndices { get; init; }

    /// <summary>The seed in use. Verifying takes it unless the context sets one.</summary>
    public long? Seed { get; init; }

    /// <summary>A draft of your own, in which each token follows the one before.</summary>
    /// <param name="tokens">The tokens.</param>
    public static DraftCandidateTree Chain(ReadOnlyMemory<int> tokens) => new(tokens, default, tokens.Length);
}
