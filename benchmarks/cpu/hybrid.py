"""A hybrid model's step beside a dense model's, with random weights at 8 bits."""

import ctypes
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from transformers import PreTrainedConfig, Qwen3Config

from cpu import report
from draftline_engine import EngineSettings
from draftline_engine.runner.forward_batch import Span
from draftline_engine.startup.assembly import assemble
from draftline_engine.startup.memory import ModelSet
from draftline_kernels import create_backend
from draftline_kernels.host import usable_cores
from gpu.models import QWEN_2B, RandomSource
from gpu.spans import binary_tree, random_tokens

# Qwen3-1.7B's layers, with the hybrid's vocabulary.
DENSE = Qwen3Config(
    num_hidden_layers=28,
    hidden_size=2048,
    intermediate_size=6144,
    num_attention_heads=16,
    num_key_value_heads=8,
    vocab_size=QWEN_2B.vocab_size,
    tie_word_embeddings=True,
)
SHORT, LONG, NODES, REPEATS, CHUNK = 64, 16_000, 8, 25, 192
ACCEPTED = [0, 1, 4]  # A tree's step includes the replay of this path.
STREAMS = (1, 2, 4, 8, 16)


class Stream:
    """One request, which takes real steps."""

    def __init__(self, config: PreTrainedConfig) -> None:
        settings = EngineSettings(weights="int8", speculation="off", kv_blocks=LONG // 16 + 64)
        models = ModelSet(settings, create_backend("cpu"), RandomSource(config), None)
        self.parameters, self.weight_bytes = models.target.shape.parameters, models.footprint(0).weights
        self._runner = assemble(models).target
        self._table, self._tokens = self._runner.new_table(""), random_tokens(2 * LONG)

    def prefill(self, length: int) -> float:
        """Returns its tokens a second."""
        table, first, start = self._table, self._table.num_computed_tokens, time.perf_counter()
        while (end := min(table.num_computed_tokens + CHUNK, length)) > table.num_computed_tokens:
            table.reserve(end)
            self._runner.forward([Span(table, self._tokens[table.num_computed_tokens : end])])
            table.commit(self._tokens, end)
        return (length - first) / (time.perf_counter() - start)

    def step_seconds(self, nodes: int) -> float:
        table, root, path = self._table, self._table.num_computed_tokens, ACCEPTED[:nodes]
        start = time.perf_counter()
        table.reserve_tree(root, nodes)
        self._runner.forward([Span(table, [], binary_tree(nodes))])
        table.keep_path(root, path)
        table.commit(self._tokens, root + len(path))
        self._runner.copy_slots(self._runner.take_copies())
        return time.perf_counter() - start


class Memory:
    def __init__(self, size: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_name("bandwidth.cpp"), Path(folder, "bandwidth.so")
            subprocess.run(["c++", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
            self._read = ctypes.CDLL(str(library)).read_lines
        self._read.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
        self._parts = np.array_split(np.ones(size // 8, np.uint64), usable_cores())
        self._threads = ThreadPoolExecutor(len(self._parts))

    def read_seconds(self, streams: int) -> float:
        start = time.perf_counter()
        list(self._threads.map(lambda part: self._read(part.ctypes.data, len(part), streams), self._parts))
        return time.perf_counter() - start


def run() -> None:
    models = {"Qwen3.5-2B": Stream(QWEN_2B), "Dense": Stream(DENSE)}
    hybrid, dense = models.values()
    memory = Memory(hybrid.weight_bytes)
    seconds: defaultdict[object, list[float]] = defaultdict(list)
    for context in (SHORT, LONG):
        prefills = {model: model.prefill(context) for model in models.values()}
        for _ in range(REPEATS):
            for model, nodes in ((model, nodes) for model in models.values() for nodes in (1, NODES)):
                seconds[model, context, nodes].append(model.step_seconds(nodes))
            for streams in STREAMS if context == SHORT else ():
                seconds[streams].append(memory.read_seconds(streams))
    median = {key: statistics.median(samples) for key, samples in seconds.items()}

    rows = [
        [
            name,
            f"{model.parameters / 1e9:.2f}",
            *(
                f"{1000 * median[model, context, nodes]:.1f}"
                for context in (SHORT, LONG)
                for nodes in (1, NODES)
            ),
            report.figure_text(prefills[model]),
        ]
        for name, model in models.items()
    ]
    header = ["", "Billion weights", "One row, ms", f"{NODES} nodes, ms"]
    header += [f"One row after {LONG:,} tokens, ms", f"{NODES} nodes, ms", "Their prefill, tokens/s"]
    limit = min(median[streams] for streams in STREAMS)
    hybrid_tree, dense_tree = (
        median[each, SHORT, NODES] / median[each, SHORT, 1] for each in (hybrid, dense)
    )
    summary = (
        f"The hybrid's one row reaches {limit / median[hybrid, SHORT, 1]:.0%} of the memory's limit, which "
        f"was {hybrid.weight_bytes / limit / 1e9:.0f} GB/s. Its tree costs {hybrid_tree:.2f} rows, which is "
        f"{hybrid_tree / dense_tree:.2f} times what the dense model's does."
    )
    report.publish("hybrid", report.table(header, rows), summary)
