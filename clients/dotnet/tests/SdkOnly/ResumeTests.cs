namespace Draftline.Client.Tests;

internal static class ResumeTests
{
    private static readonly InferenceSessionContext Context = new() { Prompt = "p", MaxOutputTokens = 10 };

    private static DraftlineException Full(int pushbackMs) =>
        new(DraftlineError.Overloaded, "full") { RetryAfter = TimeSpan.FromMilliseconds(pushbackMs) };

    private static ValueTask<List<TokenChunk>> Unbroken() =>
        new FakeEngine().StreamInferenceAsync(Context).ToListAsync();

    public static async Task A_break_anywhere_changes_nothing_but_the_count_of_resumes()
    {
        var expected = await Unbroken();
        foreach (var cut in Enumerable.Range(1, 9))
        {
            var chunks = await new FlakyLink(new FakeEngine(), cut).ReadAsync(Context).ToListAsync();
            SameAnswer(expected, chunks);
            Equal(expected[^1].Usage!.Value with { Resumes = 1 }, chunks[^1].Usage);
        }
    }

    public static async Task A_failure_after_the_last_token_is_not_noticed()
    {
        foreach (var failure in new Exception[] { Full(1), new TimeoutException() })
        {
            var link = new FlakyLink(new FakeEngine(), 10) { Failure = failure };
            SameAnswer(await Unbroken(), await link.ReadAsync(Context).ToListAsync());
            Equal(1, link.Requests.Count);
        }
    }

    public static async Task A_stream_that_ends_without_a_reason_is_resumed()
    {
        var link = new FlakyLink(new FakeEngine(), 4) { Failure = null };
        SameAnswer(await Unbroken(), await link.ReadAsync(Context).ToListAsync());
    }

    public static async Task The_callers_own_tokens_are_sent_again_but_not_counted()
    {
        var whole = await Unbroken();
        var context = Context.Seeded(whole[0].Seed) with { GeneratedTokens = whole.Ids()[..3] };
        var chunks = await new FlakyLink(new FakeEngine(), 2, 2).ReadAsync(context).ToListAsync();
        Sequence(whole.Ids()[3..], chunks.Ids());
        Equal(7, chunks[^1].Usage!.Value.OutputTokens);
    }

    public static async Task Progress_starts_the_count_of_attempts_again()
    {
        var link = new FlakyLink(new FakeEngine(), 1, 0, 1, 0, 1, 0) { Retry = { MaxAttempts = 3 } };
        var chunks = await link.ReadAsync(Context).ToListAsync();
        SameAnswer(await Unbroken(), chunks);
        Equal(3, chunks[^1].Usage!.Value.Resumes);
        True(link.Clock.WaitsMs.Max() <= 200);
    }

    public static async Task Waits_double_up_to_their_limit_and_attempts_run_out()
    {
        var link = new FlakyLink(new FakeEngine(), new int[20]) { Retry = { MaxAttempts = 9 } };
        Equal(link.Failure, await Throws<DraftlineException>(() => link.ReadAsync(Context)));
        Equal(9, link.Requests.Count);
        int[] longest = [100, 200, 400, 800, 1600, 3200, 5000, 5000];
        Equal(longest.Length, link.Clock.WaitsMs.Count);
        True(longest.Zip(link.Clock.WaitsMs).All(w => w.First / 2 <= w.Second && w.Second <= w.First));
    }

    public static async Task Pushback_sets_the_wait()
    {
        var link = new FlakyLink(new FakeEngine(), 0, 0) { Failure = Full(7000) };
        SameAnswer(await Unbroken(), await link.ReadAsync(Context).ToListAsync());
        Sequence([7000, 7000], link.Clock.WaitsMs);
    }

    public static async Task A_lasting_failure_is_not_retried()
    {
        Exception[] failures =
            [new DraftlineException(DraftlineError.InvalidRequest, "no"), Full(-1), new TimeoutException()];
        foreach (var failure in failures)
        {
            var link = new FlakyLink(new FakeEngine(), 3) { Failure = failure };
            Equal(failure, await Throws<Exception>(() => link.ReadAsync(Context)));
            Equal(1, link.Requests.Count);
        }
    }

    public static async Task One_deadline_covers_every_resume()
    {
        var link = new FlakyLink(new FakeEngine(), 1, 1, 1, 1) { Failure = Full(400) };
        var context = Context with { Deadline = link.Clock.GetUtcNow().AddSeconds(1) };
        var timeout = await Throws<TimeoutException>(() => link.ReadAsync(context));
        Equal(link.Failure, timeout.InnerException);
        Sequence(Enumerable.Repeat(context.Deadline, 3), link.Requests.Select(request => request.Deadline));
    }

    public static async Task A_cancel_is_not_followed_by_a_resume()
    {
        using var cancel = new CancellationTokenSource();
        var link = new FlakyLink(new FakeEngine(), 1);
        await Throws<OperationCanceledException>(async () =>
        {
            await foreach (var _ in link.ReadAsync(Context, cancel.Token))
            {
                await cancel.CancelAsync();
            }
        });
        Equal(1, link.Requests.Count);
    }

    public static async Task Leaving_the_loop_closes_the_call()
    {
        var link = new FlakyLink(new FakeEngine(), 1);
        Sequence([1, 1, 1], await link.ReadAsync(Context).Select(_ => link.OpenCalls).Take(3).ToListAsync());
        Equal(0, link.OpenCalls);
    }

    public static async Task A_single_call_is_retried_by_the_same_rules()
    {
        var clock = new InstantClock();
        var retrier = new Retrier(new RetryOptions { MaxAttempts = 3 }, clock);
        var calls = 0;
        Task<int> SucceedAt(int attempt) => ++calls < attempt ? throw Full(500) : Task.FromResult(calls);

        Equal(3, await retrier.RunAsync(() => SucceedAt(3), null, default));
        Sequence([500, 500], clock.WaitsMs);
        await Throws<DraftlineException>(async () => await retrier.RunAsync(() => SucceedAt(7), null, default));
        Equal(6, calls);
    }
}
