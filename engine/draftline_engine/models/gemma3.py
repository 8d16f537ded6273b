"""Gemma 3: norms on both sides of attention and the MLP, and a RoPE for each of its two types of layer."""

from dataclasses import replace

from torch import Tensor
from transformers import PreTrainedConfig

from draftline_engine.models.decoder import Layer
from draftline_engine.models.layers.attention import GQA
from draftline_engine.models.layers.transforms import Normed
from draftline_engine.models.llama import Llama
from draftline_engine.models.support import positive_int, require
from draftline_engine.models.weights import Weights
from draftline_kernels import Ops, Rows
from draftline_kernels.ops import GEGLU


class Gemma(Llama):
    """What Gemma 3 and 4 have in common."""

    has_windows = has_qk_norm = True
    gating = GEGLU

    def __init__(self, config: PreTrainedConfig, weights: Weights) -> None:
        require(config, hidden_activation="gelu_pytorch_tanh", attn_logit_softcapping=None)
        self._embedding_factor = weights.filled(1, config.hidden_size**0.5)
        super().__init__(config, weights)

    def _layer(self, weights: Weights, index: int) -> Layer:
        epsilon, attention = self.config.rms_norm_eps, self._attention(weights, index)
        return Layer(
            self._layer_norm(weights, index, "input_layernorm"),
            replace(
                attention,
                output=Normed(
                    attention.output, self._layer_norm(weights, index, "post_attention_layernorm"), epsilon
                ),
            ),
            self._layer_norm(weights, index, "pre_feedforward_layernorm"),
            Normed(
                self._mlp(weights, index),
                self._layer_norm(weights, index, "post_feedforward_layernorm"),
                epsilon,
            ),
        )

    def _layer_norm(self, weights: Weights, index: int, name: str) -> Tensor:
        return self._norm(weights, f"model.layers.{index}.{name}", self.config.hidden_size)

    def _rope_table(self, weights: Weights, index: int, layer_type: str | None = None) -> Tensor:
        return super()._rope_table(weights, index, self.config.layer_types[index])

    def _biases(self) -> tuple[bool, bool, bool]:
        return self.config.attention_bias, self.config.attention_bias, False

    def _embed(self, ops: Ops[Rows]) -> Rows:
        return ops.scale(super()._embed(ops), self._embedding_factor)

    def _logits(self, ops: Ops[Rows], x: Rows) -> Rows:
        logits, cap = super()._logits(ops, x), self.config.final_logit_softcapping
        return ops.softcap(logits, float(cap)) if cap else logits


class Gemma3(Gemma):
    def _attention(self, weights: Weights, index: int) -> GQA:
        if self.config.use_bidirectional_attention:
            require(self.config, use_bidirectional_attention=False)
        scale = positive_int("query_pre_attn_scalar", self.config.query_pre_attn_scalar) ** -0.5
        return replace(super()._attention(weights, index), scale=scale)

    def _norm(self, weights: Weights, name: str, width: int) -> Tensor:
        return weights.centered_norm(name, width)
