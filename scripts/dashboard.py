"""Prints the Grafana dashboard that is kept in helm/draftline/files/dashboard.json."""

from collections.abc import Mapping
from itertools import count
from string import ascii_uppercase
from typing import TypeVar

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.common import (
    BigValueColorMode,
    BigValueGraphMode,
    DataSourceRef,
    StackingMode,
    TooltipDisplayMode,
)
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    Threshold,
    ThresholdsMode,
    VariableOption,
    VariableRefresh,
    VariableSort,
)

Panel = TypeVar("Panel", stat.Panel, timeseries.Panel)

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
FILTERS = {"namespace": "Namespace", "job": "Release", "instance": "Replica"}
SCOPE = [f'{label}=~"${label}"' for label in FILTERS]
COLUMNS = 24
DAY = 86400


def series(name: str, *matchers: str) -> str:
    return f"draftline_{name}{{{', '.join([*SCOPE, *matchers])}}}"


def rate(name: str, *matchers: str, by: str = "") -> str:
    grouping = f" by ({by}) " if by else ""
    return f"sum{grouping}(rate({series(name, *matchers)}[$__rate_interval]))"


def ratio(part: str, whole: str) -> str:
    """Leaves a gap where nothing happened, which is not the same as 0."""
    return f"{part} / ({whole} > 0)"


def while_busy(name: str) -> str:
    """An idle replica's gauge is 0 or stale, and would drag an average down."""
    return f"({series(name)} and {series('requests_running')} > 0)"


def percentiles(histogram: str) -> dict[str, str]:
    buckets = rate(f"{histogram}_seconds_bucket", by="le")
    return {f"p{rank}": f"histogram_quantile({rank / 100}, {buckets})" for rank in (50, 95, 99)}


def described(panel: Panel, title: str, description: str, unit: str) -> Panel:
    return panel.title(title).description(description).unit(unit).datasource(SOURCE)


def figure(
    title: str, description: str, unit: str, query: str, colours: Mapping[float | None, str]
) -> stat.Panel:
    """The value now, in the colour of the last step that it has reached."""
    steps = [Threshold(value=start, color=colour) for start, colour in colours.items()]
    return (
        described(stat.Panel(), title, description, unit)
        .height(4)
        .with_target(prometheus.Dataquery().ref_id("A").expr(query).instant())
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .color_mode(BigValueColorMode.VALUE)
        .graph_mode(BigValueGraphMode.NONE)
        .thresholds(dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps))
    )


def graph(title: str, description: str, unit: str, queries: Mapping[str, str]) -> timeseries.Panel:
    """The queries are keyed by their legends."""
    panel = (
        described(timeseries.Panel(), title, description, unit)
        .height(8)
        .min(0)
        .fill_opacity(10)
        .legend(common.VizLegendOptions().show_legend(True))
        .tooltip(common.VizTooltipOptions().mode(TooltipDisplayMode.MULTI))
    )
    for letter, (legend, query) in zip(ascii_uppercase, queries.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(letter).expr(query).legend_format(legend))
    return panel


def stacked(panel: timeseries.Panel) -> timeseries.Panel:
    return panel.stacking(common.StackingConfig().mode(StackingMode.NORMAL)).fill_opacity(50)


def health_now() -> list[stat.Panel]:
    return [
        figure(
            "Ready replicas",
            "Replicas that have loaded, and are neither draining nor stuck.",
            units.Short,
            f"sum({series('ready')}) or vector(0)",
            {None: "red", 1: "green"},
        ),
        figure(
            "Calls that fail",
            "The share that is refused for load or ends in an error. A caller's own mistakes do not count.",
            units.PercentUnit,
            ratio(rate("requests_total", 'outcome=~"error|overloaded|unavailable"'), rate("requests_total")),
            {None: "green", 0.01: "orange", 0.05: "red"},
        ).no_value("No calls"),
        figure(
            "Engine silence",
            "The longest that a busy engine has gone without a step. At --stuck-seconds it is restarted.",
            units.Seconds,
            f"max({series('engine_silence_seconds')})",
            {None: "green", 30: "orange", 120: "red"},
        ),
        figure(
            "Certificate expires in",
            "The earliest among the certificates that are being served.",
            units.Seconds,
            f"min({series('tls_certificate_expiry_timestamp_seconds')}) - time()",
            # The first colour is also that of no value, which must not look like an expired certificate.
            {None: "text", -3650 * DAY: "red", 7 * DAY: "green"},
        ).no_value("No TLS"),
    ]


