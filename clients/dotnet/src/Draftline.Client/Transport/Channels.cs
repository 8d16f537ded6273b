using Grpc.Core;
using Grpc.Net.Client;
using Grpc.Net.Client.Balancer;
using Grpc.Net.Client.Configuration;
using Microsoft.Extensions.Logging;

namespace Draftline.Client;

/// <summary>Sets up the connections to the replicas.</summary>
internal static class Channels
{
    // gRPC asks again only when a connection fails, and so would never find a new replica.
    private static readonly TimeSpan DnsRefresh = TimeSpan.FromSeconds(30);

    public static bool UsesTls(DraftlineOptions options) =>
        options.UseTls || ServerAddress.Parse(options.Addresses[0])!.Scheme == "https";

    public static GrpcChannel Open(DraftlineOptions options, ReplicaWatcher watcher, ILoggerFactory loggerFactory)
    {
        var addresses = options.Addresses.Select(text => ServerAddress.Parse(text)!).Distinct().ToList();
        var isDns = addresses[0].Scheme == "dns";
        ResolverFactory resolver = isDns
            ? new DnsResolverFactory(DnsRefresh)
            : new StaticResolverFactory(_ => addresses.Select(a => new BalancerAddress(a.Host, a.Port)));

        var handler = Handler(options);
        watcher.InnerHandler = handler;
        var balancer = new ReplicaBalancer.Factory(watcher);

        // A channel that sees a connect timeout applies it to its whole loop of reconnecting. Once a replica
        // has been down for that long, it is never tried again and calls hang. So only the handler gets it.
        var connectTimeout = handler.ConnectTimeout;
        handler.ConnectTimeout = Timeout.InfiniteTimeSpan;
        var channel = GrpcChannel.ForAddress(isDns ? options.Addresses[0] : "static:///draftline", new()
        {
            Credentials = UsesTls(options) ? ChannelCredentials.SecureSsl : ChannelCredentials.Insecure,
            HttpHandler = watcher,
            DisposeHttpClient = true,
            LoggerFactory = loggerFactory,
            ServiceProvider = new Plugins(resolver, balancer),
            ServiceConfig = new() { LoadBalancingConfigs = { new LoadBalancingConfig(balancer.Name) } },
            // The default would leave a replica that came back unused for up to two minutes.
            InitialReconnectBackoff = TimeSpan.FromMilliseconds(250),
            MaxReconnectBackoff = TimeSpan.FromSeconds(2),
            // The tokens of the longest prompt can pass the default of 4 MiB.
            MaxReceiveMessageSize = 64 << 20,
        });
        handler.ConnectTimeout = connectTimeout;
        return channel;
    }

    private static SocketsHttpHandler Handler(DraftlineOptions options)
    {
        var handler = new SocketsHttpHandler
        {
            // Otherwise streams past a connection's limit queue here without a word.
            EnableMultipleHttp2Connections = true,
            // A request may be silent for long in the queue, so only a ping shows that its host is gone.
            KeepAlivePingDelay = options.KeepAlive,
            KeepAlivePingTimeout = options.KeepAlive,
            KeepAlivePingPolicy = HttpKeepAlivePingPolicy.Always,
            PooledConnectionIdleTimeout = Timeout.InfiniteTimeSpan,
            ConnectTimeout = TimeSpan.FromSeconds(5),
            // gRPC's balancing opens the sockets itself, which a proxy from the environment would break.
            UseProxy = false,
        };
        options.ConfigureHandler?.Invoke(handler);
        return handler;
    }

    /// <summary>gRPC takes resolvers and balancers only from a service provider.</summary>
    private sealed class Plugins(ResolverFactory resolver, LoadBalancerFactory balancer) : IServiceProvider
    {
        public object? GetService(Type serviceType) =>
            serviceType == typeof(IEnumerable<ResolverFactory>) ? new[] { resolver }
            : serviceType == typeof(IEnumerable<LoadBalancerFactory>) ? new[] { balancer }
            : null;
    }
}
