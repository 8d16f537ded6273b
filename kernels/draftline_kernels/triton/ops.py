"""A forward pass on the device. The residual and logits are fp32, and the rest has the KV cache's dtype."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from draftline_kernels.ops import PLAIN_EXPERTS, ExpertOptions, Gating, Ops, Routing
from draftline_kernels.recurrent import DeltaWeights
from draftline_kernels.triton import attention, moe, rowwise
from draftline_kernels.triton.inputs import Inputs
from draftline_kernels.triton.kv_cache import TritonKvCache
from draftline_kernels.triton.matmul import Assignment, matmul
from draftline_kernels.triton.matrix import Matrix
from draftline_kernels.triton.recurrent import StateInputs


class TritonOps(Ops[Tensor]):
    def __init__(
        self, inputs: Sequence[Inputs], kv_caches: Sequence[TritonKvCache], recurrent: StateInputs | None
    ) -> None:
        """Each KV cache has its own view of the step."""
        self._inputs = inputs[0]
        self._layers = [
            (kv_cache, layer, own)
            for kv_cache, own in zip(kv_caches, inputs, strict=True)
            for layer in range(kv_cache.layout.layers)
        ]
        self._recurrent_layers = [recurrent] * recurrent.cache.layout.layers if recurrent else []
        self._dtype = kv_caches[0].dtype
        self._by_head: dict[tuple[int, int], Assignment] = {}  # Cached, since every layer needs the same.

    def embed(self, table: Matrix) -> Tensor:
        return table.rows(self._inputs.token_ids)

    def embed_positions(self, table: Matrix) -> Tensor:
        return table.rows(self._inputs.positions)

    def blank(self, width: int) -> Tensor:
        return self._inputs.slots.new_empty(self._inputs.sizes.rows, width, dtype=self._dtype)

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        if self._inputs.tiling.deterministic or weight.bits < 16:
            return matmul(x.to(self._dtype), weight, bias, self._dtype)
        return functional.linear(
            x.to(self._dtype), weight.values, None if bias is None else bias.to(self._dtype)
        )

    def logits(self, x: Tensor, weight: Matrix) -> Tensor:
        return matmul(x.to(self._dtype), weight, None, torch.float32)

    def linear_by_head(self, x: Tensor, stack: Matrix) -> Tensor:
        rows, heads = size = len(x), stack.count
        if size not in self._by_head:
            self._by_head[size] = Assignment.of(torch.arange(heads, device=x.device).repeat(rows), heads)
        x = x.to(self._dtype).view(rows * heads, stack.inputs)
        return matmul(x, stack, None, self._dtype, self._by_head[size]).view(rows, heads * stack.outputs)

    def mix_experts(
        self,
        x: Tensor,
        scores: Tensor,
        bias: Tensor,
        routing: Routing,
        gate_up: Matrix,
        down: Matrix,
        options: ExpertOptions = PLAIN_EXPERTS,
    ) -> Tensor:
        return moe.mix_experts(x.to(self._dtype), scores, bias, routing, gate_up, down, options)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return rowwise.norm(x, None, weight, None, epsilon, self._dtype)

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return rowwise.norm(residual, x, weight, None, epsilon, self._dtype)

    def rms_norm_heads(self, x: Tensor, weight: Tensor, head_width: int, epsilon: float) -> Tensor:
        rowwise.rms_norm_heads(x, weight, head_width, epsilon)
        return x

    def add_layer_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, epsilon: float
    ) -> Tensor:
        return rowwise.norm(residual, x, weight, bias, epsilon, self._dtype)

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x, approximate="tanh")

    def gated(self, x: Tensor, gating: Gating) -> Tensor:
        return rowwise.gated(x, gating)

    def add(self, x: Tensor, residual: Tensor) -> Tensor:
        return residual + x

    def scale(self, x: Tensor, factors: Tensor) -> Tensor:
        return torch.mul(x, factors, out=torch.empty_like(x))

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return rowwise.sigmoid_gate(x, gates)

    def softcap(self, x: Tensor, cap: float) -> Tensor:
        return (x / cap).tanh_().mul_(cap)

    def rotate_and_store(self, qkv: Tensor, layer: int, rotary: Tensor) -> Tensor:
        kv_cache, index, inputs = self._layers[layer]
        return kv_cache.rotate_and_store(qkv, index, rotary, inputs)

    def rotate(self, queries: Tensor, layer: int, rotary: Tensor) -> Tensor:
        return self._layers[layer][0].rotate(queries, rotary, self._inputs)

    def attend(self, queries: Tensor, layer: int, scale: float, sinks: Tensor | None = None) -> Tensor:
        kv_cache, index, inputs = self._layers[layer]
        return attention.attend(queries, kv_cache, index, scale, sinks, inputs)

    def delta_rule(self, x: Tensor, gates: Tensor, layer: int, weights: DeltaWeights) -> Tensor:
        return self._recurrent_layers[layer].delta_rule(x, gates, layer, weights)

    def outputs(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._inputs.output_rows)

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return x[:, start:stop].clone(memory_format=torch.contiguous_format)

    def take_columns(self, x: Tensor, order: Tensor) -> Tensor:
        return x.index_select(1, order.int())

    def join(self, first: Tensor, second: Tensor, heads: int = 1) -> Tensor:
        return torch.cat([x.unflatten(1, (heads, -1)) for x in (first, second)], dim=2).flatten(1)

    def apply(self, x: Tensor, function: Callable[[Tensor], object]) -> None:
        function(x)
