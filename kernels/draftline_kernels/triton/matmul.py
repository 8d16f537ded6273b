"""A matrix product, for weights of any precision, whose bits do not depend on the number of rows.

cuBLAS splits the inputs among programs when there are few rows. Here one program sums each element,
through the inputs in order, and both tile shapes are tall enough to use the same instructions.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

import triton
from draftline_kernels import quantization
from draftline_kernels.triton.matrix import Matrix

GROUP = tl.constexpr(quantization.GROUP)
TILE_INPUTS = tl.constexpr(2 * quantization.GROUP)


class Tile(NamedTuple):
    rows: int
    outputs: int
    warps: int
    stages: int


# Few rows wait for memory, so they want many programs. Many rows want each load to be used more.
NARROW = Tile(rows=64, outputs=32, warps=4, stages=8)
WIDE = Tile(rows=128, outputs=128, warps=8, stages=3)
WIDE_4_BITS = WIDE._replace(outputs=64)  # Unpacking takes registers.
MOST_NARROW_ROWS = 128


def matmul(x: Tensor, weight: Matrix, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    rows, outputs = len(x), len(weight.values)
    tile = NARROW if rows <= MOST_NARROW_ROWS else WIDE_4_BITS if weight.bits == 4 else WIDE
    y = x.new_empty(rows, outputs, dtype=dtype)
    _matmul[triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs)](
        x,
        weight.values,
        weight.scales,
        bias,
        y,
        rows,
        OUTPUTS=outputs,
        INPUTS=weight.inputs,
        STRIDE=weight.values.shape[1],
        BITS=weight.bits,
        TILE_ROWS=tile.rows,
        TILE_OUTPUTS=tile.outputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return y


@triton.jit(do_not_specialize=["row_count"])
def _matmul(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    row_count: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
    BITS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    outputs = (tl.program_id(1).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[None, :]
    sums = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    x_ptr, weight_ptr = x_ptr + rows * INPUTS, weight_ptr + outputs * STRIDE
    for start in range(0, INPUTS, TILE_INPUTS):
        if BITS == 16:
            inputs = start + tl.arange(0, TILE_INPUTS)
            x = tl.load(x_ptr + inputs[None, :], (rows < row_count) & (inputs[None, :] < INPUTS), 0.0)
            weight = tl.load(
                weight_ptr + inputs[:, None], (outputs < OUTPUTS) & (inputs[:, None] < INPUTS), 0.0
            )
            sums = tl.dot(x, weight, sums)
        else:
            for half in tl.static_range(2):
                inputs = start + half * GROUP + tl.arange(0, GROUP)
                x = tl.load(x_ptr + inputs[None, :], (rows < row_count) & (inputs[None, :] < INPUTS), 0.0)
                columns = inputs if BITS == 8 else start // 2 + tl.arange(0, GROUP)
                levels = tl.load(weight_ptr + columns[:, None], outputs < OUTPUTS, 0)
                if BITS == 4:
                    levels = (levels >> 4 * half) & 15
                scales = tl.load(
                    scales_ptr + (start // GROUP + half) * OUTPUTS + outputs, outputs < OUTPUTS, 0.0
                )
                weight = (levels.to(tl.float32) - (1 << BITS - 1)) * scales.to(tl.float32)
                sums = tl.dot(x, weight.to(x.dtype), sums)
    if bias_ptr is not None:
        sums += tl.load(bias_ptr + outputs, outputs < OUTPUTS, 0.0)
    tl.store(y_ptr + rows * OUTPUTS + outputs, sums, (rows < row_count) & (outputs < OUTPUTS))
