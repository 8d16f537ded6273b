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
    private readonly ServedModel? _model;

    /// <summary>Wraps an engine, which stays the caller's to dispose.</summary>
    /// <param name="engine">Usually a <see cref="DraftlineClient"/>.</param>
    public DraftlineChatClient(ISpeculativeInferenceEngine engine)
    {
        ArgumentNullException.ThrowIfNull(engine);
        _engine = engine;
        _metadata = new ChatClientMetadata("draftline", (engine as DraftlineClient)?.Address);
        _model = (engine as DraftlineClient)?.Model;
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
        var modelId = options.ModelId;
        if (modelId is not null && _model is not null)
        {
            await _model.CheckAsync(modelId, cancellationToken).ConfigureAwait(false);
        }

        var id = Guid.NewGuid().ToString("N");
        var createdAt = DateTimeOffset.UtcNow;
        // The server's log then names the response.
        var chunks = _engine.StreamInferenceAsync(
            context with { SessionId = context.SessionId ?? id }, cancellationToken);
        var isFirst = true;
        await foreach (var chunk in chunks.ConfigureAwait(false))
        {
            // Not sooner, so that a server that is down costs one round of retries and not two.
            if (isFirst && _model is not null)
            {
                modelId ??= await _model.NameAsync(cancellationToken).ConfigureAwait(false);
            }

            isFirst = false;
            var update = ChatReplies.ToUpdate(chunk);
            update.ResponseId = update.MessageId = id;
            update.CreatedAt = createdAt;
            update.ModelId = modelId;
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
}
