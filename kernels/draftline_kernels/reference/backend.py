"""The `reference` backend, which the others are tested against."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from draftline_kernels.backend import Backend, CacheLayout
from draftline_kernels.draw import Draw, Ranking
from draftline_kernels.fp8 import Weight, widened
from draftline_kernels.ops import Ops
from draftline_kernels.quantization import rounded
from draftline_kernels.recurrent import StateLayout
from draftline_kernels.reference.kv_cache import ReferenceKvCache
from draftline_kernels.reference.ops import ReferenceOps
from draftline_kernels.reference.recurrent import ReferenceStates
from draftline_kernels.reference.sampling import top_tokens
from draftline_kernels.step import Step


class ReferenceBackend(Backend):
    name = "reference"
    keeps_levels = False
    weight_bytes = 4
    cache_value_bytes = 4

    def slot_bytes(self, layout: CacheLayout) -> int:
        return self.cache_value_bytes * layout.values_per_slot

    def stack(self, count: int, weight_at: Callable[[int], Weight]) -> list[Tensor]:
        return [self.constant(self._values(weight_at(index))) for index in range(count)]

    def _values(self, weight: Weight) -> Tensor:
        bits = self.precision.bits
        return rounded(weight, bits) if bits < 16 and isinstance(weight, Tensor) else widened(weight)

    def constant(self, values: Tensor) -> Tensor:
        return values.to(torch.float32, copy=True)

    def cache(self, layout: CacheLayout, blocks: int, block_size: int) -> ReferenceKvCache:
        return ReferenceKvCache(layout, blocks, block_size, self.precision.kv_cache_bits)

    def state_cache(self, layout: StateLayout, states: int, entries: int) -> ReferenceStates:
        return ReferenceStates(layout, states, entries)

    def compile(
        self,
        forward: Callable[[Ops[Tensor]], Tensor],
        cache: ReferenceKvCache,
        window_cache: ReferenceKvCache | None = None,
        states: ReferenceStates | None = None,
    ) -> Callable[[Step], Tensor]:
        return lambda step: forward(ReferenceOps(step, cache, window_cache, states))

    def sample(self, logits: Tensor, draws: Sequence[Draw], ranks: int) -> Ranking:
        rows = [top_tokens(row, draw, ranks) for row, draw in zip(logits, draws, strict=True)]
        return Ranking([tokens for tokens, _ in rows], [confidences for _, confidences in rows])
