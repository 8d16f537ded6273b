namespace Draftline.Client.Tests;

internal static class DispatcherTests
{
    private static readonly InferenceSessionContext Context = new() { Prompt = "p", MaxOutputTokens = 40 };

    private static IAsyncEnumerable<TokenChunk> Dispatch(
        FakeEngine engine, InferenceSessionContext context, int firstDepth = 4) =>
        new SpeculativeTokenDispatcher(engine).StreamSpeculativeGenerationAsync(context, firstDepth);

    public static async Task It_equals_the_stream_with_any_drafter_and_no_seed()
    {
        var expected = await new FakeEngine().StreamInferenceAsync(Context).ToListAsync();
        Func<int, int, int?>[] drafters = [(_, _) => 0, (_, k) => k, (round, _) => round % 3, (_, _) => null];
        foreach (var right in drafters)
        {
            var engine = new FakeEngine { Right = right };
            var chunks = await Dispatch(engine, Context).ToListAsync();
            SameAnswer(expected, chunks);
            Equal(chunks.Count(chunk => chunk.IsSpeculativeAccepted), chunks[^1].Usage!.Value.AcceptedTokens);
            Equal(engine.Depths.Count, chunks[^1].Usage!.Value.TargetSteps);
        }
    }

    public static void Each_rung_needs_more_than_its_threshold()
    {
        foreach (var (accepted, depth) in new[] { (86, 5), (85, 4), (71, 4), (70, 3), (51, 3), (50, 2), (0, 2) })
        {
            var ladder = new LookaheadLadder(9);
            ladder.Record(100, accepted);
            Equal(depth, ladder.Depth);
        }
    }

    public static async Task Depth_falls_with_acceptance_and_recovers_as_old_trees_are_forgotten()
    {
        var engine = new FakeEngine { Right = (round, depth) => round is < 2 or >= 100 ? depth : 0 };
        await Dispatch(engine, Context with { MaxOutputTokens = 300 }, firstDepth: 7).ToListAsync();
        Sequence([7, 5, 5, 4, 3, 2], engine.Depths[..6]);
        Equal(2, engine.Depths[116]);
        Equal(3, engine.Depths[117]);
        Equal(5, engine.Depths[^1]);
    }

    public static async Task Abstaining_does_not_move_the_ladder()
    {
        var engine = new FakeEngine { Right = (_, _) => null };
        await Dispatch(engine, Context).ToListAsync();
        Sequence(Enumerable.Repeat(4, 40), engine.Depths);
    }

    public static async Task The_context_caps_the_depth()
    {
        var expected = await new FakeEngine().StreamInferenceAsync(Context).ToListAsync();
        foreach (var (cap, depths) in new (int, int[])[] { (1, [1]), (0, []) })
        {
            var engine = new FakeEngine();
            SameAnswer(expected, await Dispatch(engine, Context with { MaxLookaheadK = cap }).ToListAsync());
            Sequence(depths, engine.Depths.Distinct());
        }
    }

    public static async Task An_output_that_had_ended_gives_one_chunk_with_no_token()
    {
        var whole = await Dispatch(new FakeEngine(), Context).ToListAsync();
        var ended = Context.Seeded(whole[0].Seed) with { GeneratedTokens = whole.Ids() };
        var chunk = await Dispatch(new FakeEngine(), ended).SingleAsync();
        True(chunk is { HasToken: false, Text: "", FinishReason: not null, ToolCalls: [] });
    }

    public static async Task It_refuses_what_it_cannot_do()
    {
        await Throws<ArgumentOutOfRangeException>(() => Dispatch(new FakeEngine(), Context, firstDepth: 0));
        await Throws<NotSupportedException>(
            () => Dispatch(new FakeEngine(), Context with { Sampling = new() { Logprobs = 0 } }));
    }

    public static async Task A_cancel_stops_it_over_an_engine_that_ignores_cancels()
    {
        var chunks = new SpeculativeTokenDispatcher(new FakeEngine())
            .StreamSpeculativeGenerationAsync(Context, ct: new CancellationToken(canceled: true));
        await Throws<OperationCanceledException>(() => chunks);
    }
}
