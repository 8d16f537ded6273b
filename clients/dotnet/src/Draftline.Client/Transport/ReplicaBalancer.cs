using Grpc.Net.Client.Balancer;

namespace Draftline.Client;

/// <summary>Round robin over the connected replicas, passing over those that have just failed.</summary>
internal sealed class ReplicaBalancer(LoadBalancerOptions options, ReplicaWatcher watcher)
    : SubchannelsLoadBalancer(options.Controller, options.LoggerFactory)
{
    protected override SubchannelPicker CreatePicker(IReadOnlyList<Subchannel> readySubchannels) =>
        new Picker([.. readySubchannels], watcher);

    public sealed class Factory(ReplicaWatcher watcher) : LoadBalancerFactory
    {
        public override string Name => "draftline_round_robin";

        public override LoadBalancer Create(LoadBalancerOptions options) =>
            new ReplicaBalancer(options, watcher);
    }

    private sealed class Picker(Subchannel[] replicas, ReplicaWatcher watcher) : SubchannelPicker
    {
        // Clients that start together should not all begin with the same replica.
        private long _turn = Random.Shared.Next();

        public override PickResult Pick(PickContext context)
        {
            var willing = Array.FindAll(replicas, r => !watcher.IsResting(r.GetAddresses()[0].EndPoint));
            var choices = willing.Length > 0 ? willing : replicas;
            return PickResult.ForSubchannel(choices[Interlocked.Increment(ref _turn) % choices.Length]);
        }
    }
}
