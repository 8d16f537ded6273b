"""Llama, with grouped-query attention (GQA). Most other families override a few of its methods."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from draftline_engine.checkpoint.weight_slice import WeightSlice
from draftline_engine.models.decoder import Decoder, Layer
from draftline_engine.models.layers.attention import GQA, Heads
from draftline_engine.models.layers.linear import ColumnParallelLinear, RowParallelLinear
from draftline_engine.models.layers.mlp import GatedMlp, MlpSlices, mlp_slices
from draftline_engine.models.layers.rope import RotaryEmbedding
from draftline_engine.models.layers.transforms import Transform
from draftline_engine.models.weights import Weights
from draftline_kernels import CacheLayout
from draftline_kernels.ops import SWIGLU
from draftline_kernels.recurrent import StateLayout


class Llama(Decoder):
    has_partial_rotary = False
    has_qk_norm = False
    gating = SWIGLU

    def __init__(self, config: PreTrainedConfig, weights: Weights) -> None:
        self.rope_switch = None
        self._rope_tables: dict[str | None, Tensor] = {}
        super().__init__(config, weights)

    def _cache(self, weights: Weights, index: int) -> CacheLayout | StateLayout | None:
        return self._heads(weights, index).cache_layout(self._window(index))

    def _layer(self, weights: Weights, index: int) -> Layer:
        attention, mlp = self._attention(weights, index), self._mlp(weights, index)
        return Layer.of(weights, self._prefix(index), self.config.hidden_size, attention, mlp)

    def _attention(self, weights: Weights, index: int) -> GQA:
        heads, prefix = self._heads(weights, index), f"{self._prefix(index)}.self_attn"
        size = self.config.hidden_size, heads.queries * heads.dim
        output = WeightSlice(f"{prefix}.o_proj.weight", size, columns=heads.own_queries)
        return GQA(
            self._qkv(weights, index, heads),
            RowParallelLinear(weights, output, has_bias=self._biases()[1]),
            self._head_norms(weights, index, heads),
            self._rope_table(weights, index),
            heads.dim,
            self.config.rms_norm_eps,
            self._cache_layer(index),
        )

    def _mlp(self, weights: Weights, index: int) -> Transform:
        return GatedMlp(weights, *self._mlp_slices(weights, index), self._biases()[2], self.gating)

    def _heads(self, weights: Weights, index: int) -> Heads:
        config = self.config
        dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return Heads.of(config.num_attention_heads, config.num_key_value_heads, dim, weights.shard)

    def _cache_layer(self, index: int) -> int:
        return self._caches.numbers[index]

    def _rope_table(self, weights: Weights, index: int, layer_type: str | None = None) -> Tensor:
        if layer_type not in self._rope_tables:
            dim = self._heads(weights, index).dim
            rotary = RotaryEmbedding(self.config, weights, dim, self.has_partial_rotary, layer_type)
            self._rope_tables[layer_type], self.rope_switch = rotary.table, rotary.switch
        return self._rope_tables[layer_type]

    def _biases(self) -> tuple[bool, bool, bool]:
        """Whether the QKV projection, the output projection and the MLP have a bias."""
        return self.config.attention_bias, self.config.attention_bias, self.config.mlp_bias

    def _qkv(self, weights: Weights, index: int, heads: Heads) -> Transform:
        return ColumnParallelLinear(weights, self._qkv_slices(index, heads), has_bias=self._biases()[0])

    def _qkv_slices(self, index: int, heads: Heads) -> list[WeightSlice]:
        prefix, hidden = f"{self._prefix(index)}.self_attn", self.config.hidden_size
        return [
            WeightSlice(f"{prefix}.q_proj.weight", (heads.queries * heads.dim, hidden), heads.own_queries),
            WeightSlice(f"{prefix}.k_proj.weight", (heads.keys * heads.dim, hidden), heads.own_keys),
            WeightSlice(f"{prefix}.v_proj.weight", (heads.keys * heads.dim, hidden), heads.own_keys),
        ]

    def _head_norms(self, weights: Weights, index: int, heads: Heads) -> Tensor | None:
        if not self.has_qk_norm:
            return None
        norms = (
            self._norm(weights, f"{self._prefix(index)}.self_attn.{name}_norm", heads.dim).repeat(
                len(own) // heads.dim
            )
            for name, own in [("q", heads.own_queries), ("k", heads.own_keys)]
        )
        return torch.cat(list(norms))

    def _mlp_slices(self, weights: Weights, index: int) -> MlpSlices:
        inner = self.config.intermediate_size
        own = weights.shard.split(inner, "intermediate_size")
        return mlp_slices(f"{self._prefix(index)}.mlp", self.config.hidden_size, inner, own)
