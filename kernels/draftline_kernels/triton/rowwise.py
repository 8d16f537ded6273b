"""The small operations, each fused into one pass over a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftline_kernels.ops import Gating

COLUMNS = 1024


def norm(
    x: Tensor, addend: Tensor | None, weight: Tensor, bias: Tensor | None, epsilon: float, dtype: torch.dtype
) -> Tensor:
    """The norm of `x`, after any addend has been added to it in place. With a bias, a layer norm."""
    rows, width = x.shape
    padded_width = triton.next_power_of_2(width)
    y = torch.empty_like(x, dtype=dtype)
    warps = 8 if padded_width > 2048 else 4
    _norm[(rows,)](
        x, addend, weight, bias, y, epsilon, WIDTH=width, PADDED_WIDTH=padded_width, num_warps=warps
    )
    return y


def rms_norm_heads(x: Tensor, weight: Tensor, head_dim: int, epsilon: float) -> None:
    padded_head_dim = triton.next_power_of_2(head_dim)
    _norm_heads[len(x), len(weight) // head_dim](
        x, weight, epsilon, STRIDE=x.shape[1], HEAD_DIM=head_dim, PADDED_HEAD_DIM=padded_head_dim, num_warps=1
    )


def gated(x: Tensor, gating: Gating) -> Tensor:
    rows, width = x.shape[0], x.shape[1] // 2
    y = x.new_empty(rows, width)
    _gated[rows, triton.cdiv(width, COLUMNS)](x, y, *map(float, gating), WIDTH=width, COLUMNS=COLUMNS)
    return y


def sigmoid_gate(x: Tensor, gates: Tensor) -> Tensor:
    (rows, width), y = x.shape, torch.empty_like(x)
    _sigmoid_gate[rows, triton.cdiv(width, COLUMNS)](
        x, gates, y, WIDTH=width, GATES=gates.shape[1], COLUMNS=COLUMNS
    )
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
    PADDED_WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED_WIDTH)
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
    HEAD_DIM: tl.constexpr,
    PADDED_HEAD_DIM: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * HEAD_DIM + tl.arange(0, PADDED_HEAD_DIM)
    is_real = tl.arange(0, PADDED_HEAD_DIM) < HEAD_DIM
    head_ptr = x_ptr + tl.program_id(0).to(tl.int64) * STRIDE + columns
    x = tl.load(head_ptr, is_real, 0.0).to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x) / HEAD_DIM + epsilon) * tl.load(weight_ptr + columns, is_real, 0.0)
    tl.store(head_ptr, y, is_real)


@triton.jit
def _gated(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    slope: tl.tensor,
    cubic: tl.tensor,
    limit: tl.tensor,
    shift: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gate = tl.load(x_ptr + 2 * start + columns, columns < WIDTH, 0.0).to(tl.float32)
    up = tl.load(x_ptr + 2 * start + WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    # Comparisons, so that a NaN stays one.
    gate = tl.where(gate > limit, limit, gate)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    y = gate * tl.sigmoid(slope * gate * (1 + cubic * gate * gate)) * (up + shift)
    tl.store(y_ptr + start + columns, y, columns < WIDTH)


@triton.jit
def _sigmoid_gate(
    x_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    y_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    GATES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    x = tl.load(x_ptr + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    gates = tl.load(gates_ptr + row * GATES + columns % GATES).to(tl.float32)
    tl.store(y_ptr + row * WIDTH + columns, x * tl.sigmoid(gates), columns < WIDTH)