def load() -> list[timeseries.Panel]:
    return [
        stacked(
            graph(
                "Calls by outcome",
                "How inference calls ended. stop, length, tool_calls and answered are successes.",
                units.RequestsPerSecond,
                {"{{outcome}}": rate("requests_total", by="outcome") + " > 0"},
            )
        ),
        graph(
            "Running and waiting requests",
            "Requests wait for a compile, --max-running or the KV cache. If that lasts, add replicas.",
            units.Short,
            {state: f"sum({series(f'requests_{state}')})" for state in ("running", "waiting")},
        ),
        graph(
            "Running in each replica",
            "Lines far apart mean that clients keep to one connection: point them at the headless Service.",
            units.Short,
            {"{{instance}}": series("requests_running")},
        ),
        graph(
            "Dropped log lines a second",
            "Lines are dropped when nothing reads standard output fast enough. It should be 0.",
            units.Short,
            {"dropped": rate("dropped_log_lines_total")},
        ),
    ]


def latency() -> list[timeseries.Panel]:
    return [
        graph(title, description, units.Seconds, percentiles(histogram))
        for title, description, histogram in (
            ("Time to first token", "The queue, and then the prefill.", "time_to_first_token"),
            ("Time between tokens", "A step's time, split over its tokens.", "time_between_tokens"),
            ("Time in the queue", "From reaching the engine to first being scheduled.", "queue_time"),
        )
    ]


def throughput() -> list[timeseries.Panel]:
    prompt, cached = rate("prompt_tokens_total"), rate("cached_prompt_tokens_total")
    return [
        graph(
            "Output tokens a second",
            "Over all streams.",
            units.Short,
            {"output": rate("output_tokens_total")},
        ),
        stacked(
            graph(
                "Prompt tokens a second",
                "Only the computed ones take time.",
                units.Short,
                {"computed": f"{prompt} - {cached}", "cached": cached},
            )
        ),
        graph(
            "Request duration",
            "Of the calls that finished. A drain shorter than the longest would cut streams.",
            units.Seconds,
            percentiles("request_duration"),
        ),
    ]


def tenants() -> list[timeseries.Panel]:
    buckets = rate("tenant_time_to_first_token_seconds_bucket", by="le, tenant")
    refused = rate("tenant_requests_total", 'outcome="overloaded"', by="tenant")
    return [
        stacked(
            graph(
                "Tokens by tenant",
                "Prompts and outputs. Empty without --auth-tokens.",
                units.Short,
                {"{{tenant}}": rate("tenant_tokens_total", by="tenant")},
            )
        ),
        graph(
            "First token by tenant",
            "The 99th percentile.",
            units.Seconds,
            {"{{tenant}}": f"histogram_quantile(0.99, {buckets})"},
        ),
        graph(
            "Turned away",
            "Calls a second that met a limit or a full queue.",
            units.Short,
            {"{{tenant}}": refused},
        ),
    ]


def speculation() -> list[timeseries.Panel]:
    accepted_at, offered_at = "accepted_tokens_by_depth_total", "offered_trees_by_depth_total"
    output = rate("output_tokens_total")
    return [
        graph(
            "Acceptance",
            "Accepted tokens over the depth offered. Live is the mean of each busy replica's last 32 trees.",
            units.PercentUnit,
            {
                "overall": ratio(rate(accepted_at), rate(offered_at)),
                "live": f"avg{while_busy('speculative_acceptance_rate')}",
            },
        ).max(1),
        graph(
            "Acceptance by depth",
            "Of the trees that reached a depth, the share that had a token accepted there.",
            units.PercentUnit,
            {"depth {{depth}}": ratio(rate(accepted_at, by="depth"), rate(offered_at, by="depth"))},
        ).max(1),
        graph(
            "Lookahead",
            "How deep trees are drafted. Under auto it falls to 0 where drafting does not pay.",
            units.Short,
            {"{{instance}}": while_busy("speculative_lookahead_k")},
        ),
        graph(
            "Tokens per step",
            "What a stream gains from one pass of the target. 1 is what it gains without speculation.",
            units.Short,
            # Each step yields one token that was not drafted: the correction or the bonus.
            {"tokens": ratio(output, f"({output} - {rate('accepted_tokens_total')})")},
        ),
    ]


