using System.Security.Cryptography.X509Certificates;

namespace Relay;

internal static class MutualTls
{
    public static void UseCertificates(this IServiceCollection services, string folder)
    {
        var authority = X509CertificateLoader.LoadCertificateFromFile($"{folder}/ca.crt");
        using var pem = X509Certificate2.CreateFromPemFile($"{folder}/client.crt", $"{folder}/client.key");
        // Windows cannot use a key that came straight from PEM.
        var identity = X509CertificateLoader.LoadPkcs12(pem.Export(X509ContentType.Pkcs12), password: null);
        services.AddDraftline(options => options.ConfigureHandler = handler =>
        {
            handler.SslOptions.ClientCertificates = [identity];
            handler.SslOptions.CertificateChainPolicy = new()
            {
                TrustMode = X509ChainTrustMode.CustomRootTrust,
                CustomTrustStore = { authority },
                // A private authority seldom publishes revocations.
                RevocationMode = X509RevocationMode.NoCheck,
            };
        });
    }
}
