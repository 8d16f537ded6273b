"""Qwen3.5 and Qwen3-Next: recurrent layers between layers of gated attention, and perhaps experts."""

import copy
from dataclasses import dataclass

from torch import Tensor
from transformers import PreTrainedConfig

from draftline_engine.checkpoint.weight_slice import WeightSlice
from draftline_engine.errors import Unsupported
from draftline_engine.models.decoder import FULL, Attention, Layer
from draftline_engine.models.layers.attention import GQA, Heads
from draftline_engine.models.layers.delta_net import GatedDeltaNet, state_layout
from draftline_engine.models.layers.linear import ColumnParallelLinear, by_part
from draftline_engine.models.layers.mlp import GatedMlp, mlp_slices
from draftline_engine.models.layers.transforms import Transform
from draftline_engine.models.qwen import Qwen3, has_experts, routed_experts
from draftline_engine.models.support import require
from draftline_engine.models.weights import WeightRole, Weights
from draftline_kernels import CacheLayout, Matrix, Ops, Rows
from draftline_kernels.recurrent import StateLayout

RECURRENT = "linear_attention"  # In a config's `layer_types`.


@dataclass(frozen=True)
class GatedAttention:
    inner: GQA
    gates: Transform

    @property
    def output(self) -> Transform:
        return self.inner.output

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.sigmoid_gate(self.inner(ops, x), self.gates(ops, x))


@dataclass(frozen=True)
class WithSharedExpert:
    routed: Transform
    shared: Transform
    gate: Matrix

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.add(ops.sigmoid_gate(self.shared(ops, x), ops.logits(x, self.gate)), self.routed(ops, x))


class Qwen35(Qwen3):
    has_partial_rotary = True

    def __init__(self, config: PreTrainedConfig, weights: Weights) -> None:
        require(config, attn_output_gate=True, output_gate_type="swish")
        config = copy.deepcopy(config)
        # It divides the frequencies among an image's three axes. In text, all three are the position.
        config.rope_parameters.pop("mrope_section", None)
        super().__init__(config, weights)

    def _window(self, index: int) -> int:
        if (kind := self.config.layer_types[index]) not in (FULL, RECURRENT):
            raise Unsupported(f"the layer type {kind!r}")
        return 0

    def _cache(self, weights: Weights, index: int) -> CacheLayout | StateLayout | None:
        if self._is_recurrent(index):
            return state_layout(self.config, weights.shard)
        return super()._cache(weights, index)

    def _layer(self, weights: Weights, index: int) -> Layer:
        prefix, hidden = self._prefix(index), self.config.hidden_size
        attention: Attention
        if self._is_recurrent(index):
            attention = GatedDeltaNet(self.config, weights, f"{prefix}.linear_attn", self._cache_layer(index))
        else:
            _, gates = self._queries_and_gates(index, self._heads(weights, index))
            projection = ColumnParallelLinear(weights, [gates], self.config.attention_bias)
            attention = GatedAttention(self._attention(weights, index), projection)
        first, second = (
            self._norm(weights, f"{prefix}.{name}_layernorm", hidden) for name in ("input", "post_attention")
        )
        return Layer(first, attention, second, self._mlp(weights, index))

    def _qkv_slices(self, index: int, heads: Heads) -> list[WeightSlice]:
        return [self._queries_and_gates(index, heads)[0], *super()._qkv_slices(index, heads)[1:]]

    def _queries_and_gates(self, index: int, heads: Heads) -> list[WeightSlice]:
        size = 2 * heads.queries * heads.dim, self.config.hidden_size
        own = range(heads.own_queries.start // heads.dim, heads.own_queries.stop // heads.dim)
        return by_part(
            WeightSlice(f"{self._prefix(index)}.self_attn.q_proj.weight", size), [heads.dim] * 2, own
        )

    def _mlp(self, weights: Weights, index: int) -> Transform:
        config, prefix = self.config, f"{self._prefix(index)}.mlp"
        if not has_experts(config, index):
            return super()._mlp(weights, index)
        hidden, inner = config.hidden_size, config.shared_expert_intermediate_size
        own = weights.shard.split(inner, "shared_expert_intermediate_size")
        gate = WeightSlice(f"{prefix}.shared_expert_gate.weight", (1, hidden))
        return WithSharedExpert(
            # Only Qwen3-Next has the choice.
            routed_experts(
                config, weights, prefix, config.model_type != "qwen3_next" or config.norm_topk_prob
            ),
            GatedMlp(weights, *mlp_slices(f"{prefix}.shared_expert", hidden, inner, own)),
            weights.matrix(gate, role=WeightRole.UNROUNDED),
        )

    def _norm(self, weights: Weights, name: str, width: int) -> Tensor:
        return weights.centered_norm(name, width)

    def _is_recurrent(self, index: int) -> bool:
        return bool(self.config.layer_types[index] == RECURRENT)
