"""How much of the time a modelled GPU is busy, under the real engine and the worker's reports."""

import random
import socket
import statistics
import threading
import time
from collections import deque
from typing import NamedTuple

from cpu import report
from draftline_engine import Engine, EngineSettings, Request, SamplingParams
from draftline_engine.startup.assembly import assemble
from draftline_engine.startup.memory import ModelSet
from draftline_server.worker.messages import Stepped, frame
from draftline_server.worker.process import calm_the_collector
from draftline_server.worker.reporter import Reporter
from gpu.models import RandomSource, llama
from host.device import TARGET_LAYERS, VOCABULARY, ModelledBackend

AIMS = {1: 0.9, 32: 0.85, 128: 0.8}  # By the number of requests.
MODES = {"Speculation off": "off", "Drafts five deep": "fixed:5", "`auto`, with the lookups too": "auto"}
TOKENS_A_STEP = {"off": 1, "fixed:5": 3, "auto": 2}
CONTEXT, STEPS, ROUNDS = 1000, 24, 5


class Result(NamedTuple):
    share: float
    tokens_a_second: float
    waits_a_step: float


def measure(requests: int, speculation: str) -> Result:
    """The median of several rounds. Contexts grow from a little under their size to a little over it."""
    backend = ModelledBackend()
    engine, device = _engine(backend, requests, speculation), backend.device
    ours, theirs = socket.socketpair()
    threading.Thread(target=deque, args=(iter(lambda: theirs.recv(2**20), b""), 0), daemon=True).start()
    reporter = Reporter(lambda message: ours.sendall(frame(message)), backend.is_asynchronous)

    def step() -> None:
        reporter.add(Stepped(engine.step(reporter.flush), engine.stats(), 0, 0), engine.has_work)

    started: set[object] = set()
    while len(started) < requests:
        started.update(update.request_id for update in engine.step())
    for _ in range(requests // 2 + STEPS):  # The draft model catches up, and `auto` learns its costs.
        step()
    calm_the_collector()
    rounds = []
    for _ in range(ROUNDS):
        start, busy, waits = time.perf_counter(), device.busy_seconds, device.waits
        tokens = engine.stats().usage.output_tokens
        for _ in range(STEPS):
            step()
        seconds, tokens = time.perf_counter() - start, engine.stats().usage.output_tokens - tokens
        rounds.append(
            ((device.busy_seconds - busy) / seconds, tokens / seconds, (device.waits - waits) / STEPS)
        )
    ours.close()
    return Result(*map(statistics.median, zip(*rounds, strict=True)))


def _engine(backend: ModelledBackend, requests: int, speculation: str) -> Engine:
    settings = EngineSettings(
        speculation=speculation, kv_blocks=16384, max_running=128, draft_table_seconds=0
    )
    target, drafter = (RandomSource(llama(layers, 8, 8, 1, 1, VOCABULARY)) for layers in (TARGET_LAYERS, 1))
    engine = Engine(*assemble(ModelSet(settings, backend, target, None if speculation == "off" else drafter)))
    steps = requests + STEPS + ROUNDS * STEPS // 2
    length = CONTEXT - steps * TOKENS_A_STEP[speculation]
    for index in range(requests):
        prompt = random.Random(index).choices(range(VOCABULARY), k=length)
        engine.add(
            index, Request(prompt, sampling=SamplingParams(seed=index, temperature=0, ignore_eos=True))
        )
    return engine


def run() -> None:
    rows = []
    for name, speculation in MODES.items():
        for requests, aim in AIMS.items():
            share, rate, waits = measure(requests, speculation)
            shown = "" if speculation == "auto" else f"{aim:.0%}" + ", missed" * (share < aim)
            rows.append([name, requests, f"{share:.0%}", shown, report.figure_text(rate), f"{waits:.1f}"])
    header = ["A projection", "Requests", "Share of the device's speed", "Aim", "Tokens/s", "Waits a step"]
    report.publish("host-time", report.table(header, rows))
