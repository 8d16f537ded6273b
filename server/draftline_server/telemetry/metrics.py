"""Prometheus metrics. No label holds anything that a caller chose."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from draftline_engine import Stats

PREFIX = "draftline_"
OUTCOMES = (
    "stop",
    "length",
    "tool_calls",
    "answered",
    "cancelled",
    "deadline",
    "invalid",
    "unauthenticated",
    "overloaded",
    "unavailable",
    "error",
)

# From a GPU's milliseconds to a long prompt on a CPU.
SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)

# One for the process, as logging is.
DROPPED_LOG_LINES = Counter(
    f"{PREFIX}dropped_log_lines", "Log lines that standard output did not take.", registry=None
)


class Metrics:
    """What the server measures itself, beside the engine's latest figures."""

    def __init__(
        self, stats: Callable[[], Stats], silence: Callable[[], float], expiry: Callable[[], float | None]
    ) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(EngineCollector(stats))
        self.registry.register(DROPPED_LOG_LINES)
        self.ready = self._gauge("ready", "1 while the server takes calls.")
        self._gauge("engine_silence_seconds", "Time since a busy engine's last step.").set_function(silence)
        if expiry():
            gauge = self._gauge("tls_certificate_expiry_timestamp_seconds", "When the certificate expires.")
            gauge.set_function(lambda: expiry() or 0)
        self.requests = Counter(
            f"{PREFIX}requests", "Inference calls, by how they ended.", ["outcome"], registry=self.registry
        )
        for outcome in OUTCOMES:
            self.requests.labels(outcome)
        self.time_to_first_token = self._histogram("time_to_first_token", "From arrival to the first token.")
        self.time_between_tokens = self._histogram(
            "time_between_tokens", "A step's time, split over its tokens."
        )
        self.queue_time = self._histogram("queue_time", "From reaching the engine to first being scheduled.")
        self.request_duration = self._histogram(
            "request_duration", "From arrival to the end of a finished call."
        )
        # The operator names the tenants. A server without tokens has none.
        self.tenant_requests = Counter(
            f"{PREFIX}tenant_requests",
            "Each tenant's calls, by how they ended.",
            ["tenant", "outcome"],
            registry=self.registry,
        )
        self.tenant_tokens = Counter(
            f"{PREFIX}tenant_tokens",
            "Each tenant's prompt and output tokens.",
            ["tenant", "kind"],
            registry=self.registry,
        )
        self.tenant_time_to_first_token = self._histogram(
            "tenant_time_to_first_token", "From arrival to the first token.", "tenant"
        )

    def start_at_zero(self, tenant: str) -> None:
        """Prometheus sees no rise in a series that begins above zero."""
        for outcome in OUTCOMES:
            self.tenant_requests.labels(tenant, outcome)
        for kind in ("prompt", "output"):
            self.tenant_tokens.labels(tenant, kind)
        self.tenant_time_to_first_token.labels(tenant)

    def _gauge(self, name: str, description: str) -> Gauge:
        return Gauge(PREFIX + name, description, registry=self.registry)

    def _histogram(self, name: str, description: str, *labels: str) -> Histogram:
        return Histogram(
            f"{PREFIX}{name}_seconds", description, labels, buckets=SECONDS, registry=self.registry
        )


class EngineCollector(Collector):
    def __init__(self, stats: Callable[[], Stats]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        usage = stats.usage
        gauges = [
            (
                "kv_cache_fragmentation_ratio",
                "Share of active blocks' slots with no token.",
                stats.fragmentation,
            ),
            ("kv_cache_usage_ratio", "Share of blocks, or of recurrent states, in use.", stats.cache_usage),
            ("kv_cache_shared_blocks", "Blocks that several running requests hold.", stats.shared_blocks),
            (
                "speculative_acceptance_rate",
                "Rolling ratio of accepted tokens to drafted depth.",
                stats.acceptance_rate,
            ),
            ("speculative_lookahead_k", "How deep the next trees are drafted.", stats.lookahead_k),
            ("draft_table_progress_ratio", "It is 1 when no work is left.", stats.draft_table_progress),
            ("disk_cache_bytes", "What the blocks in --cache-dir take.", stats.disk.stored_bytes),
            ("requests_running", "Requests that the engine is working on.", stats.running),
            ("requests_waiting", "Requests that are being prepared, queued or preempted.", stats.waiting),
        ]
        counters = [
            ("prompt_tokens", "Prompt tokens of the requests that were scheduled.", usage.prompt_tokens),
            (
                "cached_prompt_tokens",
                "Prompt tokens that were found in the cache.",
                usage.cached_prompt_tokens,
            ),
            ("disk_cache_hit_tokens", "Tokens that were read from --cache-dir.", stats.disk.hit_tokens),
            ("output_tokens", "Tokens generated.", usage.output_tokens),
            ("drafted_tokens", "Drafted tokens that the target checked.", usage.drafted_tokens),
            ("accepted_tokens", "Drafted tokens that became output.", usage.accepted_tokens),
            ("preemptions", "Times that a request gave up its blocks.", stats.preemptions),
            ("copy_on_write", "Blocks copied where two requests' tokens diverge.", stats.copies_on_write),
        ]
        yield from (GaugeMetricFamily(PREFIX + name, text, value) for name, text, value in gauges)
        yield from (CounterMetricFamily(PREFIX + name, text, value) for name, text, value in counters)

        blocks = GaugeMetricFamily(
            f"{PREFIX}kv_cache_blocks", "The target's KV cache blocks.", labels=["state"]
        )
        blocks.add_metric(["free"], stats.free_blocks)
        blocks.add_metric(["cached"], stats.cached_blocks)
        blocks.add_metric(["active"], stats.active_blocks)
        yield blocks

        states = GaugeMetricFamily(
            f"{PREFIX}recurrent_states", "A hybrid target's recurrent states.", labels=["state"]
        )
        for name in ("free", "cached", "active"):
            states.add_metric([name], getattr(stats.states, name))
        yield states

        # Kubernetes' inference gateway fixes these labels' names, also for a CPU.
        info = GaugeMetricFamily(
            f"{PREFIX}kv_cache_config_info", "The KV cache's size.", labels=["block_size", "num_gpu_blocks"]
        )
        if stats.blocks:
            info.add_metric([str(stats.block_size), str(stats.blocks)], 1)
        yield info

        accepted = {depth: stats.accepted_by_depth[depth] for depth in stats.offered_by_depth}
        yield _by_depth(
            "offered_trees_by_depth", "The drafter's trees that reached a depth.", stats.offered_by_depth
        )
        yield _by_depth("accepted_tokens_by_depth", "The drafter's tokens accepted at a depth.", accepted)

        by_drafter = CounterMetricFamily(
            f"{PREFIX}accepted_tokens_by_drafter",
            "By the drafter that was surest of each.",
            labels=["drafter"],
        )
        for drafter, count in stats.accepted_by_drafter.items():
            by_drafter.add_metric([drafter], count)
        yield by_drafter


def _by_depth(name: str, description: str, counts: Mapping[int, int]) -> Metric:
    family = CounterMetricFamily(PREFIX + name, description, labels=["depth"])
    for depth in sorted({1, *counts}):
        family.add_metric([str(depth)], counts.get(depth, 0))
    return family
