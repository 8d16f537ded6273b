"""Times other entries for this GPU's line of `tuning.py`, and prints the best. It changes no file."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import product
from statistics import geometric_mean
from typing import Any

import torch
import triton

from draftline_kernels import BackendError, create_backend
from draftline_kernels.triton.matmul import matmul
from draftline_kernels.triton.matrix import Matrix
from draftline_kernels.triton.tuning import TUNINGS, Tile, capability, current_tuning
from gpu.attention import Attention
from gpu.models import Scale
from gpu.timing import seconds_of

TILES = {
    "few_rows": [Tile(16, outputs, 4, stages) for outputs, stages in product((64, 128), (4, 6, 8, 12))],
    "some_rows": [Tile(*each) for each in product((32, 64), (64, 128), [4], (3, 5))],
    "many_rows": [Tile(*sizes, 8, n) for sizes, n in product([(64, 128), (128, 128), (256, 128)], (3, 4))],
}
ROWS = {"few_rows": 8, "some_rows": 64, "many_rows": 1024}
ATTENTION = {
    "attention_keys": (32, 64),
    "attention_stages": (2, 3, 4, 5),
    "programs_per_multiprocessor": (1, 2, 4, 8),
}


def products(scale: Scale) -> None:
    """By the target's narrowest product and its widest, at each precision."""
    backend, hidden = create_backend("triton"), scale.target.hidden_size
    weights = [
        Matrix.of(torch.randn(outputs, hidden, device=backend.device), bits, backend.dtype, backend.device)
        for outputs, bits in product((hidden, 2 * scale.target.intermediate_size), (16, 8, 4))
    ]

    def seconds(rows: int) -> list[float]:
        x = torch.randn(min(rows, 5 * scale.context), hidden, dtype=backend.dtype, device=backend.device)
        return [_cold_seconds(partial(matmul, x, weight, None, x.dtype), scale) for weight in weights]

    for name, tiles in TILES.items():
        _choose(name, tiles[: scale.repeats], partial(seconds, ROWS[name]))


def attention(scale: Scale) -> None:
    """By one long decode, a crowd's decodes and trees, and a prompt."""

    def seconds() -> list[float]:
        layers, crowd = (
            Attention(scale, [1, scale.requests, 8 * scale.requests]),
            [scale.context] * scale.requests,
        )
        return [
            layers.layer_seconds([8 * scale.context]),
            layers.layer_seconds(crowd),
            layers.layer_seconds(crowd, nodes=8),
            layers.layer_seconds(crowd[:1], new=scale.context - 1),
        ]

    for name, values in ATTENTION.items():
        _choose(name, values[: scale.repeats], seconds)


def _choose(name: str, candidates: Iterable[Any], seconds: Callable[[], Sequence[float]]) -> None:
    """Try each value of one entry, and keep the best for the entries that follow."""
    tuning, means = current_tuning(), {}
    for value in dict.fromkeys([getattr(tuning, name), *candidates]):
        TUNINGS[capability()] = tuning._replace(**{name: value})
        try:
            times = seconds()
        except (triton.runtime.OutOfResources, BackendError) as error:
            print(f"  {name}={value}: {error}")
        else:
            means[value] = geometric_mean(times)
            print(f"  {f'{name}={value}':64}", *(f"{1e6 * each:8.1f}" for each in times), "µs")
    best = min(means, key=means.__getitem__)
    TUNINGS[capability()] = tuning._replace(**{name: best})
    gain = means[getattr(tuning, name)] / means[best]
    print(f"  best for sm_{capability()}: {name}={best}, {gain:.2f} times as fast as today's\n")


def _cold_seconds(work: Callable[[], object], scale: Scale) -> float:
    """A small product takes less time than its launch, and would stay in L2. Triton's timer sees to both."""
    if not torch.cuda.is_available():
        return seconds_of(work, scale)
    return float(triton.testing.do_bench(work, warmup=5, rep=20, return_mode="median")) / 1000
