namespace Draftline.Client.Tests;

internal static class Contexts
{
    public static InferenceSessionContext Short { get; } = new()
    {
        Prompt = "the quick brown fox",
        MaxOutputTokens = 24,
        Sampling = new() { Temperature = 1, IgnoreEos = true, Seed = 7 },
    };

    /// <summary>Runs for as long as any test needs it to, in chunks that soon fill HTTP/2's window.</summary>
    public static InferenceSessionContext Endless { get; } =
        Short with { MaxOutputTokens = 8000, Sampling = Short.Sampling with { Logprobs = 20 } };
}
