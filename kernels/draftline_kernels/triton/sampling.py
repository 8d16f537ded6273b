"""Keyed Gumbel sampling on the device, with no sort. Only the best tokens go to the host, in one copy."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from draftline_kernels import draw as rules
from draftline_kernels.backend import BackendError
from draftline_kernels.draw import Draw
from draftline_kernels.triton.transfers import upload

CHUNK = 2048
MAX_CHUNKS = 256
SCAN = 8192

NO_TOKEN = tl.constexpr(rules.NO_TOKEN)
INFINITY = tl.constexpr(math.inf)
LOWEST_FINITE = tl.constexpr(float(np.finfo(np.float32).min))


def top_n_on_device(logits: Tensor, draws: Sequence[Draw], top_n: int) -> Tensor:
    """[2, rows, top_n]: token ids, then the bits of their confidences."""
    rows, vocabulary = logits.shape
    chunks = triton.cdiv(vocabulary, CHUNK)
    if chunks > MAX_CHUNKS:
        raise BackendError(f"the vocabulary has over {CHUNK * MAX_CHUNKS} tokens: pass --backend cpu")
    if not rows:
        return logits.new_empty(2, 0, top_n, dtype=torch.int32)
    logits = _masked(_adjusted(logits, draws), draws)
    keys = upload(np.array([(d.seed, d.position, d.top_k) for d in draws], np.int64), logits.device)
    filters = upload(
        np.array([(d.temperature, d.top_p, _log(d.min_p)) for d in draws], np.float64), logits.device
    )

    bounds = logits.new_empty(rows, 2, dtype=torch.float64)
    _find_bounds[(rows,)](
        logits, keys, filters, bounds, logits.stride(0), vocabulary, SCAN=SCAN, num_warps=16
    )
    scores = logits.new_empty(rows, chunks, top_n + 1, dtype=torch.float64)
    tokens = logits.new_empty(rows, chunks, top_n + 1, dtype=torch.int32)
    _chunk_top_n[rows, chunks](
        logits,
        keys,
        filters,
        bounds,
        scores,
        tokens,
        logits.stride(0),
        vocabulary,
        top_n,
        CHUNK=CHUNK,
        num_warps=8,
    )
    ranking = logits.new_empty(2, rows, top_n, dtype=torch.int32)
    _merge_chunks[(rows,)](scores, tokens, ranking, chunks, top_n, MAX_CHUNKS=MAX_CHUNKS)
    return ranking


def _adjusted(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Apply any penalties and biases to a copy, because log probabilities are read from the original."""
    adjustments = {row: draw.adjustment for row, draw in enumerate(draws) if draw.adjustment}
    if not adjustments:
        return logits
    parts = zip(*adjustments.values(), strict=True)
    token_ids, penalties, offsets = (upload(np.concatenate(arrays), logits.device) for arrays in parts)
    rows = np.repeat(list(adjustments), [len(adjustment.token_ids) for adjustment in adjustments.values()])
    places = (upload(rows, logits.device), token_ids.long())
    chosen = logits[places]
    return logits.index_put(places, torch.where(chosen > 0, chosen / penalties, chosen * penalties) + offsets)


