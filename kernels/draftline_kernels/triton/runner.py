"""Runs steps. A small one is padded and replayed as a CUDA graph, and a large one runs eagerly."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from draftline_kernels.ops import Ops
from draftline_kernels.step import Step
from draftline_kernels.triton.attention import has_wide_heads
from draftline_kernels.triton.inputs import Inputs, LaunchSizes
from draftline_kernels.triton.kv_cache import TritonKvCache
from draftline_kernels.triton.matmul import MAX_FEW_ROWS, MAX_SOME_ROWS
from draftline_kernels.triton.ops import TritonOps
from draftline_kernels.triton.recurrent import StateInputs, TritonStates
from draftline_kernels.triton.tiling import Tiling

PREFILL_TILE_QUERIES = 128
# Block table entries reserved for each row of the largest graph. A step's requests share the total.
MAX_TABLE_BLOCKS = 2048
WARM_UP_ROWS = (1, MAX_FEW_ROWS + 1, 2048)  # The last gives even each of many experts over 16 rows.


class Runner:
    """The constructor compiles every kernel that a step can need, and captures the graphs.

    Each KV cache has its own tiling, and so its own `Inputs`.
    """

    def __init__(
        self,
        forward: Callable[[Ops[Tensor]], Tensor],
        kv_caches: Sequence[TritonKvCache],
        states: TritonStates | None,
        graph_rows: Sequence[int],
        tilings: Sequence[Tiling],
    ) -> None:
        self._forward = forward
        self._kv_caches = kv_caches
        self._states = states
        self._device = kv_caches[0].slots.device
        self._graph_rows = sorted(graph_rows)
        self._eager_tilings = list(map(_eager_tiling, tilings, kv_caches))

        # Warm up with a step of padding for each matmul tile shape. The interpreter compiles nothing.
        for rows in (1,) if self._device.type == "cpu" else WARM_UP_ROWS:
            sizes = LaunchSizes(rows, outputs=min(rows, MAX_SOME_ROWS + 1), programs=1, splits=2)
            logits = self._run(
                [Inputs(self._buffer(sizes, 1), sizes, each) for each in self._eager_tilings], None
            )

        # Only one graph runs at a time, so they share their inputs, their logits and their working memory.
        max_rows = max(graph_rows, default=0)
        self._table_capacity = max_rows * min(kv_caches[0].blocks, MAX_TABLE_BLOCKS)
        buffers = [
            self._buffer(LaunchSizes.for_any_step(max_rows + 1, each), self._table_capacity)
            for each in tilings
        ]
        self._logits = logits.new_empty(max_rows, logits.shape[1], dtype=torch.float32)
        self._inputs = [
            [
                Inputs(buffer, LaunchSizes.for_any_step(rows, each), each)
                for buffer, each in zip(buffers, tilings, strict=True)
            ]
            for rows in self._graph_rows
        ]
        self._state_inputs = self._state_inputs_for(max_rows)
        pool = torch.cuda.graph_pool_handle() if self._device.type == "cuda" else None
        # Capture the largest first, so that the others can reuse its memory.
        self._replays = [self._capture(inputs, pool) for inputs in reversed(self._inputs)][::-1]

    def __call__(self, step: Step) -> Tensor:
        index = bisect_left(self._graph_rows, max(len(step.token_ids), len(step.output_rows)))
        if index == len(self._graph_rows) or step.block_tables.size > self._table_capacity:
            return self._run([self._inputs_for(step, tiling) for tiling in self._eager_tilings], step)
        _load(self._inputs[index], self._state_inputs, step)
        self._replays[index]()
        return self._logits[: len(step.output_rows)]

    def _inputs_for(self, step: Step, tiling: Tiling) -> Inputs:
        sizes = LaunchSizes.for_step(step, tiling)
        return Inputs(self._buffer(sizes, step.block_tables.size), sizes, tiling)

    def _state_inputs_for(self, rows: int) -> StateInputs | None:
        return StateInputs(self._states, rows) if self._states else None

    def _run(self, inputs: Sequence[Inputs], step: Step | None) -> Tensor:
        _load(inputs, state_inputs := self._state_inputs_for(inputs[0].sizes.rows), step)
        return self._forward(TritonOps(inputs, self._kv_caches, state_inputs)).float()

    def _run_in_place(self, inputs: Sequence[Inputs]) -> None:
        ops = TritonOps(inputs, self._kv_caches, self._state_inputs)
        self._logits[: inputs[0].sizes.outputs] = self._forward(ops)

    def _capture(
        self, inputs: Sequence[Inputs], pool: "torch.cuda._POOL_HANDLE | None"
    ) -> Callable[[], None]:
        """Capture a CUDA graph, and return its replay. Without CUDA, that reruns the same launches."""
        run = partial(self._run_in_place, inputs)
        _load(inputs, self._state_inputs, None)
        run()  # Warm-up, since nothing may be compiled or loaded during a capture.
        if pool is None:
            return run
        graph = torch.cuda.CUDAGraph()
        # Thread-local, so that CUDA calls from NCCL's threads do not abort the capture.
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            run()
        return graph.replay

    def _buffer(self, sizes: LaunchSizes, table_words: int) -> Tensor:
        return torch.empty(sizes.fields()[1] + table_words, dtype=torch.int32, device=self._device)


def _eager_tiling(tiling: Tiling, kv_cache: TritonKvCache) -> Tiling:
    """A larger tile, unless it would change the order of a deterministic sum, or would not fit."""
    keeps_tile = tiling.deterministic or has_wide_heads(kv_cache.layout)
    return tiling if keeps_tile else replace(tiling, queries=PREFILL_TILE_QUERIES)


def _load(inputs: Sequence[Inputs], state_inputs: StateInputs | None, step: Step | None) -> None:
    if state_inputs:
        state_inputs.load(step)
    for each in inputs:
        each.load(step.windowed if step and each.tiling.window else step)
