"""The small operations, each fused into one pass over a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

COLUMNS = 1024


def norm(
    x: Tensor, addend: Tensor | None, weight: Tensor, bias: Tensor | None, epsilon: float, dtype: torch.dtype
) -> Tensor:
    """The norm of `x`, after any addend has been added to it in place. With a bias, a layer norm."""
    rows, width = x.shape
    room = triton.next_power_of_2(width)
    y = torch.empty_like(x, dtype=dtype)
    _norm[(rows,)](
        x, addend, weight, bias, y, epsilon, WIDTH=width, ROOM=room, num_warps=8 if room > 2048 else 4
    )
    return y


def rms_norm_heads(x: Tensor, weight: Tensor, head_width: int, epsilon: float) -> None:
    room = triton.next_power_of_2(head_width)
    _norm_heads[len(x), len(weight) // head_width](
        x, weight, epsilon, STRIDE=x.shape[1], WIDTH=head_width, ROOM=room, num_warps=1
    )


def gated_silu(x: Tensor) -> Tensor:
    rows, width = x.shape[0], x.shape[1] // 2
    y = x.new_empty(rows, width)
    _gated_silu[rows, triton.cdiv(width, COLUMNS)](x, y, WIDTH=width, COLUMNS=COLUMNS)
    return y


@triton.jit
def _norm(
    x_ptr: tl.tensor,
    addend_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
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
    if bias_ptr is not None:
        x = tl.where(is_real, x - tl.sum(x) / WIDTH, 0.0)
    y = x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * tl.load(weight_ptr + columns, is_real, 0.0)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + columns, is_real, 0.0)
    tl.store(y_ptr + places, y, is_real)


@triton.jit
def _norm_heads(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    epsilon: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROOM: tl.constexpr,
) -> None:
    columns, is_real = tl.program_id(1) * WIDTH + tl.arange(0, ROOM), tl.arange(0, ROOM) < WIDTH
    head_ptr = x_ptr + tl.program_id(0).to(tl.int64) * STRIDE + columns
    x = tl.load(head_ptr, is_real, 0.0).to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x) / WIDTH + epsilon) * tl.load(weight_ptr + columns, is_real, 0.0)
    tl.store(head_ptr, y, is_real)


@triton.jit
def _gated_silu(x_ptr: tl.tensor, y_ptr: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gate = tl.load(x_ptr + 2 * start + columns, columns < WIDTH, 0.0).to(tl.float32)
    up = tl.load(x_ptr + 2 * start + WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(y_ptr + start + columns, gate * tl.sigmoid(gate) * up, columns < WIDTH)
