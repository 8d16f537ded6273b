using System.Runtime.CompilerServices;
using Draftline.Client;

namespace Relay;

internal static class Streaming
{
    public static async IAsyncEnumerable<string> AnswerAsync(
        string question, ISpeculativeInferenceEngine engine, [EnumeratorCancellation] CancellationToken ct)
    {
        var context = new InferenceSessionContext
        {
            Messages = [PromptMessage.User(question)],
            MaxOutputTokens = 128,
            Sampling = new() { Temperature = 0 },
        };
        await foreach (var chunk in engine.StreamInferenceAsync(context, ct))
        {
            yield return chunk.Text;
        }
    }
}
