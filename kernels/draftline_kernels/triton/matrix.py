"""A weight on the device."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from draftline_kernels.quantization import GROUP, middle_level, quantize


@dataclass(frozen=True, slots=True)
class Matrix:
    """Quantized, it has an even number of groups. At 4 bits two of them share bytes, the first below."""

    values: Tensor  # [outputs, inputs], or bytes of levels.
    scales: Tensor | None  # [groups, outputs]
    inputs: int
    bits: int

    @classmethod
    def of(cls, weight: Tensor, bits: int, dtype: torch.dtype) -> "Matrix":
        inputs = weight.shape[1]
        if bits == 16:
            return cls(weight.to(dtype, copy=True).contiguous(), None, inputs, bits)
        levels, scales = quantize(functional.pad(weight, (0, -inputs % (2 * GROUP))), bits)
        if bits == 4:
            levels = levels[:, 0::2] | levels[:, 1::2] << 4
        return cls(levels.flatten(1).contiguous(), scales[..., 0].T.contiguous(), inputs, bits)

    def rows(self, indices: Tensor) -> Tensor:
        """In fp32."""
        values = self.values.index_select(0, indices)
        if self.scales is None:
            return values.float()
        levels = values.unflatten(1, (-1, GROUP))
        if self.bits == 4:
            levels = torch.stack([levels & 15, levels >> 4], dim=2).flatten(1, 2)
        scales = self.scales.index_select(1, indices).T.unsqueeze(2)
        weights: Tensor = (levels.float() - middle_level(self.bits)) * scales
        return weights.flatten(1)[:, : self.inputs].contiguous()