def drafters() -> list[timeseries.Panel]:
    return [
        stacked(
            graph(
                "Accepted tokens by drafter",
                "A token counts for the drafter that was surest of it. model is the draft model.",
                units.Short,
                {"{{drafter}}": rate("accepted_tokens_by_drafter_total", by="drafter")},
            )
        ),
        graph(
            "Draft table",
            "Below 100%, an idle replica keeps its cores or its GPU busy making the table.",
            units.PercentUnit,
            {"{{instance}}": series("draft_table_progress_ratio")},
        ).max(1),
    ]


def cache() -> list[timeseries.Panel]:
    return [
        graph(
            "Fragmentation",
            "Empty slots in the blocks that running requests hold. Very short requests make it high.",
            units.PercentUnit,
            {"{{instance}}": series("kv_cache_fragmentation_ratio")},
        ),
        graph(
            "Cache use",
            "Blocks, or recurrent states, that running requests hold. At 100% others wait or are preempted.",
            units.PercentUnit,
            {"{{instance}}": series("kv_cache_usage_ratio")},
        ).max(1),
        stacked(
            graph(
                "Blocks",
                "Cached blocks hold prefixes that may come again, and are given up when there is need.",
                units.Short,
                {"{{state}}": f"sum by (state) ({series('kv_cache_blocks')})"},
            )
        ),
        stacked(
            graph(
                "Recurrent states",
                "Only a hybrid model has them. Requests wait once three quarters are active.",
                units.Short,
                {"{{state}}": f"sum by (state) ({series('recurrent_states')})"},
            )
        ),
    ]


def reuse() -> list[timeseries.Panel]:
    return [
        graph(
            "Prefix hits",
            "The share of prompt tokens that was found in the cache.",
            units.PercentUnit,
            {"hits": ratio(rate("cached_prompt_tokens_total"), rate("prompt_tokens_total"))},
        ).max(1),
        graph(
            "Shared blocks",
            "Blocks that several running requests hold.",
            units.Short,
            {"shared": f"sum({series('kv_cache_shared_blocks')})"},
        ),
        graph(
            "Preemptions a second",
            "Each throws away a request's blocks, which are computed again. It should be near 0.",
            units.Short,
            {"preemptions": rate("preemptions_total")},
        ),
    ]


def disk() -> list[timeseries.Panel]:
    return [
        graph(
            "Tokens from disk a second",
            "Prefixes that had left memory, or that an earlier server or another replica computed.",
            units.Short,
            {"{{instance}}": rate("disk_cache_hit_tokens_total", by="instance")},
        ),
        graph(
            "Disk cache",
            "Replicas that share a folder each show all of it. It is 0 without --cache-dir.",
            units.BytesIEC,
            {"{{instance}}": series("disk_cache_bytes")},
        ),
    ]


def filter_by(label: str, title: str, narrowed_by: list[str]) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(title)
        .datasource(SOURCE)
        .query(f"label_values(draftline_ready{{{', '.join(narrowed_by)}}}, {label})")
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(VariableSort.ALPHABETICAL_ASC)
        .multi(True)
        .include_all(True)
        .all_value(".*")  # This matches a missing label too, as namespace is outside Kubernetes.
        .current(VariableOption(selected=True, text="All", value="$__all"))
    )


def build() -> dashboard.Dashboard:
    board = (
        dashboard.Dashboard("draftline")
        .uid("draftline")
        .tags(["draftline"])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    )
    for index, (label, title) in enumerate(FILTERS.items()):
        board.with_variable(filter_by(label, title, SCOPE[:index]))

    questions: dict[str, list[list[stat.Panel] | list[timeseries.Panel]]] = {
        "Is it healthy?": [health_now(), load()],
        "How fast is it?": [latency(), throughput()],
        "Who is served?": [tenants()],
        "Is speculation paying?": [speculation(), drafters()],
        "Is the cache healthy?": [cache(), reuse(), disk()],
    }
    ids = count(1)
    for question, lines in questions.items():
        board.with_row(dashboard.Row(question).id(next(ids)))
        for line in lines:
            for panel in line:
                board.with_panel(panel.id(next(ids)).span(COLUMNS // len(line)))
    return board


if __name__ == "__main__":
    print(JSONEncoder(sort_keys=True, indent=2).encode(build().build()))
