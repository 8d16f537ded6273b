"""What paging and speculation each bring to `assist`, with equal cache memory and the same kernels.

A contiguous cache is a block as long as the context, and a salt for each request turns sharing off.
"""

import itertools
import re
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import NamedTuple
from urllib.request import urlopen

import numpy as np

from cpu import contenders, report
from draftline_engine.settings import DEFAULT_DRAFT_MODEL
from draftline_server.cli.bench import ServerDriver
from draftline_server.cli.prompt_set import PromptSet
from draftline_server.cli.workloads import SYSTEM_PROMPT_TOKENS, decode_rate

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
FLAGS = ("--model", TARGET, "--draft-model", DEFAULT_DRAFT_MODEL, "--weights", "int8")
CONTEXT = 8192
CACHE_SLOTS = 4 * CONTEXT
REQUESTS = 100
OUTPUT_TOKENS = 32
BASELINE_LOAD = 0.8

# Whether the cache is paged and shared, and the mode of speculation.
SETUPS = {
    "Contiguous": (False, "off"),
    "Speculation alone": (False, "auto"),
    "Paging alone": (True, "off"),
    "Both": (True, "auto"),
}

# Make up the number where a prompt set has too few questions.
FORMS = ["What is {}?", "Why does {} matter?", "Who studies {}?", "How old is {}?", "Is {} dangerous?"]
FORMS += ["Where can I learn about {}?", "Give one surprising fact about {}."]
TOPICS = [
    "the Moon",
    "coral",
    "chess",
    "the Nile",
    "radar",
    "yeast",
    "jazz",
    "glass",
    "malaria",
    "Latin",
    "tidal power",
    "the violin",
    "salt",
]


class Result(NamedTuple):
    median_ms: float
    p99_ms: float
    tokens_a_second: float
    stream_tokens_a_second: float
    wasted_percent: float


def run(prompts: PromptSet, rate: float | None) -> None:
    rate = rate or _sustained_rate(prompts)
    results = {name: _measure(prompts, rate, *setup) for name, setup in SETUPS.items()}
    slowest = results["Contiguous"].p99_ms
    header = [
        "",
        "First token, p50, ms",
        "p99, ms",
        "Tokens/s in all",
        "Tokens/s in a stream",
        "Wasted slots, %",
        "Times sooner at p99",
    ]
    rows = [
        [name, *map(report.figure_text, result), f"{slowest / result.p99_ms:.1f}"]
        for name, result in results.items()
    ]
    panels = {
        "First token, p99, ms": {name: result.p99_ms for name, result in results.items()},
        "Tokens/s in a stream": {name: result.stream_tokens_a_second for name, result in results.items()},
    }
    report.publish(
        "four-way",
        f"{REQUESTS} requests arrive evenly, {rate:g} a second.",
        report.table(header, rows),
        report.bars("four-way", panels, "Both"),
    )


def _serve(is_paged: bool, speculation: str) -> AbstractContextManager[contenders.Server]:
    block = 16 if is_paged else CONTEXT
    flags = ["--block-size", block, "--kv-blocks", CACHE_SLOTS // block, "--speculation", speculation]
    return contenders.draftline(*FLAGS, *flags)


def _sustained_rate(prompts: PromptSet) -> float:
    """Arrivals a second that keep the contiguous setup busy for a fixed share of the time."""
    with _serve(*SETUPS["Contiguous"]) as server:
        seconds = []
        for text in prompts.questions(5):
            driver = ServerDriver(server.stub, 0, None)
            chat = driver.chat(text, driver.cut(prompts.background(), SYSTEM_PROMPT_TOKENS))
            seconds.append(driver.run([chat], OUTPUT_TOKENS)[0].arrivals[-1])
    return float(f"{BASELINE_LOAD / statistics.median(seconds):.2g}")


def _measure(prompts: PromptSet, rate: float, is_paged: bool, speculation: str) -> Result:
    with _serve(is_paged, speculation) as server, ThreadPoolExecutor(REQUESTS + 1) as pool:
        shared = ServerDriver(server.stub, 0, None)
        system = shared.cut(prompts.background(), SYSTEM_PROMPT_TOKENS)
        invented = (form.format(topic) for topic, form in itertools.product(TOPICS, FORMS))
        chats = [shared.chat(text, system) for text in [*prompts.questions(REQUESTS), *invented][:REQUESTS]]
        shared.run([shared.chat("Hello.", system)], OUTPUT_TOKENS)

        finished, start, calls = threading.Event(), time.perf_counter(), []
        waste = pool.submit(_mean_waste, server.metrics_address, finished)
        try:
            for index, chat in enumerate(chats):
                time.sleep(max(0, start + index / rate - time.perf_counter()))
                driver = shared if is_paged else ServerDriver(server.stub, 0, None)
                calls.append(pool.submit(driver.run, [chat], OUTPUT_TOKENS))
            runs = [call.result()[0] for call in calls]
        finally:
            finished.set()
        total = sum(len(run.arrivals) for run in runs) / (time.perf_counter() - start)
        median, p99 = np.percentile([1000 * run.arrivals[0] for run in runs], [50, 99])
        return Result(median, p99, total, decode_rate(runs), 100 * waste.result())


def _mean_waste(address: str, finished: threading.Event) -> float:
    """The fragmentation gauge, while some request runs."""
    samples = []
    while not finished.wait(0.37):  # Out of step with the arrivals.
        with urlopen(f"http://{address}/metrics") as page:
            gauges = dict(re.findall(r"^draftline_(\w+) (\S+)$", page.read().decode(), re.MULTILINE))
        if float(gauges["requests_running"]):
            samples.append(float(gauges["kv_cache_fragmentation_ratio"]))
    return statistics.mean(samples)
