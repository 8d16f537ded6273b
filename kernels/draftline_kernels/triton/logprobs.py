"""Log probabilities on the device. One program sums a row, so its bits do not depend on the batch."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftline_kernels.draw import Draw
from draftline_kernels.triton.sampling import SCAN, top_n_on_device

INFINITY = tl.constexpr(math.inf)


def logprobs_on_device(logits: Tensor, token_ids: Tensor, top_n: int) -> tuple[Tensor, Tensor]:
    """Each row's given token and then its likeliest, and their log probabilities: [rows, 1 + top_n]."""
    likeliest = top_n_on_device(logits, [Draw()] * len(logits), top_n)[0]
    tokens, totals = (
        torch.cat([token_ids[:, None], likeliest], dim=1).long(),
        logits.new_empty(len(logits), 2),
    )
    _log_sum_exp[(len(logits),)](logits, totals, logits.stride(0), logits.shape[1], SCAN=SCAN, num_warps=16)
    highest, log_sum = totals.split(1, dim=1)
    return tokens, logits.gather(1, tokens.clamp(min=0)) - highest - log_sum


@triton.jit(do_not_specialize=["stride", "vocabulary"])
def _log_sum_exp(
    logits_ptr: tl.tensor, totals_ptr: tl.tensor, stride: tl.tensor, vocabulary: tl.tensor, SCAN: tl.constexpr
) -> None:
    """Stores a row's highest logit, and the log of its sum relative to that. Adding them would lose bits."""
    row = tl.program_id(0).to(tl.int64)
    highs, sums = tl.full([SCAN], -INFINITY, tl.float32), tl.zeros([SCAN], tl.float32)
    for start in range(0, vocabulary, SCAN):
        tokens = start + tl.arange(0, SCAN)
        highs = tl.maximum(highs, tl.load(logits_ptr + row * stride + tokens, tokens < vocabulary, -INFINITY))
    highest = tl.max(highs)
    for start in range(0, vocabulary, SCAN):
        tokens = start + tl.arange(0, SCAN)
        sums += tl.exp(tl.load(logits_ptr + row * stride + tokens, tokens < vocabulary, -INFINITY) - highest)
    tl.store(totals_ptr + 2 * row, highest)
    tl.store(totals_ptr + 2 * row + 1, tl.log(tl.sum(sums)))
