"""A matrix product whose bits do not depend on the number of rows.

cuBLAS splits the inputs among programs when there are few rows. Here one program sums each element,
through the inputs in order, and both tile shapes are tall enough to use the same instructions.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


# Few rows wait for memory, so they want many programs. Many rows want each load to be used more.
NARROW = Tile(rows=64, outputs=32, inputs=64, warps=4, stages=8)
WIDE = Tile(rows=128, outputs=128, inputs=64, warps=8, stages=3)
MOST_NARROW_ROWS = 128


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    rows, (outputs, inputs) = len(x), weight.shape
    tile = NARROW if rows <= MOST_NARROW_ROWS else WIDE
    y = x.new_empty(rows, outputs, dtype=dtype)
    _matmul[triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs)](
        x,
        weight,
        bias,
        y,
        rows,
        OUTPUTS=outputs,
        INPUTS=inputs,
        TILE_ROWS=tile.rows,
        TILE_OUTPUTS=tile.outputs,
        TILE_INPUTS=tile.inputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return y


@triton.jit(do_not_specialize=["row_count"])
def _matmul(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    row_count: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    outputs = (tl.program_id(1).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS))[None, :]
    sums = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    for start in range(0, INPUTS, TILE_INPUTS):
        inputs = start + tl.arange(0, TILE_INPUTS)
        x_mask = (rows < row_count) & (inputs[None, :] < INPUTS)
        x = tl.load(x_ptr + rows * INPUTS + inputs[None, :], x_mask, 0.0)
        weight_mask = (outputs < OUTPUTS) & (inputs[:, None] < INPUTS)
        weight = tl.load(weight_ptr + outputs * INPUTS + inputs[:, None], weight_mask, 0.0)
        sums = tl.dot(x, weight, sums)
    if bias_ptr is not None:
        sums += tl.load(bias_ptr + outputs, outputs < OUTPUTS, 0.0)
    tl.store(y_ptr + rows * OUTPUTS + outputs, sums, (rows < row_count) & (outputs < OUTPUTS))
