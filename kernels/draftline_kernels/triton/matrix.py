"""A weight on the device."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor
from torch.nn import functional

from draftline_kernels.fp8 import Fp8, Weight
from draftline_kernels.quantization import (
    GROUP,
    SUBGROUP,
    Quantized,
    Subscaled,
    fp4_values,
    quantize_4_bits,
    quantize_8_bits,
)

TABLES = ("scales", "zero_points", "subscales")


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight, or a stack of weights. `draftline_kernels.quantization` says how levels become weights.

    A quantized weight is padded to an even number of subgroups. At 4 bits each pair of subgroups shares its
    bytes, with the first one in the low nibbles.

    A table of 16-bit numbers has two groups in each int32, the first in the low half: the compiler prefetches
    nothing that is narrower than four bytes.
    """

    values: Tensor  # [outputs, inputs], or bytes of levels or FP8 codes.
    inputs: int
    bits: int = 16
    group: int = 0
    scales: Tensor | None = None  # [groups, outputs] in fp16, or in fp32 for FP8.
    zero_points: Tensor | None = None  # [groups, outputs] in fp16.
    subscales: Tensor | None = None  # [subgroups, outputs]: the step in the low byte, then the base.
    is_fp8: bool = False
    is_fp4: bool = False
    count: int = 1  # Weights in the stack. They are concatenated along the outputs.

    @property
    def outputs(self) -> int:
        return len(self.values) // self.count

    @property
    def zero_point(self) -> int:
        """Where no group has one of its own."""
        return 8 if self.bits == 4 and self.subscales is None else 128

    @classmethod
    def of(cls, weight: Weight, bits: int, dtype: torch.dtype, device: torch.device) -> "Matrix":
        inputs = weight.shape[1]
        if isinstance(weight, Tensor) and bits == 16:
            return cls(weight.to(device, dtype, copy=True).contiguous(), inputs)

        def table(values: Tensor) -> Tensor:
            """With one more group for the padding, where there is any."""
            values = functional.pad(values.to(device), (0, min(1, -inputs % (2 * SUBGROUP))))
            if values.itemsize == 2:
                values = functional.pad(values, (0, values.shape[1] % 2)).contiguous().view(torch.int32)
            return values.T.contiguous()

        quantize = quantize_8_bits if bits == 8 else quantize_4_bits
        match quantize(weight.to(device)) if isinstance(weight, Tensor) else weight:
            case Fp8(codes, scales, group):
                return cls(_packed(codes.to(device), 8), inputs, 8, group, table(scales), is_fp8=True)
            case Quantized(levels, scales, bits, group, zero_points, is_fp4):
                zeros = None if zero_points is None else table(zero_points)
                return cls(
                    _packed(levels.to(device), bits), inputs, bits, group, table(scales), zeros, is_fp4=is_fp4
                )
            case Subscaled(levels, scales, steps, bases):
                subscales = torch.stack([steps, bases], dim=2).view(torch.int16)[..., 0]
                return cls(_packed(levels, 4), inputs, 4, GROUP, table(scales), subscales=table(subscales))

    @classmethod
    def joined(cls, first: "Matrix", others: Iterator["Matrix"], rows: int, count: int) -> "Matrix":
        """A stack of `count` weights with that many rows in all, from consecutive parts."""
        if first.outputs == rows:
            return first
        values, outputs = first.values.new_empty(rows, first.values.shape[1]), slice(0, 0)
        tables = {
            name: table.new_empty(len(table), rows)
            for name in TABLES
            if (table := getattr(first, name)) is not None
        }
        for part in chain([first], others):
            outputs = slice(outputs.stop, outputs.stop + part.outputs)
            values[outputs] = part.values
            for name, table in tables.items():
                table[:, outputs] = getattr(part, name)
        return replace(first, values=values, count=count, **tables)

    def rows(self, indices: Tensor) -> Tensor:
        """An embedding lookup: the given rows, dequantized to fp32."""
        levels = self.values.index_select(0, indices)
        if self.scales is None:
            return levels.float()

        def by_input(pairs: Tensor, group: int, dtype: torch.dtype = torch.float16) -> Tensor:
            by_group = pairs.T.index_select(0, indices).contiguous().view(dtype)
            return by_group[..., None].expand(-1, -1, group).flatten(1)[:, : self.inputs]

        if self.bits == 4:
            pairs = levels.unflatten(1, (-1, SUBGROUP))
            levels = torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)
        levels = levels[:, : self.inputs]
        if self.subscales is not None:
            subscales = by_input(self.subscales, SUBGROUP, torch.int16)
            levels = levels * (subscales & 255) + (subscales >> 8 & 255)
        if self.is_fp4:
            return (fp4_values(levels) * by_input(self.scales, self.group)).contiguous()
        zero_points = self.zero_point if self.zero_points is None else by_input(self.zero_points, self.group)
        return ((levels.float() - zero_points) * by_input(self.scales, self.group)).contiguous()


def _packed(levels: Tensor, bits: int) -> Tensor:
    levels = functional.pad(levels, (0, -levels.shape[1] % (2 * SUBGROUP)))
    if bits == 4:
        subgroups = levels.unflatten(1, (-1, SUBGROUP))
        levels = (subgroups[:, 0::2] | subgroups[:, 1::2] << 4).flatten(1)
    return levels.contiguous()
