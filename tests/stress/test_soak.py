"""Mixed traffic on loopback, and then a death in mid-stream. `make soak` gives each model 20 minutes."""

import statistics

import grpc
import psutil
import pytest

from support.checkpoints import SMOL_135M
from support.servers import context, eventually, has_ended, serving
from support.soak import Soak, fill_the_drafters_pool, write_cases

STREAMS = 128
# Working memory follows the sizes of recent steps, so one cycle's median is often 3% off the next one's.
CYCLES_COMPARED = 4
# With a tiny model the clients are the bottleneck, and few streams run at once.
LARGER = {"hidden_size": 768, "intermediate_size": 12288, "initializer_range": 0.03}


def assert_a_death_leaves_nothing(server, victim, count):
    endless = context(None, prompt="Once", ignore_eos=True)
    next(under_way := server.start(endless))
    streams = [under_way, *(server.start(endless) for _ in range(count - 1))]
    # How many of them run depends on the lengths of recent outputs. The rest wait behind endless ones.
    eventually(lambda: sum(map(server.metrics().get, ("requests_running", "requests_waiting"))) == count)
    first = psutil.Process(server.process.pid)
    family = [first, *first.children(recursive=True)]
    victim.kill()
    for stream in streams:
        with pytest.raises(grpc.RpcError) as caught:
            list(stream)
        assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
    eventually(lambda: all(map(has_ended, family)))


@pytest.mark.timeout(2000)
@pytest.mark.parametrize("is_hybrid", [False, True], ids=["attention", "hybrid"])
def test_a_soak(tiny, small, is_hybrid, full_size, report):
    runs, cases, clients, cycle = ([180, 1020], 120, 180, 90) if full_size else ([6], 12, 20, 3)
    model = SMOL_135M if full_size else tiny
    model = small("Qwen3.5", **LARGER if full_size else {}) if is_hybrid else model
    flags = ["--draft-model", model, "--draft-weights", "int4", "--weights", "int8"]
    flags += ["--kv-blocks", 448, "--max-running", STREAMS, "--max-waiting", 1024, "--write-seconds", 30]
    flags += ["--recurrent-states", 200]
    with serving(model, *flags) as server:
        answered = write_cases(server, cases)
        assert_a_death_leaves_nothing(server, server.process, STREAMS if full_size else 8)
    with serving(model, *flags) as server:
        fill_the_drafters_pool(server)
        soak = Soak(server, answered, clients, cycle)
        idle = [soak.run(seconds) for seconds in runs]
        report(figures := summarize(soak, idle[0], CYCLES_COMPARED * cycle))
        assert "Traceback" not in server.errors
        assert_a_death_leaves_nothing(server, server.engine_process, STREAMS if full_size else 8)
        assert server.process.wait() == 1
        assert "the engine process was killed" in server.errors

    assert (len(soak.tally), figures["calls that failed"], figures["active blocks"]) == (13, 0, 0)
    if full_size:
        assert figures["calls"] >= 5000
        assert figures["seconds until the pool was full"] < runs[0]
        assert figures["most streams at once"] >= STREAMS
        assert figures["idle MiB at the end"] <= 1.05 * figures["idle MiB once warm"]
        assert figures["busy MiB at the end"] <= 1.05 * figures["busy MiB once warm"]


def summarize(soak, warm, seconds_compared):
    last = soak.readings[-1]
    full = next((reading for reading in soak.readings if not reading["kv_cache_blocks.free"]), last)

    def busy_mib(start):
        readings = [r for r in soak.readings if start <= r["seconds"] <= start + seconds_compared]
        return statistics.median_low(reading["resident"] for reading in readings) >> 20

    totals = ("output_tokens", "accepted_tokens", "cached_prompt_tokens", "preemptions", "copy_on_write")
    return {
        **{f"times to {name}": count for name, count in soak.tally.items()},
        **{name.replace("_", " "): round(last[f"{name}_total"]) for name in totals},
        "calls": round(sum(count for name, count in last.items() if name.startswith("requests_total"))),
        "calls that failed": round(last["requests_total.error"]),
        "stalled readers that were dropped": round(last["requests_total.unavailable"]),
        "active blocks": round(last["kv_cache_blocks.active"] + last["recurrent_states.active"]),
        "most streams at once": round(max(reading["requests_running"] for reading in soak.readings)),
        "seconds until the pool was full": round(full["seconds"]),
        "MiB at most": max(reading["resident"] for reading in soak.readings) >> 20,
        "idle MiB once warm": warm["resident"] >> 20,
        "idle MiB at the end": last["resident"] >> 20,
        "busy MiB once warm": busy_mib(warm["seconds"]),
        "busy MiB at the end": busy_mib(last["seconds"] - seconds_compared),
    }
