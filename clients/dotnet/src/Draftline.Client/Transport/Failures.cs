using System.Globalization;
using System.Security.Authentication;
using Grpc.Core;

namespace Draftline.Client;

/// <summary>The one place where gRPC statuses become exceptions.</summary>
internal static class Failures
{
    public static async ValueTask<T> TranslateAsync<T>(Task<T> operation, CancellationToken ct)
    {
        try
        {
            return await operation.ConfigureAwait(false);
        }
        catch (RpcException failure)
        {
            throw Translate(failure, ct);
        }
    }

    /// <summary>This exception, or the first within it, that is of the given type.</summary>
    public static T? Find<T>(Exception? failure)
        where T : Exception =>
        failure is null ? null : failure as T ?? Find<T>(failure.InnerException);

    // gRPC can throw OperationCanceledException by itself, but then does so for a deadline too.
    private static Exception Translate(RpcException failure, CancellationToken ct)
    {
        if (ct.IsCancellationRequested)
        {
            return new OperationCanceledException("The call was cancelled.", failure, ct);
        }

        if (failure.StatusCode is StatusCode.DeadlineExceeded)
        {
            return new TimeoutException("The deadline passed before the answer was complete.", failure);
        }

        var pushback = Pushback(failure);
        var error = failure.StatusCode switch
        {
            _ when Find<AuthenticationException>(failure) is not null => DraftlineError.Unauthenticated,
            // A broken connection has many statuses. A ping that goes unanswered is INTERNAL.
            _ when Find<IOException>(failure) is not null => DraftlineError.Unavailable,
            // We did not cancel, so a proxy or a stopping server did.
            StatusCode.Unavailable or StatusCode.Cancelled => DraftlineError.Unavailable,
            StatusCode.ResourceExhausted when pushback is not null => DraftlineError.Overloaded,
            // Without pushback, the message was too large.
            StatusCode.ResourceExhausted or StatusCode.InvalidArgument => DraftlineError.InvalidRequest,
            StatusCode.Unauthenticated or StatusCode.PermissionDenied => DraftlineError.Unauthenticated,
            _ => DraftlineError.Internal,
        };
        var reason = failure.Status.Detail is { Length: > 0 } detail ? detail : failure.Message;
        return new DraftlineException(error, reason, failure) { RetryAfter = pushback };
    }

    private static TimeSpan? Pushback(RpcException failure) =>
        int.TryParse(failure.Trailers.GetValue("grpc-retry-pushback-ms"), CultureInfo.InvariantCulture, out var ms)
            ? TimeSpan.FromMilliseconds(ms)
            : null;
}
