"""Every operation in fp32, written for clarity and not for speed."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from draftline_kernels.backend import Backend, CacheLayout, Ops
from draftline_kernels.draw import Draw, Ranking
from draftline_kernels.quantization import rounded
from draftline_kernels.reference.sampling import rank_tokens
from draftline_kernels.step import MASK_BITS, Step


class ReferenceCache:
    def __init__(self, layout: CacheLayout, blocks: int, block_size: int) -> None:
        self.layout = layout
        self.block_size = block_size
        shape = (layout.layers, blocks * block_size, layout.heads)
        self.keys = torch.empty(*shape, layout.key_width)
        self.values = torch.empty(*shape, layout.value_width)

    def copy_slots(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        for pool in (self.keys, self.values):
            pool[:, list(destinations)] = pool[:, list(sources)]


class ReferenceOps(Ops[Tensor]):
    def __init__(self, step: Step, cache: ReferenceCache) -> None:
        self._step = step
        self._cache = cache
        self._requests = [
            (slice(first, last), *self._plan(request, slice(first, last)))
            for request, (first, last) in enumerate(pairwise(step.row_starts.tolist()))
        ]

    def _plan(self, request: int, rows: slice) -> tuple[Tensor, Tensor]:
        """The slots that any of a request's rows sees, and which row sees which."""
        step, block_size = self._step, self._cache.block_size
        offsets = torch.arange(int(step.lengths[request]))
        bit = offsets - torch.tensor(step.visible[rows])[:, None]  # [rows, offsets]
        masks = torch.tensor(step.masks[rows].view("int64"))[:, None]
        in_mask = (bit < MASK_BITS) & ((masks >> bit.clamp(0, MASK_BITS - 1)) & 1).bool()
        sees = (bit < 0) | in_mask
        blocks = torch.tensor(step.block_tables[request])[offsets // block_size]
        slots = blocks * block_size + offsets % block_size
        seen = sees.any(0)
        return slots[seen], sees[:, seen]

    def embed(self, table: Tensor) -> Tensor:
        return table[self._step.token_ids.tolist()]

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.linear(x, weight, bias)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return self.rms_norm(residual.add_(x), weight, epsilon)

    def gated_silu(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def rotate_and_store(self, qkv: Tensor, layer: int, rotary: Tensor) -> Tensor:
        layout, slots = self._cache.layout, self._step.slots.tolist()
        values_start = qkv.shape[1] - layout.heads * layout.value_width
        heads = qkv[:, :values_start].unflatten(1, (-1, layout.key_width))  # queries, then keys
        cos, sin = rotary[self._step.positions.tolist()].split(1, dim=1)  # [rows, 1, n]
        n = rotary.shape[-1]
        first, second, rest = heads[..., :n], heads[..., n : 2 * n], heads[..., 2 * n :]
        heads = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
        self._cache.keys[layer, slots] = heads[:, -layout.heads :]
        self._cache.values[layer, slots] = qkv[:, values_start:].unflatten(1, (layout.heads, -1))
        return heads[:, : -layout.heads].flatten(1)

    def attend(self, queries: Tensor, layer: int, scale: float) -> Tensor:
        layout = self._cache.layout
        grouped = queries.unflatten(1, (layout.heads, -1, layout.key_width))
        results = []
        for rows, slots, sees in self._requests:
            scores = torch.einsum("rhgd,shd->hgrs", grouped[rows], self._cache.keys[layer, slots])
            weights = (scores * scale).masked_fill(~sees, -torch.inf).softmax(-1)
            results.append(torch.einsum("hgrs,shd->rhgd", weights, self._cache.values[layer, slots]))
        return torch.cat(results).flatten(1)

    def outputs(self, x: Tensor) -> Tensor:
        return x[self._step.output_rows.tolist()]


class ReferenceBackend(Backend):
    name = "reference"
    weight_bytes = 4
    cache_value_bytes = 4

    def matrix(self, weight: Tensor) -> Tensor:
        return self.constant(weight if self.precision.bits == 16 else rounded(weight, self.precision.bits))

    def constant(self, values: Tensor) -> Tensor:
        return values.to(torch.float32, copy=True)

    def cache(self, layout: CacheLayout, blocks: int, block_size: int) -> ReferenceCache:
        return ReferenceCache(layout, blocks, block_size)

    def compile(
        self, forward: Callable[[Ops[Tensor]], Tensor], cache: ReferenceCache
    ) -> Callable[[Step], Tensor]:
        return lambda step: forward(ReferenceOps(step, cache))

    def sample(self, logits: Tensor, draws: Sequence[Draw], ranks: int) -> Ranking:
        rows = [rank_tokens(row, draw, ranks) for row, draw in zip(logits, draws, strict=True)]
        return Ranking([tokens for tokens, _ in rows], [confidences for _, confidences in rows])
