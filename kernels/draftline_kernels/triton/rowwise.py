"""The small operations, each fused into one pass over a row."""

import torch
import triton.language as tl
from torch import Tensor

import triton

COLUMNS = 1024


def rms_norm(x: Tensor, addend: Tensor | None, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
    """The norm of `x`, after any addend has been added to it in place."""
    rows, width = x.shape
    room = triton.next_power_of_2(width)
    y = torch.empty_like(x, dtype=dtype)
    _rms_norm[(rows,)](
        x, addend, weight, y, epsilon, WIDTH=width, ROOM=room, num_warps=8 if room > 2048 else 4
    )
    return y


def gated_silu(x: Tensor) -> Tensor:
    rows, width = x.shape[0], x.shape[1] // 2
    y = x.new_empty(rows, width)
    _gated_silu[rows, triton.cdiv(width, COLUMNS)](x, y, WIDTH=width, COLUMNS=COLUMNS)
    return y


@triton.jit
def _rms_norm(
    x_ptr: tl.tensor,
    addend_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    y_ptr: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    ROOM: tl.constexpr,
) -> None:
    columns = tl.arange(0, ROOM)
    places, is_real = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    x = tl.load(x_ptr + places, is_real, 0.0).to(tl.float32)
    if addend_ptr is not None:
        x += tl.load(addend_ptr + places, is_real, 0.0).to(tl.float32)
        tl.store(x_ptr + places, x, is_real)
    scale = tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon)
    tl.store(y_ptr + places, x * scale * tl.load(weight_ptr + columns, is_real, 0.0), is_real)


@triton.jit
def _gated_silu(x_ptr: tl.tensor, y_ptr: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gate = tl.load(x_ptr + 2 * start + columns, columns < WIDTH, 0.0).to(tl.float32)
    up = tl.load(x_ptr + 2 * start + WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(y_ptr + start + columns, gate * tl.sigmoid(gate) * up, columns < WIDTH)
