"""Paged attention for prefill chunks, decodes and trees, in one ragged batch.

Each context is divided among several programs, the splits (split-KV, as in flash-decoding). It is read in
tiles of keys. A stripe is a few consecutive tiles, and stripes go to the splits round-robin. So with a
fixed number of splits, the order of a sum depends on no length. `tiling.py` says what each program does.

In deterministic mode, tiles are cut by position and not by offset, so that a tree node sums its keys in
the same order as a decode. Position and offset differ only for a node off the first chain of its tree.
The tiles that hold such a node's ancestors are gathered separately for it.

With a sliding window the tiles stay where they are: those behind it are skipped, and the rest are masked.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftline_kernels.backend import CacheLayout
from draftline_kernels.triton.inputs import Inputs
from draftline_kernels.triton.kv_cache import TritonKvCache
from draftline_kernels.triton.tiling import MAX_SPLITS, PROGRAM_WORDS
from draftline_kernels.triton.tuning import current_tuning

QUERIES_PER_WARP = 16
MAX_NARROW_HEAD = 128
MAX_COMBINED_HEADS = 8  # The most heads that one program of `_combine` handles.

# The running maximum before a query has seen a key. It is finite, because -inf minus -inf is NaN.
INITIAL_MAX = tl.constexpr(-1e30)
WORDS = tl.constexpr(PROGRAM_WORDS)
# As in `tiling.Programs`.
AT_FIRST, AT_END, AT_TABLE, AT_SPLIT, AT_SPLITS, AT_START, AT_STOP, AT_PARTIAL = map(
    tl.constexpr, range(PROGRAM_WORDS)
)
LOG2_E = tl.constexpr(math.log2(math.e))


def has_wide_heads(layout: CacheLayout) -> bool:
    """Whether a query needs so many accumulators that tiles must be smaller."""
    return layout.is_latent or layout.value_width > MAX_NARROW_HEAD


def attend(
    queries: Tensor, kv_cache: TritonKvCache, layer: int, scale: float, sinks: Tensor | None, inputs: Inputs
) -> Tensor:
    layout, sizes, tiling = kv_cache.layout, inputs.sizes, inputs.tiling
    query_heads = layout.heads * tiling.gqa_group
    results = queries.new_empty(sizes.rows, query_heads * layout.value_width)
    partial_count = sizes.rows * query_heads * sizes.splits if sizes.splits > 1 else 1
    partial_results = queries.new_empty(partial_count, layout.value_width, dtype=torch.float32)
    partial_lse = queries.new_empty(partial_count, dtype=torch.float32)
    # With MLA this is only the key's rope part. The latent part is loaded as the value, and scored there.
    key_dim = layout.head_width - layout.value_width
    is_wide = has_wide_heads(layout)
    _attend[sizes.programs, layout.heads](
        queries,
        kv_cache.slots[layer],
        None if kv_cache.scales is None else kv_cache.scales[layer],
        inputs.programs,
        inputs.block_tables,
        inputs.prefix_lens,
        inputs.masks,
        inputs.starts if layout.window else None,
        inputs.ends,
        sinks,
        results,
        partial_results,
        partial_lse,
        sizes.splits,
        scale * math.log2(math.e),
        KV_HEADS=layout.heads,
        GQA_GROUP=tiling.gqa_group,
        QUERY_DIM=layout.key_width,
        KEY_DIM=key_dim,
        VALUE_DIM=layout.value_width,
        PADDED_KEY_DIM=_padded_dim(key_dim),
        PADDED_VALUE_DIM=_padded_dim(layout.value_width),
        BLOCK_SIZE=kv_cache.block_size,
        QUERIES=tiling.queries,
        KEYS=tiling.keys,
        STRIPE=tiling.stripe_keys // tiling.keys,
        BY_POSITION=tiling.deterministic,
        num_warps=8 if is_wide else max(4, tiling.queries // QUERIES_PER_WARP),
        num_stages=tiling.stages,
        maxnreg=255 if is_wide else current_tuning().max_registers,
        enable_fp_fusion=False,
    )
    if sizes.splits > 1:
        chunk_heads = tiling.gqa_group if tiling.gqa_group <= MAX_COMBINED_HEADS else 1
        _combine[sizes.rows, query_heads // chunk_heads](
            partial_results,
            partial_lse,
            inputs.partials,
            results,
            sizes.splits,
            HEAD_CHUNKS=query_heads // chunk_heads,
            CHUNK_HEADS=chunk_heads,
            VALUE_DIM=layout.value_width,
            PADDED_VALUE_DIM=_padded_dim(layout.value_width),
            SPLITS=MAX_SPLITS,
        )
    return results


def _padded_dim(dim: int) -> int:
    return max(16, 1 << (dim - 1).bit_length())


@triton.jit(do_not_specialize=["max_splits"])
def _attend(
    queries_ptr: tl.tensor,
    kv_cache_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    programs_ptr: tl.tensor,
    tables_ptr: tl.tensor,
    prefix_lens_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    results_ptr: tl.tensor,
    partial_results_ptr: tl.tensor,
    partial_lse_ptr: tl.tensor,
    max_splits: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    QUERY_DIM: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    STRIPE: tl.constexpr,
    BY_POSITION: tl.constexpr,
) -> None:
    program_ptr, kv_head = programs_ptr + WORDS * tl.program_id(0), tl.program_id(1)
    first, last = tl.load(program_ptr + AT_FIRST), tl.load(program_ptr + AT_END) - 1
    if first > last:
        return
    table_ptr = tables_ptr + tl.load(program_ptr + AT_TABLE)
    split, splits = tl.load(program_ptr + AT_SPLIT), tl.load(program_ptr + AT_SPLITS)
    # The context is taken to be only the part of it that this program shares in.
    skipped, stop = tl.load(program_ptr + AT_START), tl.load(program_ptr + AT_STOP)

    # A tile that is not full is padded by repeating its last query.
    rows, places = _locate(tl.minimum(first + tl.arange(0, QUERIES), last), kv_head, KV_HEADS, GQA_GROUP)
    prefix_lens = tl.minimum(tl.load(prefix_lens_ptr + rows), stop) - skipped
    ends = tl.minimum(tl.load(ends_ptr + rows), stop) - skipped
    masks = tl.where(prefix_lens < ends, tl.load(masks_ptr + rows), 0)
    end = tl.max(ends)
    unmasked_tiles = _own_tiles(tl.min(prefix_lens) // KEYS, split, splits, STRIPE)
    all_tiles = _own_tiles(tl.cdiv(end, KEYS), split, splits, STRIPE)
    if all_tiles == 0:
        return
    skipped_tiles = 0
    if starts_ptr is not None:
        starts = tl.load(starts_ptr + rows)
        earliest = tl.min(tl.minimum(starts, prefix_lens))
        skipped_tiles = _own_tiles(earliest // KEYS, split, splits, STRIPE)

    queries = _load_rows(queries_ptr, places * QUERY_DIM, None, KEY_DIM, PADDED_KEY_DIM)
    latent_queries = None
    if QUERY_DIM > KEY_DIM:
        latent_queries = _load_rows(
            queries_ptr + KEY_DIM, places * QUERY_DIM, None, VALUE_DIM, PADDED_VALUE_DIM
        )
    keys_ptr = kv_cache_ptr + kv_head * KEY_DIM
    values_ptr = kv_cache_ptr + KV_HEADS * KEY_DIM + kv_head * VALUE_DIM
    SLOT_WIDTH: tl.constexpr = KV_HEADS * (KEY_DIM + VALUE_DIM)
    highest = tl.full([QUERIES], INITIAL_MAX, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    sums = tl.zeros([QUERIES, PADDED_VALUE_DIM], tl.float32)
    if sinks_ptr is not None:
        # A sink is a first key with no value, which only the first split sees.
        sinks = tl.load(sinks_ptr + places % (KV_HEADS * GQA_GROUP)) * LOG2_E
        is_first = (split == 0) & (skipped == 0)
        highest, total = tl.where(is_first, sinks, highest), tl.where(is_first, 1.0, total)

    # These tiles lie within every query's prefix, so they need no mask but a window's.
    for index in range(skipped_tiles, unmasked_tiles):
        offsets = _tile_start(index, split, splits, STRIPE, KEYS) + tl.arange(0, KEYS)
        is_held, in_window = None, None
        if starts_ptr is not None:
            is_held, in_window = offsets >= earliest, offsets[None, :] >= starts[:, None]
        slots = _slots(table_ptr, offsets, BLOCK_SIZE)
        keys = _load_rows(keys_ptr, slots * SLOT_WIDTH, is_held, KEY_DIM, PADDED_KEY_DIM)
        values = _load_rows(values_ptr, slots * SLOT_WIDTH, is_held, VALUE_DIM, PADDED_VALUE_DIM)
        if scales_ptr is not None:
            keys, values = _dequantize(keys, values, scales_ptr, slots, is_held, KV_HEADS, queries.dtype)
        highest, total, sums = _online_softmax(
            queries, latent_queries, keys, values, in_window, scale, highest, total, sums
        )

    for index in tl.range(unmasked_tiles, all_tiles, num_stages=1):
        start = _tile_start(index, split, splits, STRIPE, KEYS)
        along = start + tl.arange(0, KEYS)
        # Round 0 serves every row that needs no gather. Each later round gathers the keys of one row.
        rounds = 1
        if BY_POSITION:
            needs_gather = (masks != 0) & (prefix_lens < start + KEYS) & (start < ends)
            first_gathered = tl.min(tl.where(needs_gather, rows, last))
            rounds += tl.maximum(0, tl.max(tl.where(needs_gather, rows, -1)) + 1 - first_gathered)
        for round_index in tl.range(rounds, num_stages=1):
            offsets, limit = along, end
            if not BY_POSITION:
                sees = _in_mask(along[None, :] - prefix_lens[:, None], masks[:, None])
            else:
                is_served = ~needs_gather
                if round_index > 0:
                    row = first_gathered + round_index - 1
                    offsets = _offsets_at(along, tl.load(prefix_lens_ptr + row), tl.load(masks_ptr + row))
                    is_served, limit = needs_gather & (rows == row), tl.load(ends_ptr + row)
                sees = along[None, :] < tl.where(is_served, ends, 0)[:, None]
            is_used = along < limit
            if starts_ptr is not None:
                is_used, sees = is_used & (along >= earliest), sees & (along[None, :] >= starts[:, None])
            slots = _slots(table_ptr, tl.where(is_used, offsets, 0), BLOCK_SIZE)
            keys = _load_rows(keys_ptr, slots * SLOT_WIDTH, is_used, KEY_DIM, PADDED_KEY_DIM)
            values = _load_rows(values_ptr, slots * SLOT_WIDTH, is_used, VALUE_DIM, PADDED_VALUE_DIM)
            if scales_ptr is not None:
                keys, values = _dequantize(keys, values, scales_ptr, slots, is_used, KV_HEADS, queries.dtype)
            highest, total, sums = _online_softmax(
                queries, latent_queries, keys, values, sees, scale, highest, total, sums
            )

    # The volatile load stops the compiler from computing the stores' addresses early and spilling them.
    query_ids = tl.load(program_ptr + AT_FIRST, volatile=True) + tl.arange(0, QUERIES)
    partial = tl.load(program_ptr + AT_PARTIAL)
    is_real = query_ids <= last
    rows, places = _locate(query_ids, kv_head, KV_HEADS, GQA_GROUP)
    total = tl.where(total == 0, 1.0, total)
    means = sums / total[:, None]
    columns = tl.arange(0, PADDED_VALUE_DIM)[None, :]
    if partial < 0:
        is_stored = is_real[:, None] & (columns < VALUE_DIM)
        tl.store(results_ptr + places[:, None] * VALUE_DIM + columns, means, is_stored)
    else:
        partials = places * max_splits + partial
        is_reached = skipped + split * STRIPE * KEYS < tl.load(ends_ptr + rows, is_real, 0)
        tl.store(partial_lse_ptr + partials, highest + tl.log2(total), is_reached)
        is_stored = is_reached[:, None] & (columns < VALUE_DIM)
        tl.store(partial_results_ptr + partials[:, None] * VALUE_DIM + columns, means, is_stored)


@triton.jit
def _online_softmax(
    queries: tl.tensor,
    latent_queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sees: tl.tensor,
    scale: tl.tensor,
    highest: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One tile of the online softmax, in base 2. A query that sees none of its keys is unchanged."""
    scores = tl.dot(queries, tl.trans(keys))
    if latent_queries is not None:
        scores = tl.dot(latent_queries, tl.trans(values), scores)
    if sees is not None:
        scores = tl.where(sees, scores, float("-inf"))
    new_highest = tl.maximum(highest, tl.max(scores, 1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, -new_highest[:, None]))
    rescale = tl.exp2(highest - new_highest)
    sums = tl.dot(weights.to(values.dtype), values, sums * rescale[:, None])
    return new_highest, tl.fma(total, rescale, tl.sum(weights, 1)), sums


