"""Gemma 4: wider heads in its full layers, and in some of its models shared caches, experts, or an embedding
for each layer.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from draftline_engine.checkpoint.weight_slice import WeightSlice, shifted
from draftline_engine.errors import Unsupported
from draftline_engine.models.decoder import SLIDING, Layer
from draftline_engine.models.gemma3 import Gemma
from draftline_engine.models.layers.attention import GQA, Heads
from draftline_engine.models.layers.linear import ColumnParallelLinear
from draftline_engine.models.layers.mlp import MlpSlices, mlp_slices
from draftline_engine.models.layers.moe import MoE, top_k_routing
from draftline_engine.models.layers.transforms import Normed, Transform
from draftline_engine.models.support import positive_int
from draftline_engine.models.weights import WeightRole, Weights
from draftline_kernels import CacheLayout, ExpertOptions, Matrix, Ops, Rows
from draftline_kernels.ops import GEGLU
from draftline_kernels.recurrent import StateLayout


@dataclass(frozen=True)
class MlpAndExperts:
    """Takes a residual that is normed without a weight, since its three readers each have their own."""

    mlp: Transform
    experts: MoE
    input_weights: tuple[Tensor, Tensor, Tensor]  # For the MLP, the router and the experts.
    experts_norm: Tensor
    epsilon: float

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        for_mlp, for_router, for_experts = (ops.scale(x, weight) for weight in self.input_weights)
        mixed = ops.rms_norm(
            self.experts.routed_by(ops, for_router, for_experts), self.experts_norm, self.epsilon
        )
        return ops.add(self.mlp(ops, for_mlp), mixed)


@dataclass(frozen=True)
class PerLayerInput:
    """A layer's own embedding of the token, plus a projection of the model's, gated by the residual."""

    table: Matrix
    embedding: Matrix
    projection: Transform
    factors: tuple[Tensor, Tensor]  # For the table's rows, and for their sum with the projection.
    gate: Transform
    output: Transform

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        own = ops.scale(ops.embed(self.table), self.factors[0])
        own = ops.scale(ops.add(self.projection(ops, ops.embed(self.embedding)), own), self.factors[1])
        return self.output(ops, ops.gated(ops.join(self.gate(ops, x), own), GEGLU))


@dataclass(frozen=True)
class LayerEnd:
    per_layer_input: PerLayerInput | None
    factor: Tensor

    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows) -> tuple[Rows, Rows]:
        if self.per_layer_input:
            residual = ops.add(x, residual)
            x = self.per_layer_input(ops, residual)
        return ops.scale(x, self.factor), ops.scale(residual, self.factor)


class Gemma4(Gemma):
    def _cache(self, weights: Weights, index: int) -> CacheLayout | StateLayout | None:
        return None if self._borrows_cache(index) else super()._cache(weights, index)

    def _layer(self, weights: Weights, index: int) -> Layer:
        config, layer = self.config, super()._layer(weights, index)
        if config.enable_moe_block:
            layer = layer._replace(mlp_norm=weights.filled(config.hidden_size, 1))
        per_layer_input = (
            self._per_layer_input(weights, index) if config.hidden_size_per_layer_input else None
        )
        factor = weights.constant(WeightSlice(f"model.layers.{index}.layer_scalar", (1,)))
        return layer._replace(epilogue=LayerEnd(per_layer_input, factor))

    def _attention(self, weights: Weights, index: int) -> GQA:
        return replace(
            super()._attention(weights, index), scale=1.0, borrows_cache=self._borrows_cache(index)
        )

    def _heads(self, weights: Weights, index: int) -> Heads:
        own = self.config.per_layer_config[index]
        return Heads.of(own.num_attention_heads, own.num_key_value_heads, own.head_dim, weights.shard)

    def _window(self, index: int) -> int:
        """Even one that is longer than the context, since the two types of layer cannot share a cache."""
        is_sliding = self.config.layer_types[index] == SLIDING
        return super()._window(index) or (self.context_length if is_sliding else 0)

    def _borrows_cache(self, index: int) -> bool:
        return bool(index >= self.config.num_hidden_layers - self.config.num_kv_shared_layers)

    def _cache_layer(self, index: int) -> int:
        """That of the last layer of its type, up to this one, that has a cache."""
        kinds, numbers = self.config.layer_types, self._caches.numbers
        if not (alike := [other for other in numbers if other <= index and kinds[other] == kinds[index]]):
            raise Unsupported(f"num_kv_shared_layers = {self.config.num_kv_shared_layers}")
        return numbers[max(alike)]

    def _qkv_slices(self, index: int, heads: Heads) -> list[WeightSlice]:
        queries, keys, values = super()._qkv_slices(index, heads)
        if self._borrows_cache(index):
            return [queries]
        return [queries, keys, keys if self.config.attention_k_eq_v and not self._window(index) else values]

    def _head_norms(self, weights: Weights, index: int, heads: Heads) -> Tensor | None:
        if self._borrows_cache(index):
            norm = weights.norm(f"model.layers.{index}.self_attn.q_norm", heads.dim)
            return norm.repeat(len(heads.own_queries) // heads.dim)
        norms = super()._head_norms(weights, index, heads), weights.filled(len(heads.own_keys), 1)
        return torch.cat([norm for norm in norms if norm is not None])

    def _mlp_slices(self, weights: Weights, index: int) -> MlpSlices:
        config = self.config
        inner = config.intermediate_size * (
            2 if config.use_double_wide_mlp and self._borrows_cache(index) else 1
        )
        own = weights.shard.split(inner, "intermediate_size")
        return mlp_slices(f"model.layers.{index}.mlp", config.hidden_size, inner, own)

    def _mlp(self, weights: Weights, index: int) -> Transform:
        config, mlp = self.config, super()._mlp(weights, index)
        if not config.enable_moe_block:
            return mlp

        def norm(name: str) -> Tensor:
            return self._layer_norm(weights, index, name)

        router_scale = weights.constant(
            WeightSlice(f"model.layers.{index}.router.scale", (config.hidden_size,))
        )
        return MlpAndExperts(
            Normed(mlp, norm("post_feedforward_layernorm_1"), config.rms_norm_eps),
            self._experts(weights, f"model.layers.{index}"),
            (
                norm("pre_feedforward_layernorm"),
                router_scale * config.hidden_size**-0.5,
                norm("pre_feedforward_layernorm_2"),
            ),
            norm("post_feedforward_layernorm_2"),
            config.rms_norm_eps,
        )

    def _experts(self, weights: Weights, prefix: str) -> MoE:
        config = self.config
        count, hidden, inner = (
            positive_int("num_experts", config.num_experts),
            config.hidden_size,
            config.moe_intermediate_size,
        )
        own = weights.shard.split(inner, "moe_intermediate_size")

        def expert(index: int) -> MlpSlices:
            fused = WeightSlice(f"{prefix}.experts.gate_up_proj", (2 * inner, hidden), expert=(index, count))
            down = WeightSlice(
                f"{prefix}.experts.down_proj", (hidden, inner), columns=own, expert=(index, count)
            )
            return [fused.cut(own), fused.cut(shifted(own, inner))], down

        scales = weights.constant(WeightSlice(f"{prefix}.router.per_expert_scale", (count,)))
        return MoE(
            weights,
            WeightSlice(f"{prefix}.router.proj.weight", (count, hidden)),
            list(map(expert, range(count))),
            top_k_routing(count, config.top_k_experts),
            options=ExpertOptions(softmax=True, gating=GEGLU, scales=scales),
        )

    def _per_layer_input(self, weights: Weights, index: int) -> PerLayerInput:
        config, prefix = self.config, f"model.layers.{index}"
        hidden, width, epsilon = config.hidden_size, config.hidden_size_per_layer_input, config.rms_norm_eps
        if config.vocab_size_per_layer_input < config.vocab_size:
            raise Unsupported("a vocab_size_per_layer_input below vocab_size")
        own, total = shifted(range(width), index * width), config.num_hidden_layers * width

        def linear(name: str, size: tuple[int, int], rows: range | None = None) -> Transform:
            return ColumnParallelLinear(weights, [WeightSlice(f"{name}.weight", size, rows)])

        table = WeightSlice(
            "model.embed_tokens_per_layer.weight", (config.vocab_size_per_layer_input, total), columns=own
        )
        # The embedding's factor and the projection's cancel.
        projection = linear("model.per_layer_model_projection", (total, hidden), own)
        return PerLayerInput(
            weights.matrix(table, role=WeightRole.TABLE),
            self.tables.embedding,
            Normed(projection, weights.norm("model.per_layer_projection_norm", width), epsilon),
            (weights.filled(1, width**0.5), weights.filled(1, 2**-0.5)),
            linear(f"{prefix}.per_layer_input_gate", (width, hidden)),
            Normed(
                linear(f"{prefix}.per_layer_projection", (hidden, width)),
                weights.norm(f"{prefix}.post_per_layer_input_norm", hidden),
                epsilon,
            ),
        )
