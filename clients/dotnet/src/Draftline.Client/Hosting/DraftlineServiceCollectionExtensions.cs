using Draftline.Client;
using Microsoft.Extensions.AI;
using Microsoft.Extensions.Configuration;
using Microsoft.Extensions.DependencyInjection.Extensions;
using Microsoft.Extensions.Logging;
using Microsoft.Extensions.Options;

namespace Microsoft.Extensions.DependencyInjection;

/// <summary>Adds draftline to an application.</summary>
public static class DraftlineServiceCollectionExtensions
{
    /// <summary>
    /// Registers <see cref="DraftlineClient"/>, <see cref="ISpeculativeInferenceEngine"/>,
    /// <see cref="SpeculativeTokenDispatcher"/>, <see cref="DraftlineChatClient"/> and
    /// <see cref="IChatClient"/> as singletons, and a health check named <c>draftline</c> with the tag
    /// <c>ready</c>. Mistakes in the options stop the host from starting.
    /// </summary>
    /// <param name="services">The application's services.</param>
    /// <param name="configure">Sets the options.</param>
    public static IServiceCollection AddDraftline(
        this IServiceCollection services, Action<DraftlineOptions> configure)
    {
        ArgumentNullException.ThrowIfNull(services);
        ArgumentNullException.ThrowIfNull(configure);
        services.AddOptions<DraftlineOptions>().Configure(configure).ValidateOnStart();
        if (services.Any(service => service.ImplementationType == typeof(DraftlineOptionsValidator)))
        {
            // A later call only adds to the options. A second health check of one name would throw.
            return services;
        }

        services.AddSingleton<IValidateOptions<DraftlineOptions>, DraftlineOptionsValidator>();
        services.TryAddSingleton(provider => new DraftlineClient(
            provider.GetRequiredService<IOptions<DraftlineOptions>>().Value,
            provider.GetService<ILoggerFactory>()));
        services.TryAddSingleton<ISpeculativeInferenceEngine>(p => p.GetRequiredService<DraftlineClient>());
        services.TryAddSingleton<SpeculativeTokenDispatcher>();
        services.TryAddSingleton<DraftlineChatClient>();
        services.TryAddSingleton<IChatClient>(p => p.GetRequiredService<DraftlineChatClient>());
        services.AddHealthChecks().AddCheck<DraftlineHealthCheck>("draftline", tags: ["ready"]);
        return services;
    }

    /// <inheritdoc cref="AddDraftline(IServiceCollection, Action{DraftlineOptions})" path="/summary"/>
    /// <param name="services">The application's services.</param>
    /// <param name="addresses">The <see cref="DraftlineOptions.Addresses"/>.</param>
    public static IServiceCollection AddDraftline(this IServiceCollection services, params string[] addresses)
    {
        ArgumentNullException.ThrowIfNull(addresses);
        return services.AddDraftline(options => Array.ForEach(addresses, options.Addresses.Add));
    }

    /// <inheritdoc cref="AddDraftline(IServiceCollection, Action{DraftlineOptions})" path="/summary"/>
    /// <param name="services">The application's services.</param>
    /// <param name="section">Holds <see cref="DraftlineOptions"/>. An unknown key is an error.</param>
    /// <param name="configure">Sets what configuration cannot hold.</param>
    public static IServiceCollection AddDraftline(
        this IServiceCollection services, IConfiguration section, Action<DraftlineOptions>? configure = null)
    {
        ArgumentNullException.ThrowIfNull(section);
        services.AddOptions<DraftlineOptions>().Bind(section, bind => bind.ErrorOnUnknownConfiguration = true);
        return services.AddDraftline(options => configure?.Invoke(options));
    }
}
