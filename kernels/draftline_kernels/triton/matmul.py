"""A matrix product, for weights of any precision, whose bits do not depend on the number of rows.

cuBLAS splits the inputs among programs when there are few rows. Here one program sums each element,
through the inputs in order, and every tile shape uses the same tensor core instructions.

The weight is the first operand. That one may come from registers, where a quantized weight is widened, and
the second may be as narrow as 16 rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftline_kernels import quantization
from draftline_kernels.triton.matrix import Matrix
from draftline_kernels.triton.tuning import Tile, current_tuning

SUBGROUP = tl.constexpr(quantization.SUBGROUP)
TILE_INPUTS = tl.constexpr(2 * quantization.SUBGROUP)

MAX_FEW_ROWS, MAX_SOME_ROWS = 16, 128


def tile_for(rows: int) -> Tile:
    tuning = current_tuning()
    if rows <= MAX_FEW_ROWS:
        return tuning.few_rows
    return tuning.some_rows if rows <= MAX_SOME_ROWS else tuning.many_rows


class Assignment(NamedTuple):
    """For a grouped matmul: which weight of a stack, such as an MoE expert, multiplies each row.

    Its shapes do not depend on the choices, so a CUDA graph can capture it.
    """

    order: Tensor  # Row indices, sorted by the index of their weight.
    tiles: Tensor  # [tiles, 3]: the weight's index, and a start and end in `order`. Spare tiles are empty.
    tile: Tile

    @classmethod
    def of(cls, choices: Tensor, count: int) -> "Assignment":
        tile = tile_for(min(choices.numel() // count, MAX_SOME_ROWS))  # For the mean rows of a weight.
        ordered, order = choices.flatten().sort(stable=True)
        bounds = torch.searchsorted(ordered, torch.arange(count + 1, device=order.device))
        tile_counts = (bounds.diff() + tile.rows - 1) // tile.rows
        tile_ends = tile_counts.cumsum(0)
        tiles = torch.arange(min(count, len(order)) + len(order) // tile.rows, device=order.device)
        weights = torch.searchsorted(tile_ends, tiles, right=True).clamp(max=count - 1)
        firsts = bounds[weights] + (tiles - (tile_ends - tile_counts)[weights]) * tile.rows
        return cls(order, torch.stack([weights, firsts, bounds[weights + 1]], dim=1), tile)


def matmul(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None,
    dtype: torch.dtype,
    assignment: Assignment | None = None,
    uses: int = 1,
) -> Tensor:
    """`x @ weight.T + bias`. With an assignment it is grouped, and each row of `x` gives `uses` rows."""
    rows = len(x) * uses
    tile = assignment.tile if assignment else tile_for(rows)
    row_tiles = len(assignment.tiles) if assignment else triton.cdiv(rows, tile.rows)
    y = x.new_empty(rows, weight.outputs, dtype=dtype)
    _matmul[row_tiles, triton.cdiv(weight.outputs, tile.outputs)](
        x,
        weight.values,
        weight.scales,
        weight.zero_points,
        weight.subscales,
        bias,
        *(assignment[:2] if assignment else (None, None)),
        y,
        rows,
        OUTPUTS=weight.outputs,
        INPUTS=weight.inputs,
        STRIDE=weight.values.shape[1],
        COUNT=weight.count,
        USES=uses,
        BITS=weight.bits,
        GROUP=weight.group,
        ZERO_POINT=weight.zero_point,
        IS_FP8=weight.is_fp8,
        CONVERTS_FP8=current_tuning().converts_fp8,
        IS_FP4=weight.is_fp4,
        TILE_ROWS=tile.rows,
        TILE_OUTPUTS=tile.outputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=current_tuning().max_registers,
    )
    return y


@triton.jit(do_not_specialize=["row_count"])
def _matmul(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zero_points_ptr: tl.tensor,
    subscales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    order_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    y_ptr: tl.tensor,
    row_count: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    USES: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    ZERO_POINT: tl.constexpr,
    IS_FP8: tl.constexpr,
    CONVERTS_FP8: tl.constexpr,
    IS_FP4: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    outputs = tl.program_id(1).to(tl.int64) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    if order_ptr is None:
        rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
        first_output = 0
    else:
        tile_ptr = tiles_ptr + 3 * tl.program_id(0)
        first, end = tl.load(tile_ptr + 1), tl.load(tile_ptr + 2)
        if first >= end:
            return
        places = first + tl.arange(0, TILE_ROWS)
        rows = tl.load(order_ptr + places, places < end, row_count)
        first_output = tl.load(tile_ptr) * OUTPUTS

    # Spare outputs repeat real ones, so that no load of the weight needs a mask.
    stacked = first_output + (outputs if OUTPUTS % TILE_OUTPUTS == 0 else outputs % OUTPUTS)
    sums, is_row = tl.zeros([TILE_OUTPUTS, TILE_ROWS], tl.float32), rows[None, :] < row_count
    x_ptr, weight_ptr = x_ptr + rows[None, :] // USES * INPUTS, weight_ptr + stacked[:, None] * STRIDE
    for start in range(0, INPUTS, TILE_INPUTS):
        if BITS == 16:
            inputs = start + tl.arange(0, TILE_INPUTS)
            x = tl.load(x_ptr + inputs[:, None], is_row & _are_within(inputs, INPUTS)[:, None], 0.0)
            sums = tl.dot(
                tl.load(weight_ptr + inputs[None, :], _are_within(inputs, INPUTS)[None, :], 0.0), x, sums
            )
        else:
            for half in tl.static_range(2):
                first_input = start + half * SUBGROUP
                inputs = first_input + tl.arange(0, SUBGROUP)
                x = tl.load(x_ptr + inputs[:, None], is_row & _are_within(inputs, INPUTS)[:, None], 0.0)
                columns = inputs if BITS == 8 else start // 2 + tl.arange(0, SUBGROUP)
                levels = tl.load(weight_ptr + columns[None, :])
                if BITS == 4:
                    # In 32 bits, since converting a narrower integer is four times as slow.
                    levels = (levels.to(tl.int32) >> 4 * half) & 15
                # Where it can be said, both halves have one group, and its loads are made once.
                group = (start if GROUP % TILE_INPUTS.value == 0 else first_input) // GROUP
                if IS_FP8:
                    scales = tl.load(scales_ptr + group * COUNT * OUTPUTS + stacked)[:, None]
                    weight = _scaled_e4m3(levels, scales, CONVERTS_FP8)
                else:
                    scales = _fp16_at(scales_ptr + stacked, group, COUNT * OUTPUTS)
                    if IS_FP4:
                        weight = _e2m1_as_fp16(levels).to(tl.float32) * (scales * 32768)
                    elif subscales_ptr is not None:
                        subscales = _bits_at(
                            subscales_ptr + stacked, first_input // SUBGROUP, COUNT * OUTPUTS
                        )
                        steps, bases = (subscales & 255).to(tl.float32), (subscales >> 8).to(tl.float32)
                        weight = levels.to(tl.float32) * (steps * scales) + (bases - ZERO_POINT) * scales
                    elif zero_points_ptr is not None:
                        zero_points = _fp16_at(zero_points_ptr + stacked, group, COUNT * OUTPUTS)
                        weight = levels.to(tl.float32) * scales - zero_points * scales
                    else:
                        weight = levels.to(tl.float32) * scales - ZERO_POINT * scales
                sums = tl.dot(weight.to(x.dtype), x, sums)
    if bias_ptr is not None:
        sums += tl.load(bias_ptr + stacked)[:, None]
    tl.store(y_ptr + rows[None, :] * OUTPUTS + outputs[:, None], sums, is_row & (outputs[:, None] < OUTPUTS))


@triton.jit
def _are_within(inputs: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    return tl.full(inputs.shape, True, tl.int1) if INPUTS % TILE_INPUTS.value == 0 else inputs < INPUTS


@triton.jit
def _bits_at(pairs_ptr: tl.tensor, group: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """[outputs, 1]: one group's 16 bits, from a table of pairs."""
    return (tl.load(pairs_ptr + group // 2 * STRIDE) >> group % 2 * 16 & 0xFFFF)[:, None]


@triton.jit
def _fp16_at(pairs_ptr: tl.tensor, group: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    return _bits_at(pairs_ptr, group, STRIDE).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _scaled_e4m3(codes: tl.tensor, scales: tl.tensor, CONVERTS_FP8: tl.constexpr) -> tl.tensor:
    """Where there is no FP8 type, a code is shifted into an fp16, which is then 256 times too small."""
    if CONVERTS_FP8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        wide, scales = codes.to(tl.uint16), scales * 256
        values = ((wide & 127) << 7 | (wide & 128) << 8).to(tl.float16, bitcast=True)
    return values.to(tl.float32) * scales


@triton.jit
def _e2m1_as_fp16(codes: tl.tensor) -> tl.tensor:
    """Likewise for FP4. It is 32,768 times smaller than what `fp4_values` gives."""
    return ((codes & 7) << 9 | (codes & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True)
