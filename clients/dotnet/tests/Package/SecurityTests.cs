using System.Security.Cryptography.X509Certificates;

namespace Draftline.Client.Tests;

/// <summary>Against a real server that wants a client certificate and a token.</summary>
internal static class SecurityTests
{
    private static readonly string Folder = Setting("TEST_CERTIFICATES");
    private static readonly string Token = Setting("TEST_TOKEN");
    private static readonly string Host = new Uri(Replica.Secure.Address).Authority;

    private static DraftlineClient Client(
        string? token, string? identity = "client", string authority = "ca", string scheme = "https://") =>
        Replica.Client([scheme + Host], options =>
        {
            options.UseTls = scheme is "dns:///";
            options.BearerToken = token;
            options.Retry.InitialBackoff = TimeSpan.Zero;
            options.ConfigureHandler = handler => handler.SslOptions = new()
            {
                ClientCertificates = identity is null
                    ? []
                    : [X509Certificate2.CreateFromPemFile($"{Folder}/{identity}.crt", $"{Folder}/{identity}.key")],
                CertificateChainPolicy = new()
                {
                    TrustMode = X509ChainTrustMode.CustomRootTrust,
                    CustomTrustStore = { X509CertificateLoader.LoadCertificateFromFile($"{Folder}/{authority}.crt") },
                    RevocationMode = X509RevocationMode.NoCheck,
                },
            };
        });

    private static async Task RefusedAsync(DraftlineClient client, DraftlineError error, string reason)
    {
        using (client)
        {
            // How a closed connection shows depends on a race, so once proves little.
            for (var round = 0; round < 10; round++)
            {
                var failure = await (round % 2 == 0
                    ? Throws<DraftlineException>(() => client.StreamInferenceAsync(Contexts.Short))
                    : Throws<DraftlineException>(async () => await client.GetModelInfoAsync()));
                Contains(reason, failure.Message);
                Equal(error, failure.Error);
            }
        }
    }

    public static async Task A_certificate_and_a_token_are_let_in()
    {
        foreach (var scheme in new[] { "https://", "dns:///" })
        {
            using var client = Client(Token, scheme: scheme);
            Equal(24, await client.StreamInferenceAsync(Contexts.Short).CountAsync());
        }
    }

    public static async Task A_missing_or_wrong_token_is_unauthenticated()
    {
        await RefusedAsync(Client(token: null), DraftlineError.Unauthenticated, "Bearer");
        await RefusedAsync(Client($"not-{Token}"), DraftlineError.Unauthenticated, "bearer token");
    }

    public static Task A_server_from_another_authority_is_unauthenticated() =>
        RefusedAsync(Client(Token, authority: "other-ca"), DraftlineError.Unauthenticated, "remote certificate");

    public static async Task A_missing_or_untrusted_certificate_is_named_as_the_likely_cause()
    {
        await RefusedAsync(Client(Token, identity: null), DraftlineError.Unavailable, "client certificate");
        await RefusedAsync(Client(Token, identity: "stranger"), DraftlineError.Unavailable, "client certificate");
    }

    public static Task Plain_HTTP_to_a_TLS_port_is_named_as_the_likely_cause() =>
        RefusedAsync(Client(Token, scheme: "http://"), DraftlineError.Unavailable, "https://");

    public static async Task TLS_to_a_plain_port_is_named_as_a_likely_cause()
    {
        using var client = Replica.Client(
            [$"https://{new Uri(Replica.Roomy.Address).Authority}"], options => options.Retry.MaxAttempts = 1);
        Contains("http://", (await Throws<DraftlineException>(async () => await client.GetModelInfoAsync())).Message);
    }
}