@triton.jit
def _locate(
    query_ids: tl.tensor, kv_head: tl.tensor, KV_HEADS: tl.constexpr, GQA_GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each query's row, and its index in the flattened [rows, query heads]."""
    rows = query_ids // GQA_GROUP
    return rows, (rows.to(tl.int64) * KV_HEADS + kv_head) * GQA_GROUP + query_ids % GQA_GROUP


@triton.jit
def _own_tiles(tiles: tl.tensor, split: tl.tensor, splits: tl.tensor, STRIPE: tl.constexpr) -> tl.tensor:
    """How many of a context's first `tiles` tiles belong to this split."""
    rest = tiles % (STRIPE * splits) - split * STRIPE
    return tiles // (STRIPE * splits) * STRIPE + tl.minimum(tl.maximum(rest, 0), STRIPE)


@triton.jit
def _tile_start(
    index: tl.tensor, split: tl.tensor, splits: tl.tensor, STRIPE: tl.constexpr, KEYS: tl.constexpr
) -> tl.tensor:
    return ((index // STRIPE * splits + split) * STRIPE + index % STRIPE) * KEYS


@triton.jit
def _slots(table_ptr: tl.tensor, offsets: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(table_ptr + offsets // BLOCK_SIZE).to(tl.int64) * BLOCK_SIZE + offsets % BLOCK_SIZE


@triton.jit
def _load_rows(
    base_ptr: tl.tensor,
    starts: tl.tensor,
    is_used: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> tl.tensor:
    """Load rows of `WIDTH` elements. Padding and unused rows read as 0, as an unused slot may hold NaN."""
    columns = tl.arange(0, PADDED_WIDTH)[None, :]
    is_loaded = columns < WIDTH
    if is_used is not None:
        is_loaded = is_loaded & is_used[:, None]
    return tl.load(base_ptr + starts[:, None] + columns, is_loaded, 0.0)


@triton.jit
def _dequantize(
    keys: tl.tensor,
    values: tl.tensor,
    scales_ptr: tl.tensor,
    slots: tl.tensor,
    is_used: tl.tensor,
    KV_HEADS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    starts = slots * 2 * KV_HEADS + tl.program_id(1)
    key_scales = _load_rows(scales_ptr, starts, is_used, 1, 1)
    value_scales = _load_rows(scales_ptr + KV_HEADS, starts, is_used, 1, 1)
    # In 16 bits, since whole tiles in fp32 would spill.
    return keys.to(DTYPE) * key_scales.to(DTYPE), values.to(DTYPE) * value_scales.to(DTYPE)


@triton.jit
def _in_mask(bits: tl.tensor, masks: tl.tensor) -> tl.tensor:
    """Whether a row sees the key at `bits` past its prefix. A negative value lies within the prefix."""
    words = tl.where(bits < 32, masks.to(tl.int32), (masks >> 32).to(tl.int32))
    return (bits < 0) | ((bits < 64) & ((words >> (bits & 31)) & 1 != 0))


@triton.jit
def _offsets_at(positions: tl.tensor, prefix_len: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Map a row's positions to offsets. They are equal in the prefix, and then follow the mask's set bits."""
    reached = prefix_len + tl.cumsum(((mask >> tl.arange(0, 64)) & 1).to(tl.int32))
    in_prefix = tl.minimum(positions, prefix_len)
    return in_prefix + tl.sum((reached[None, :] <= positions[:, None]).to(tl.int32), 1)


@triton.jit(do_not_specialize=["max_splits"])
def _combine(
    partial_results_ptr: tl.tensor,
    partial_lse_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    results_ptr: tl.tensor,
    max_splits: tl.tensor,
    HEAD_CHUNKS: tl.constexpr,
    CHUNK_HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Merge the partial results of the splits that a row's context reaches, weighted by their log-sum-exp."""
    row = tl.program_id(0)
    reached = tl.load(counts_ptr + row)
    if reached == 0:
        return
    is_reached, columns = tl.arange(0, SPLITS) < reached, tl.arange(0, PADDED_VALUE_DIM)
    for member in tl.static_range(CHUNK_HEADS):
        place = (row.to(tl.int64) * HEAD_CHUNKS + tl.program_id(1)) * CHUNK_HEADS + member
        partials = place * max_splits + tl.arange(0, SPLITS)
        lse = tl.load(partial_lse_ptr + partials, is_reached, INITIAL_MAX)
        weights = tl.exp2(lse - tl.max(lse))
        means = _load_rows(partial_results_ptr, partials * VALUE_DIM, is_reached, VALUE_DIM, PADDED_VALUE_DIM)
        mean = tl.sum(means * weights[:, None], 0) / tl.sum(weights)
        tl.store(results_ptr + place * VALUE_DIM + columns, mean, columns < VALUE_DIM)
