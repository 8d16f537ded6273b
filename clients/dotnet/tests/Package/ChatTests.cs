using System.ComponentModel.DataAnnotations;
using Microsoft.Extensions.AI;

namespace Draftline.Client.Tests;

internal static class ChatTests
{
    private static readonly DraftlineClient Client = Replica.Trained.Client();
    private static readonly DraftlineChatClient Chat = new(Client);

    private enum Continent { Africa, America, Asia, Europe }

    private static ChatOptions Greedy(int limit = 96) => new() { Temperature = 0, MaxOutputTokens = limit };

    public static async Task Streaming_or_not_the_answer_is_the_same()
    {
        const string Question = "What is the capital of France?";
        var response = await Chat.GetResponseAsync(Question, Greedy());
        Contains("Paris", response.Text);
        Equal((await Client.GetModelInfoAsync()).Model, response.ModelId);
        Equal(ChatFinishReason.Stop, response.FinishReason);

        var updates = await Chat.GetStreamingResponseAsync(Question, Greedy()).ToListAsync();
        Equal(response.Text, string.Concat(updates.Select(update => update.Text)));
        Equal(updates.Count, response.Usage!.OutputTokenCount);
        Equal(ChatFinishReason.Length, (await Chat.GetResponseAsync(Question, Greedy(2))).FinishReason);
    }

    public static async Task A_response_can_be_typed()
    {
        var response = await Chat.GetResponseAsync<Country>("Describe France as JSON.", Greedy());
        Equal(ChatFinishReason.Stop, response.FinishReason);
        True(response.Result is { Capital.Length: > 0 and <= 20, Neighbours: >= 1 and <= 9 }, response.Text);
    }

    public static async Task A_function_is_invoked_and_its_result_goes_back()
    {
        List<string> cities = [];
        var options = Greedy();
        options.ToolMode = ChatToolMode.RequireAny;
        options.AllowMultipleToolCalls = false;
        options.Tools = [AIFunctionFactory.Create(Weather, "get_weather", "Gives the weather in a city.")];
        string Weather(string city)
        {
            cities.Add(city);
            return "It is 18 degrees and raining.";
        }

        var chat = Chat.AsBuilder().UseFunctionInvocation(configure: c => c.MaximumIterationsPerRequest = 2).Build();
        var response = await chat.GetResponseAsync("What is the weather in Paris?", options);
        Contains("Paris", cities[0]);
        Sequence(["assistant", "tool", "assistant"], response.Messages.Take(3).Select(m => m.Role.Value));
        var call = response.Messages[0].Contents.OfType<FunctionCallContent>().Single();
        Equal(call.CallId, response.Messages[1].Contents.OfType<FunctionResultContent>().Single().CallId);
    }

    public static async Task A_call_is_the_same_from_a_stream_the_dispatcher_and_a_resume()
    {
        const string Schema = """
            {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"],
             "additionalProperties": false}
            """;
        var context = new InferenceSessionContext
        {
            Messages = [PromptMessage.User("What is the weather in Paris?")],
            Tools = [new("get_weather", "Gives the weather in a city.", Schema)],
            ToolChoice = new(ToolMode.Required, "get_weather"),
            MaxOutputTokens = 96,
            Sampling = new() { Seed = 1 },
        };
        var chunks = await Client.StreamInferenceAsync(context).ToListAsync();
        True(chunks[^1] is { FinishReason: FinishReason.ToolCalls, ToolCalls: [{ Name: "get_weather" }] });

        var dispatcher = new SpeculativeTokenDispatcher(Client);
        SameAnswer(chunks, await dispatcher.StreamSpeculativeGenerationAsync(context).ToListAsync());
        var rest = Client.StreamInferenceAsync(context with { GeneratedTokens = chunks.Ids()[..^2] });
        Sequence(chunks[^1].ToolCalls, (await rest.LastAsync()).ToolCalls);
    }

    public static async Task A_bad_schema_is_refused()
    {
        var options = Greedy();
        options.RawRepresentationFactory = _ => new InferenceSessionContext
        {
            Sampling = new() { JsonSchema = """{"type": "nothing"}""" },
        };
        var failure = await Throws<DraftlineException>(() => Chat.GetResponseAsync("hi", options));
        Equal(DraftlineError.InvalidRequest, failure.Error);
        Contains("json_schema", failure.Message);
    }

    public static async Task Only_the_served_model_may_be_named()
    {
        var options = Greedy(1);
        options.ModelId = (await Client.GetModelInfoAsync()).Model;
        Equal(options.ModelId, (await Chat.GetResponseAsync("hi", options)).ModelId);
        options.ModelId = "another";
        await Throws<NotSupportedException>(() => Chat.GetResponseAsync("hi", options));
    }

    public static void It_gives_its_metadata_and_its_engine()
    {
        var metadata = Chat.GetRequiredService<ChatClientMetadata>();
        Equal(("draftline", new Uri(Replica.Trained.Address)), (metadata.ProviderName, metadata.ProviderUri));
        Equal(Chat, Chat.GetService<IChatClient>());
        Equal(Client, Chat.GetService<ISpeculativeInferenceEngine>());
        Equal(null, Chat.GetService<IChatClient>("key"));
    }

    private sealed record Country(
        [property: MaxLength(20)] string Capital, Continent Continent, [property: Range(1, 9)] int Neighbours);
}
