"""The paged KV cache, and the kernels that write to it."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from draftline_kernels.backend import CacheLayout
from draftline_kernels.block_bytes import BlockBytes
from draftline_kernels.triton.inputs import Inputs
from draftline_kernels.triton.transfers import upload

COLUMNS = 1024


class TritonKvCache:
    """A slot holds every KV head's key, then every KV head's value, in a fused QKV projection's order.

    With MLA there is one KV head. Its value is the last elements of its key, which RoPE does not rotate.

    At 8 bits the elements are signed levels, and `scales` has one for each key and then for each value.
    """

    def __init__(
        self,
        layout: CacheLayout,
        blocks: int,
        block_size: int,
        dtype: torch.dtype,
        device: torch.device,
        bits: int,
    ) -> None:
        self.layout = layout
        self.blocks = blocks
        self.block_size = block_size
        self.slot_width = layout.heads * layout.head_width
        self.dtype = dtype
        size = layout.layers, blocks * block_size
        self.slots = torch.empty(
            *size, self.slot_width, dtype=dtype if bits == 16 else torch.int8, device=device
        )
        self.scales = None if bits == 16 else torch.empty(*size, 2 * layout.heads, device=device)
        self._stored = [self.slots] if self.scales is None else [self.slots, self.scales]
        self._bytes = BlockBytes(self._stored, block_size)

    def copy_slots(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        layers, count = self.layout.layers, len(sources)
        if not layers:
            return
        pairs = upload(np.array([sources, destinations]), self.slots.device)
        for stored in self._stored:
            width = stored.shape[2]
            staged = stored.new_empty(count, layers, width)
            for writes in (False, True):
                _copy_slots[count, layers, triton.cdiv(width, COLUMNS)](
                    stored, staged, pairs, stored.shape[1], WIDTH=width, COLUMNS=COLUMNS, WRITES=writes
                )

    def read_block(self, block: int) -> NDArray[np.uint8]:
        return self._bytes.read(block)

    def write_block(self, block: int, data: NDArray[np.uint8]) -> None:
        self._bytes.write(block, data)

    def rotate_and_store(self, qkv: Tensor, layer: int, rope: Tensor, inputs: Inputs) -> Tensor:
        if self.scales is None:
            return self._rotate(
                qkv, self.layout.heads, rope, inputs.positions, self.slots[layer], inputs.slots
            )
        # A scale needs a whole head, so an 8-bit cache takes its rows from a second kernel.
        stored = qkv.new_empty(len(qkv), self.slot_width, dtype=self.dtype)
        queries = self._rotate(qkv, self.layout.heads, rope, inputs.positions, stored, None)
        self._quantize(stored, inputs.slots, self.slots[layer], self.scales[layer])
        return queries

    def rotate(self, queries: Tensor, rope: Tensor, inputs: Inputs) -> Tensor:
        return self._rotate(queries, 0, rope, inputs.positions, queries, None)

    def _rotate(
        self,
        qkv: Tensor,
        kv_heads: int,
        rope: Tensor,
        positions: Tensor,
        stored: Tensor,
        slots: Tensor | None,
    ) -> Tensor:
        rows, width = qkv.shape
        queries = qkv.new_empty(rows, width - kv_heads * self.layout.head_width, dtype=self.dtype)
        _rotate_and_store[rows, triton.cdiv(width, COLUMNS)](
            qkv,
            rope,
            positions,
            slots,
            queries,
            stored,
            QUERIES_END=queries.shape[1],
            KEYS_END=queries.shape[1] + kv_heads * self.layout.key_width,
            VALUES_START=width - kv_heads * self.layout.value_width,
            WIDTH=width,
            KEY_DIM=self.layout.key_width,
            PAIRS=rope.shape[-1],
            LARGEST=torch.finfo(qkv.dtype).max,
            COLUMNS=COLUMNS,
        )
        return queries

    def _quantize(self, rows: Tensor, slots: Tensor, levels: Tensor, scales: Tensor) -> None:
        key_dim, value_dim = self.layout.head_width - self.layout.value_width, self.layout.value_width
        _quantize[len(rows), 2 * self.layout.heads](
            rows,
            slots,
            levels,
            scales,
            KV_HEADS=self.layout.heads,
            KEY_DIM=key_dim,
            VALUE_DIM=value_dim,
            PADDED_DIM=triton.next_power_of_2(max(key_dim, value_dim)),
        )


@triton.jit
def _copy_slots(
    kv_cache_ptr: tl.tensor,
    staged_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    layer_slots: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    WRITES: tl.constexpr,
) -> None:
    pair, layer = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    slot = tl.load(pairs_ptr + pair + (tl.num_programs(0) if WRITES else 0))
    cached = kv_cache_ptr + (layer * layer_slots + slot) * WIDTH + columns
    staged = staged_ptr + (pair * tl.num_programs(1) + layer) * WIDTH + columns
    if WRITES:
        tl.store(cached, tl.load(staged, columns < WIDTH), columns < WIDTH)
    else:
        tl.store(staged, tl.load(cached, columns < WIDTH), columns < WIDTH)


@triton.jit
def _rotate_and_store(
    qkv_ptr: tl.tensor,
    rope_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    kv_cache_ptr: tl.tensor,
    QUERIES_END: tl.constexpr,
    KEYS_END: tl.constexpr,
    VALUES_START: tl.constexpr,
    WIDTH: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    LARGEST: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    elements = columns % KEY_DIM
    is_rope, is_first_half = (columns < KEYS_END) & (elements < 2 * PAIRS), elements < PAIRS

    sources = qkv_ptr + row * WIDTH + columns
    own = tl.load(sources, columns < WIDTH).to(tl.float32)
    partners = tl.load(sources + tl.where(is_first_half, PAIRS, -PAIRS), is_rope, 0.0).to(tl.float32)
    angles = rope_ptr + tl.load(positions_ptr + row).to(tl.int64) * 2 * PAIRS + elements % PAIRS
    cosines, sines = tl.load(angles, is_rope, 1.0), tl.load(angles + PAIRS, is_rope, 0.0)
    rotated = own * cosines + tl.where(is_first_half, -partners, partners) * sines

    tl.store(queries_ptr + row * QUERIES_END + columns, rotated, columns < QUERIES_END)
    slot = row if slots_ptr is None else tl.load(slots_ptr + row).to(tl.int64)
    is_cached = (columns >= QUERIES_END) & (columns < WIDTH)
    # Stored values must be finite: attention masks a value with a weight of 0, and 0 * inf or NaN is NaN.
    finite = tl.where(own == own, tl.clamp(own, -LARGEST, LARGEST), 0.0)
    cached = tl.where(columns < VALUES_START, rotated, finite)
    if slot >= 0:
        tl.store(kv_cache_ptr + slot * (WIDTH - QUERIES_END) + columns - QUERIES_END, cached, is_cached)


@triton.jit
def _quantize(
    rows_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    levels_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    KV_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """One key or value of one row."""
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    WIDTH: tl.constexpr = KV_HEADS * (KEY_DIM + VALUE_DIM)
    elements = tl.arange(0, PADDED_DIM)
    columns = tl.minimum(part, KV_HEADS) * KEY_DIM + tl.maximum(part - KV_HEADS, 0) * VALUE_DIM + elements
    is_real = elements < tl.where(part < KV_HEADS, KEY_DIM, VALUE_DIM)
    x = tl.load(rows_ptr + row * WIDTH + columns, is_real, 0.0).to(tl.float32)
    # The sum carries a key's NaN into its scale. Values are finite already.
    scale = tl.maximum(tl.max(tl.abs(x)), 1e-30) / 127 + tl.sum(x * 0)
    levels = tl.where(scale == scale, tl.floor(x / scale + 0.5), 0.0)
    slot = tl.load(slots_ptr + row).to(tl.int64)
    if slot >= 0:
        tl.store(levels_ptr + slot * WIDTH + columns, levels.to(tl.int8), is_real)
        tl.store(scales_ptr + slot * 2 * KV_HEADS + part, scale)
