"""The figures of paged attention alone."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.nn import functional

from draftline_engine.kv_cache.block_pool import BlockPool
from draftline_engine.models.shape import ModelShape
from draftline_engine.runner.forward_batch import build_step
from draftline_kernels import Ops, create_backend
from gpu.models import Scale
from gpu.spans import TOKENS, span_after
from gpu.timing import bandwidth, seconds_of, show

BLOCK_SIZE = 16
LAYERS = 8  # Enough to outweigh the rest of the step, and to push each other out of L2.


class Attention:
    """The target's attention layers, over a full KV cache."""

    def __init__(self, scale: Scale, graph_rows: Sequence[int] | None = None) -> None:
        backend = create_backend("triton")
        backend.graph_rows = graph_rows or backend.graph_rows
        layout = ModelShape(scale.target).cache_layouts[0]
        self.layout = layout = replace(layout, layers=min(layout.layers, LAYERS))
        self.cache = backend.cache(layout, max(32, scale.requests) * scale.context // BLOCK_SIZE, BLOCK_SIZE)
        self.cache.slots.normal_()
        self._scale, width = scale, layout.key_width
        table = backend.matrix(
            torch.randn(TOKENS, layout.heads * layout.group * width + self.cache.slot_width)
        )
        rotary = backend.constant(torch.ones(8 * scale.context, 2, width // 2))

        def forward(ops: Ops[torch.Tensor]) -> torch.Tensor:
            queries = ops.rotate_and_store(ops.embed(table), 0, rotary)
            results = [ops.attend(queries, layer, width**-0.5) for layer in range(layout.layers)]
            return ops.outputs(results[-1])

        self._run = backend.compile(forward, self.cache)

    def layer_seconds(self, contexts: Sequence[int], new: int = 0, nodes: int = 1, shared: int = 0) -> float:
        """Each request's last rows are `new` tokens and a tree. All have the same first `shared` tokens."""
        pool = BlockPool(self.cache.blocks, BLOCK_SIZE)
        step = build_step([span_after(pool, context - new - nodes, new, nodes) for context in contexts])
        step.block_tables[:, : shared // BLOCK_SIZE] = step.block_tables[0, : shared // BLOCK_SIZE]
        return seconds_of(lambda: self._run(step), self._scale) / self.layout.layers


def report(scale: Scale) -> None:
    attention, even = Attention(scale), [scale.context] * scale.requests
    decode, slot_bytes = attention.layer_seconds(even), attention.cache.slots[0, 0].nbytes
    share = sum(even) * slot_bytes / decode / bandwidth(attention.cache.slots.device, scale)
    show("attention, decode: share of bandwidth", decode, share, least=0.8)
    trees = attention.layer_seconds(even, nodes=8)
    show("attention, 8-node trees: time over the decode's", trees, trees / decode, most=1.25)
    shared = attention.layer_seconds(even, shared=scale.context * 3 // 4)
    show("attention, three quarters shared: time over the decode's", shared, shared / decode)

    contexts = [8 * scale.context, *[scale.context // 8] * (2 * scale.requests - 1)]
    skewed = attention.layer_seconds(contexts)
    spread = attention.layer_seconds([sum(contexts) // len(contexts)] * len(contexts))
    show("attention, one long context: time over an even spread's", skewed, skewed / spread, most=1.5)

    prompt = attention.layer_seconds([scale.context], new=scale.context - 1)
    speed = _fused_seconds(attention, scale) / prompt
    show("attention, one prompt: speed over PyTorch's fused", prompt, speed, least=0.8)


def _fused_seconds(attention: Attention, scale: Scale) -> float:
    layout = attention.layout
    inputs = [
        attention.cache.slots.new_empty(1, heads, scale.context, layout.key_width).normal_()
        for heads in (layout.heads * layout.group, layout.heads, layout.heads)
    ]
    return seconds_of(
        lambda: functional.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True), scale
    )
