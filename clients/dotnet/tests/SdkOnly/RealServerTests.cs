using System.Text.Json;

namespace Draftline.Client.Tests;

internal static class RealServerTests
{
    private static readonly BareEngine Server = new(Setting("TEST_SERVER"));

    // At this temperature, many tokens of a random model are parts of characters, so text lags.
    private static readonly InferenceSessionContext Context = new()
    {
        Prompt = "the quick brown fox",
        MaxOutputTokens = 24,
        Sampling = new() { Temperature = 1, IgnoreEos = true },
    };

    private static ValueTask<List<TokenChunk>> StreamAsync(InferenceSessionContext context) =>
        Server.StreamInferenceAsync(context).ToListAsync();

    private static ValueTask<List<TokenChunk>> DispatchAsync(InferenceSessionContext context) =>
        new SpeculativeTokenDispatcher(Server).StreamSpeculativeGenerationAsync(context).ToListAsync();

    public static async Task The_stream_is_the_one_that_Python_reads()
    {
        var chunks = await StreamAsync(Context.Seeded(7));
        Sequence(JsonSerializer.Deserialize<int[]>(Setting("TEST_TOKENS"))!, chunks.Ids());
        Equal(JsonSerializer.Deserialize<string>(Setting("TEST_TEXT")), chunks.Text());
        Equal(FinishReason.Length, chunks[^1].FinishReason);
    }

    public static async Task The_dispatcher_equals_the_stream()
    {
        var seeded = await DispatchAsync(Context.Seeded(7));
        SameAnswer(await StreamAsync(Context.Seeded(7)), seeded);
        True(seeded.Any(chunk => chunk.IsSpeculativeAccepted));

        var unseeded = await DispatchAsync(Context);
        SameAnswer(await StreamAsync(Context.Seeded(unseeded[0].Seed)), unseeded);
    }

    public static async Task A_stream_that_breaks_after_every_token_is_unchanged()
    {
        var chunks = await new FlakyLink(Server, [.. Enumerable.Repeat(1, 24)]).ReadAsync(Context).ToListAsync();
        SameAnswer(await StreamAsync(Context.Seeded(chunks[0].Seed)), chunks);
        Equal(23, chunks[^1].Usage!.Value.Resumes);
    }

    public static async Task A_stop_string_holds_across_resumes_and_rounds()
    {
        var whole = await StreamAsync(Context.Seeded(7));
        var stop = whole[10..16].Text();
        var context = Context with { Sampling = Context.Sampling with { Seed = 7, Stop = [stop] } };
        var expected = await StreamAsync(context);
        Equal(FinishReason.Stop, expected[^1].FinishReason);
        SameAnswer(expected, await new FlakyLink(Server, 11, 1, 1, 1).ReadAsync(context).ToListAsync());
        SameAnswer(expected, await DispatchAsync(context));
    }
}