def _masked(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Set the tokens that are not allowed to -inf, in a copy. The masks are uploaded as packed bits."""
    if all(draw.allowed is None for draw in draws):
        return logits
    vocabulary = logits.shape[1]
    anything = np.full(triton.cdiv(vocabulary, 8), 255, np.uint8)
    allowed = upload(np.stack([anything if d.allowed is None else d.allowed for d in draws]), logits.device)
    bits = allowed[..., None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
    return logits.masked_fill(bits.flatten(1)[:, :vocabulary] == 0, -math.inf)


def _log(value: float) -> float:
    return math.log(value) if value > 0 else -math.inf


@triton.jit(do_not_specialize=["stride", "vocabulary"])
def _find_bounds(
    logits_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    filters_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.tensor,
    SCAN: tl.constexpr,
) -> None:
    """Store a row's highest logit, and the threshold that a logit must reach to pass top-k, top-p and min-p.

    If the row holds a NaN or has no finite maximum, the threshold is NaN, so that no token passes.
    """
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * stride
    highs, lows = tl.full([SCAN], -INFINITY, tl.float32), tl.full([SCAN], INFINITY, tl.float32)
    for start in range(0, vocabulary, SCAN):
        tokens = start + tl.arange(0, SCAN)
        logits = tl.load(logits_ptr + tokens, tokens < vocabulary, -INFINITY)
        highs = tl.maximum(highs, tl.where(logits == logits, logits, INFINITY))
        lows = tl.minimum(lows, tl.where(logits > -INFINITY, logits, INFINITY))
    highest, lowest = tl.max(highs), tl.min(lows)
    temperature = tl.load(filters_ptr + 3 * row)
    top_k, top_p = tl.load(keys_ptr + 3 * row + 2), tl.load(filters_ptr + 3 * row + 1)

    threshold = lowest.to(tl.float64)
    if tl.abs(highest) == INFINITY:
        highest, threshold = tl.zeros_like(highest), tl.full([], float("nan"), tl.float64)
    elif temperature > 0:
        if (top_k > 0) & (top_k < vocabulary):
            # With a scale of 0 every token has a mass of 1, so the search counts tokens.
            lowest = _search(logits_ptr, vocabulary, lowest, highest, 0.0, top_k.to(tl.float32), SCAN)
        if top_p < 1:
            scale = tl.minimum(1 / temperature, -LOWEST_FINITE).to(tl.float32)
            total, _, _ = _mass_above(logits_ptr, vocabulary, lowest, highest, scale, SCAN)
            lowest = _search(
                logits_ptr, vocabulary, lowest, highest, scale, (top_p * total).to(tl.float32), SCAN
            )
        least_likely = highest.to(tl.float64) + temperature * tl.load(filters_ptr + 3 * row + 2)
        threshold = tl.maximum(lowest.to(tl.float64), least_likely)
    tl.store(bounds_ptr + 2 * row, highest.to(tl.float64))
    tl.store(bounds_ptr + 2 * row + 1, threshold)


@triton.jit
def _search(
    logits_ptr: tl.tensor,
    vocabulary: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    scale: tl.tensor,
    wanted: tl.tensor,
    SCAN: tl.constexpr,
) -> tl.tensor:
    """Bisect for the highest threshold such that the tokens at or above it have a mass of `wanted` or more.

    Each bound snaps to an actual logit, so the result is exact.
    """
    low, high = lowest, highest
    while low < high:
        middle = low * 0.5 + high * 0.5
        middle = tl.where((low < middle) & (middle < high), middle, high)
        mass, above, below = _mass_above(logits_ptr, vocabulary, middle, highest, scale, SCAN)
        low, high = tl.where(mass >= wanted, above, low), tl.where(mass >= wanted, high, below)
    return low


@triton.jit
def _mass_above(
    logits_ptr: tl.tensor,
    vocabulary: tl.tensor,
    threshold: tl.tensor,
    highest: tl.tensor,
    scale: tl.tensor,
    SCAN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The unnormalized mass of the tokens at or above the threshold, and the nearest logit on each side."""
    weights = tl.zeros([SCAN], tl.float32)
    above, below = tl.full([SCAN], INFINITY, tl.float32), tl.full([SCAN], -INFINITY, tl.float32)
    for start in range(0, vocabulary, SCAN):
        tokens = start + tl.arange(0, SCAN)
        logits = tl.load(logits_ptr + tokens, tokens < vocabulary, -INFINITY)
        is_kept = logits >= threshold
        weights += tl.where(is_kept, tl.exp(tl.maximum(logits - highest, LOWEST_FINITE) * scale), 0.0)
        above = tl.minimum(above, tl.where(is_kept, logits, INFINITY))
        below = tl.maximum(below, tl.where(is_kept, -INFINITY, logits))
    return tl.sum(weights), tl.min(above), tl.max(below)


@triton.jit(do_not_specialize=["stride", "vocabulary", "top_n"])
def _chunk_top_n(
    logits_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    filters_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.tensor,
    top_n: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """A chunk's best scores and their tokens, then the sum of `exp(score - best)`."""
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    logits = tl.load(logits_ptr + row * stride + tokens, tokens < vocabulary, -INFINITY).to(tl.float64)
    # Scores are relative to the highest logit, so that a tiny temperature's noise is not rounded away.
    scores = logits - tl.load(bounds_ptr + 2 * row)
    temperature = tl.load(filters_ptr + 3 * row)
    if temperature > 0:
        seed, position = tl.load(keys_ptr + 3 * row), tl.load(keys_ptr + 3 * row + 1)
        scores += temperature * _gumbel(seed, position, tokens)
    scores = tl.where(logits >= tl.load(bounds_ptr + 2 * row + 1), scores, -INFINITY)

    place = (row * tl.num_programs(1) + chunk) * (top_n + 1)
    tl.store(scores_ptr + place + top_n, tl.sum(_relative_weights(scores, tl.max(scores))))
    for index in range(top_n):
        best = tl.max(scores)
        token = tl.min(tl.where(scores == best, tokens, vocabulary))
        tl.store(scores_ptr + place + index, best)
        tl.store(tokens_ptr + place + index, token)
        scores = tl.where(tokens == token, -INFINITY, scores)


@triton.jit
def _gumbel(seed: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    zeros = tl.zeros_like(tokens)
    w0, w1, w2, w3 = tl.philox(seed, tokens // 4, zeros + position.to(tl.int32), zeros, zeros)
    bits = tl.where(tokens & 2 == 0, tl.where(tokens & 1 == 0, w0, w1), tl.where(tokens & 1 == 0, w2, w3))
    return -tl.log(-tl.log((bits.to(tl.float64) + 0.5) / 4294967296.0))


@triton.jit
def _relative_weights(scores: tl.tensor, best: tl.tensor) -> tl.tensor:
    return tl.exp((scores - tl.where(best > -INFINITY, best, 0.0)).to(tl.float32))


@triton.jit(do_not_specialize=["chunks", "top_n"])
def _merge_chunks(
    scores_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    ranking_ptr: tl.tensor,
    chunks: tl.tensor,
    top_n: tl.tensor,
    MAX_CHUNKS: tl.constexpr,
) -> None:
    row, chunk_ids = tl.program_id(0).to(tl.int64), tl.arange(0, MAX_CHUNKS)
    is_real = chunk_ids < chunks
    cursors = (row * chunks + chunk_ids) * (top_n + 1)  # Each chunk's best score that is not yet taken.
    scores = tl.load(scores_ptr + cursors, is_real, -INFINITY)
    top = tl.max(scores)
    totals = tl.load(scores_ptr + cursors + top_n, is_real, 0.0).to(tl.float32)
    total = tl.maximum(tl.sum(totals * _relative_weights(scores, top)), 1.0)
    for index in range(top_n):
        scores = tl.load(scores_ptr + cursors, is_real, -INFINITY)
        best = tl.max(scores)
        is_best = chunk_ids == tl.min(tl.where(scores == best, chunk_ids, MAX_CHUNKS))
        token = tl.sum(tl.load(tokens_ptr + cursors, is_best, 0))
        confidence = (_relative_weights(best, top) / total).to(tl.int32, bitcast=True)
        tl.store(ranking_ptr + row * top_n + index, tl.where(best > -INFINITY, token, NO_TOKEN))
        tl.store(ranking_ptr + (tl.num_programs(0) + row) * top_n + index, confidence)
        cursors += is_best.to(tl.int64)
