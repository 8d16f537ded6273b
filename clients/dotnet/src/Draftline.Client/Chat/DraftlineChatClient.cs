using System.Runtime.CompilerServices;
using Microsoft.Extensions.AI;

namespace Draftline.Client;

/// <summary>draftline as an <see cref="IChatClient"/>.</summary>
/// <remarks>
/// For settings that <see cref="ChatOptions"/> lacks, return an <see cref="InferenceSessionContext"/> from
/// its <see cref="ChatOptions.RawRepresentationFactory"/>. What the server cannot honour throws
/// <see cref="NotSupportedException"/>.
/// </remarks>
public sealed class DraftlineChatClient : IChatClient
{
    private readonly ISpeculativeInferenceEngine _engine;
    private readonly ChatClientMetadata _metadata;
    private string? _servedModel;

    /// <summary>Wraps an engine, which stays the caller's to dispose.</summary>
    /// <param name="engine">Usually a <see cref="DraftlineClient"/>.</param>
    public DraftlineChatClient(ISpeculativeInferenceEngine engine)
    {
        ArgumentNullException.ThrowIfNull(engine);
        _engine = engine;
        _metadata = new ChatClientMetadata("draftline", (engine as DraftlineClient)?.Address);
    }

    /// <inheritdoc/>
    public Task<ChatResponse> GetResponseAsync(
        IEnumerable<ChatMessage> messages,
        ChatOptions? options = null,
        CancellationToken cancellationToken = default) =>
        GetStreamingResponseAsync(messages, options, cancellationToken).ToChatResponseAsync(cancellationToken);

    /// <inheritdoc/>
    public async IAsyncEnumerable<ChatResponseUpdate> GetStreamingResponseAsync(
        IEnumerable<ChatMessage> messages,
        ChatOptions? options = null,
        [EnumeratorCancellation] CancellationToken cancellationToken = default)
    {
        ArgumentNullException.ThrowIfNull(messages);
        options ??= new ChatOptions();
        var context = ChatRequests.ToContext(messages, options, options.RawRepresentationFactory?.Invoke(this));
        await CheckModelAsync(options.ModelId, cancellationToken).ConfigureAwait(false);

        var id = Guid.NewGuid().ToString("N");
        var createdAt = DateTimeOffset.UtcNow;
        // The server's log then names the response.
        var chunks = _engine.StreamInferenceAsync(
            context with { SessionId = context.SessionId ?? id }, cancellationToken);
        await foreach (var chunk in chunks.ConfigureAwait(false))
        {
            var update = ChatReplies.ToUpdate(chunk);
            update.ResponseId = update.MessageId = id;
            update.CreatedAt = createdAt;
            update.ModelId = options.ModelId;
            yield return update;
        }
    }

    /// <inheritdoc/>
    public object? GetService(Type serviceType, object? serviceKey = null)
    {
        ArgumentNullException.ThrowIfNull(serviceType);
        object[] services = serviceKey is null ? [this, _metadata, _engine] : [];
        return services.FirstOrDefault(serviceType.IsInstanceOfType);
    }

    /// <summary>Does nothing, since others may share the engine.</summary>
    public void Dispose()
    {
    }

    /// <summary>A server has one model, and must not answer in the name of another.</summary>
    private async ValueTask CheckModelAsync(string? wanted, CancellationToken ct)
    {
        if (wanted is null || wanted == _servedModel || _engine is not DraftlineClient client)
        {
            return;
        }

        var served = _servedModel = (await client.GetModelInfoAsync(ct).ConfigureAwait(false)).Model;
        if (wanted != served)
        {
            throw new NotSupportedException($"ModelId is {wanted}, but the server runs {served}.");
        }
    }
}
