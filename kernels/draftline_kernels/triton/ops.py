"""A forward pass on the device. The residual and the logits are fp32, and the rest has the cache's type."""

import torch
from torch import Tensor
from torch.nn import functional

from draftline_kernels.backend import Ops
from draftline_kernels.triton import attention, rowwise
from draftline_kernels.triton.cache import TritonCache
from draftline_kernels.triton.inputs import Inputs
from draftline_kernels.triton.matmul import matmul
from draftline_kernels.triton.matrix import Matrix


class TritonOps(Ops[Tensor]):
    def __init__(self, inputs: Inputs, cache: TritonCache) -> None:
        self._inputs = inputs
        self._cache = cache
        self._dtype = cache.slots.dtype

    def embed(self, table: Matrix) -> Tensor:
        return table.rows(self._inputs.token_ids)

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        if self._inputs.tiling.deterministic or weight.bits < 16:
            return matmul(x.to(self._dtype), weight, bias, self._dtype)
        return functional.linear(
            x.to(self._dtype), weight.values, None if bias is None else bias.to(self._dtype)
        )

    def logits(self, x: Tensor, weight: Matrix) -> Tensor:
        return matmul(x.to(self._dtype), weight, None, torch.float32)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return rowwise.rms_norm(x, None, weight, epsilon, self._dtype)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return rowwise.rms_norm(residual, x, weight, epsilon, self._dtype)

    def gated_silu(self, x: Tensor) -> Tensor:
        return rowwise.gated_silu(x)

    def rotate_and_store(self, qkv: Tensor, layer: int, rotary: Tensor) -> Tensor:
        return self._cache.rotate_and_store(qkv, layer, rotary, self._inputs)

    def attend(self, queries: Tensor, layer: int, scale: float) -> Tensor:
        return attention.attend(queries, self._cache, layer, scale, self._inputs)

    def outputs(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._inputs.output_rows)
