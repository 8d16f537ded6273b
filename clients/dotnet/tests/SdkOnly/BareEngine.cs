using System.Buffers.Binary;
using System.Net;
using System.Runtime.CompilerServices;

namespace Draftline.Client.Tests;

/// <summary>A real server over plain HTTP/2, with only the fields that the tests use.</summary>
internal sealed class BareEngine(string address) : ISpeculativeInferenceEngine, IDisposable
{
    private readonly HttpClient _http = new(new SocketsHttpHandler { UseProxy = false });

    public IAsyncEnumerable<TokenChunk> StreamInferenceAsync(
        InferenceSessionContext context, CancellationToken ct = default) =>
        CallAsync("StreamInference", Request(context), ct).Select(reply =>
            new TokenChunk(reply.Int(1) ?? TokenChunk.NoToken, reply.Text(2), reply.Int(3) == 1, 0)
            {
                Seed = reply.Long(7),
                FinishReason = (FinishReason?)(reply.Int(8) - 1),
                Usage = reply.Int(8) is null ? null : Usage(reply),
            });

    public async ValueTask<DraftCandidateTree> ProposeDraftCandidatesAsync(
        InferenceSessionContext context, int lookaheadK, CancellationToken ct = default)
    {
        var request = Request(context).With(2, lookaheadK);
        var reply = await CallAsync("ProposeDraftCandidates", request, ct).SingleAsync(ct);
        return new(reply.Packed(1), default, reply.Int(3) ?? 0)
        {
            ParentIndices = reply.Packed(4),
            Seed = reply.Long(5),
        };
    }

    public async ValueTask<SpeculativeVerificationResult> VerifyCandidatesParallelAsync(
        InferenceSessionContext context, DraftCandidateTree candidates, CancellationToken ct = default)
    {
        var tree = new WireMessage()
            .With(1, candidates.CandidateTokens.ToArray())
            .With(4, candidates.ParentIndices.ToArray())
            .With(5, candidates.Seed);
        var reply = await CallAsync("VerifyCandidates", Request(context).With(2, tree), ct).SingleAsync(ct);
        return new(reply.Packed(1), reply.Int(2), reply.Int(3) ?? 0, reply.Int(4) == 1)
        {
            FinishReason = (FinishReason?)(reply.Int(6) - 1),
            Seed = reply.Long(7) ?? 0,
            Text = reply.Text(8),
            Usage = Usage(reply),
        };
    }

    public void Dispose() => _http.Dispose();

    private static WireMessage Request(InferenceSessionContext context)
    {
        var sampling = new WireMessage()
            .WithFloat(1, context.Sampling.Temperature!.Value)
            .With(5, context.Sampling.Seed)
            .With(12, context.Sampling.IgnoreEos ? 1 : 0);
        return new WireMessage().With(1, new WireMessage()
            .With(2, context.Prompt!)
            .With(5, context.GeneratedTokens)
            .With(6, context.MaxOutputTokens)
            .With(7, context.Sampling.Stop.Aggregate(sampling, (message, stop) => message.With(10, stop))));
    }

    private static InferenceUsage Usage(WireMessage reply)
    {
        var usage = WireMessage.Parse(reply.Bytes(9));
        return new() { PromptTokens = usage.Int(1) ?? 0, OutputTokens = usage.Int(3) ?? 0 };
    }

    private async IAsyncEnumerable<WireMessage> CallAsync(
        string rpc, WireMessage message, [EnumeratorCancellation] CancellationToken ct)
    {
        // Each message follows a flag for compression, and its length.
        var prefix = new byte[5];
        var body = message.ToBytes();
        BinaryPrimitives.WriteInt32BigEndian(prefix.AsSpan(1), body.Length);
        var path = $"{address}/draftline.v1.InferenceService/{rpc}";
        using var request = new HttpRequestMessage(HttpMethod.Post, path)
        {
            Version = HttpVersion.Version20,
            VersionPolicy = HttpVersionPolicy.RequestVersionExact,
            Headers = { { "te", "trailers" } },
            Content = new ByteArrayContent([.. prefix, .. body])
            {
                Headers = { ContentType = new("application/grpc") },
            },
        };
        using var response = await _http.SendAsync(request, HttpCompletionOption.ResponseHeadersRead, ct);
        var replies = await response.Content.ReadAsStreamAsync(ct);
        while (await replies.ReadAtLeastAsync(prefix, prefix.Length, throwOnEndOfStream: false, ct) > 0)
        {
            var reply = new byte[BinaryPrimitives.ReadInt32BigEndian(prefix.AsSpan(1))];
            await replies.ReadExactlyAsync(reply, ct);
            yield return WireMessage.Parse(reply);
        }

        Contains("grpc-status: 0", $"{response.Headers}{response.TrailingHeaders}");
    }
}
