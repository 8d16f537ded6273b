using System.Text.Json;
using Microsoft.Extensions.AI;

namespace Draftline.Client;

/// <summary>Turns chunks into chat updates.</summary>
internal static class ChatReplies
{
    public static ChatResponseUpdate ToUpdate(TokenChunk chunk)
    {
        List<AIContent> contents = chunk.Text is "" ? [] : [new TextContent(chunk.Text)];
        contents.AddRange(chunk.ToolCalls.Select(ToContent));
        if (chunk.Usage is { } usage)
        {
            contents.Add(new UsageContent(ToDetails(usage)));
        }

        return new ChatResponseUpdate(ChatRole.Assistant, contents)
        {
            RawRepresentation = chunk,
            FinishReason = chunk.FinishReason switch
            {
                null => null,
                FinishReason.Length => ChatFinishReason.Length,
                FinishReason.ToolCalls => ChatFinishReason.ToolCalls,
                _ => ChatFinishReason.Stop,
            },
        };
    }

    // The values stay JSON, so that a large integer reaches its parameter unrounded.
    private static FunctionCallContent ToContent(ToolCall call) =>
        FunctionCallContent.CreateFromParsedArguments(
            call.Arguments,
            call.Id,
            call.Name,
            json => JsonElement.Parse(json).EnumerateObject().ToDictionary(p => p.Name, object? (p) => p.Value));

    private static UsageDetails ToDetails(InferenceUsage usage) => new()
    {
        InputTokenCount = usage.PromptTokens,
        CachedInputTokenCount = usage.CachedPromptTokens,
        OutputTokenCount = usage.OutputTokens,
        TotalTokenCount = usage.PromptTokens + usage.OutputTokens,
        AdditionalCounts = new()
        {
            [nameof(usage.DraftedTokens)] = usage.DraftedTokens,
            [nameof(usage.AcceptedTokens)] = usage.AcceptedTokens,
            [nameof(usage.TargetSteps)] = usage.TargetSteps,
            [nameof(usage.Resumes)] = usage.Resumes,
        },
    };
}
