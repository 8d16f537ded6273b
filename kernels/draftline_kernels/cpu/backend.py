"""The `cpu` backend: bf16 or quantized weights, a bf16 or 8-bit KV cache, and fp32 sums."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftline_kernels.backend import Backend, BackendError, CacheLayout
from draftline_kernels.cpu import _native, matrix
from draftline_kernels.cpu.recorder import Buffer, Recorder
from draftline_kernels.draw import Draw, Ranking
from draftline_kernels.fp8 import Weight
from draftline_kernels.ops import Ops
from draftline_kernels.pending import Later
from draftline_kernels.recurrent import StateLayout
from draftline_kernels.step import Step


def instruction_sets() -> list[str]:
    """The instruction sets that this processor runs, the default first."""
    return _native.instruction_sets()


class CpuBackend(Backend):
    name = "cpu"
    cache_value_bytes = 2

    def __init__(self, threads: int, isa: str = "auto") -> None:
        available = instruction_sets()
        if isa not in ("auto", *available):
            raise BackendError(
                f"this processor cannot run {isa!r}: set --cpu-isa to auto, {', '.join(available)}"
            )
        self.isa = available[0] if isa == "auto" else isa
        self.threads = threads
        # The copies that `with_precision` makes share this set, so any of them can free every workspace.
        self._programs: WeakSet[_native.Program] = WeakSet()

    @property
    def description(self) -> str:
        return f"cpu ({self.isa}, {self.precision.name}, {self.precision.kv_cache_name})"

    def stack(self, count: int, weight_at: Callable[[int], Weight]) -> _native.Matrix:
        return matrix.stack(count, weight_at, self.precision.bits, self.isa, self.threads)

    def matrix_in_chunks(self, outputs: int, chunks: Iterable[Weight]) -> _native.Matrix:
        return matrix.in_chunks(outputs, chunks, self.precision.bits, self.isa, self.threads)

    def constant(self, values: Tensor) -> Tensor:
        return values.to(torch.float32, copy=True).contiguous()

    def cache(self, layout: CacheLayout, blocks: int, block_size: int) -> _native.KvCache:
        return _native.KvCache(
            layout.layers,
            layout.heads,
            layout.key_width,
            layout.value_width,
            layout.is_latent,
            self.precision.kv_cache_bits,
            layout.window,
            blocks,
            block_size,
        )

    def state_cache(self, layout: StateLayout, states: int, entries: int) -> _native.StateCache:
        heads = layout.key_heads, layout.value_heads, layout.key_dim, layout.value_dim
        return _native.StateCache(self.isa, self.threads, layout.layers, *heads, states, entries)

    def compile(
        self,
        forward: Callable[[Ops[Buffer]], Buffer],
        cache: _native.KvCache,
        window_cache: _native.KvCache | None = None,
        states: _native.StateCache | None = None,
    ) -> Callable[[Step], Tensor]:
        self._programs.add(program := _native.Program(self.isa, cache, window_cache, states))
        result = forward(Recorder(program, [cache, window_cache] if window_cache else [cache], states))

        def run(step: Step) -> Tensor:
            logits = program.run(
                step.token_ids,
                step.positions,
                step.slots,
                step.visible,
                step.masks,
                step.row_starts,
                step.lengths,
                step.block_tables,
                step.output_rows,
                step.window_slots,
                step.window_tables,
                step.states,
                step.saved_states,
                step.node_entries,
                result.view,
                self.threads,
            )
            return torch.from_numpy(logits)

        return run

    def release_working_memory(self) -> None:
        for program in self._programs:
            program.release_working_memory()
        super().release_working_memory()

    def sample(self, logits: Tensor, draws: Sequence[Draw], ranks: int) -> Ranking:
        settings = [
            (d.seed, d.position, d.temperature, d.top_k, d.top_p, d.min_p, d.adjustment, d.allowed)
            for d in draws
        ]
        return Ranking(*_native.sample(logits.numpy(), settings, ranks, self.isa, self.threads))

    def top_logits(self, logits: Tensor, top_n: int) -> Later[tuple[NDArray[np.int64], NDArray[np.float32]]]:
        tokens, values = _native.top_logits(logits.numpy(), top_n, self.isa, self.threads)
        top = np.array(tokens, np.int64).reshape(-1, top_n), np.array(values, np.float32).reshape(-1, top_n)
        return lambda: top
