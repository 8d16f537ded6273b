using System.Runtime.CompilerServices;

namespace Draftline.Client;

/// <summary>One unbroken answer, from as many calls as it takes.</summary>
internal static class ResumingStream
{
    public static async IAsyncEnumerable<TokenChunk> ReadAsync(
        Func<InferenceSessionContext, CancellationToken, IAsyncEnumerable<TokenChunk>> call,
        InferenceSessionContext context,
        Retrier retrier,
        [EnumeratorCancellation] CancellationToken ct = default)
    {
        var answer = new AnswerSoFar(context);
        var failures = 0;
        for (var request = context; ; request = answer.Resume())
        {
            DraftlineException failure;
            var chunks = call(request, ct).GetAsyncEnumerator(ct);
            await using (chunks.ConfigureAwait(false))
            {
                while (true)
                {
                    try
                    {
                        if (!await chunks.MoveNextAsync().ConfigureAwait(false))
                        {
                            throw new DraftlineException(
                                DraftlineError.Unavailable, "The stream ended before its last chunk.");
                        }
                    }
                    catch (DraftlineException caught) when (retrier.Allows(caught, failures + 1))
                    {
                        failure = caught;
                        break;
                    }

                    failures = 0;
                    yield return answer.Add(chunks.Current);
                    if (chunks.Current.FinishReason is not null)
                    {
                        await AwaitEndAsync(chunks).ConfigureAwait(false);
                        yield break;
                    }
                }
            }

            await retrier.WaitAsync(failure, ++failures, context.Deadline, ct).ConfigureAwait(false);
        }
    }

    /// <summary>Lets the call end by itself, or the server would count it as cancelled.</summary>
    private static async ValueTask AwaitEndAsync(IAsyncEnumerator<TokenChunk> chunks)
    {
        try
        {
            await chunks.MoveNextAsync().ConfigureAwait(false);
        }
        catch (Exception failure) when (failure is DraftlineException or TimeoutException)
        {
            // The answer is whole, whatever became of its server.
        }
    }
}
