"""Qwen2 and Qwen2.5, with a bias on the QKV projection, and Qwen3, with a QK norm and perhaps experts."""

from transformers import PreTrainedConfig

from draftline_engine.checkpoint.weight_slice import WeightSlice
from draftline_engine.models.layers.mlp import mlp_slices
from draftline_engine.models.layers.moe import MoE, top_k_routing
from draftline_engine.models.layers.transforms import Transform
from draftline_engine.models.llama import Llama
from draftline_engine.models.support import positive_int, require
from draftline_engine.models.weights import Weights
from draftline_kernels import ExpertOptions


class Qwen2(Llama):
    has_windows = True

    def _biases(self) -> tuple[bool, bool, bool]:
        require(self.config, dual_chunk_attention_config=None, use_mrope=False)
        return True, False, False


class Qwen3(Llama):
    has_windows = has_qk_norm = True

    def _biases(self) -> tuple[bool, bool, bool]:
        return self.config.attention_bias, self.config.attention_bias, False


class Qwen3Moe(Qwen3):
    def _mlp(self, weights: Weights, index: int) -> Transform:
        if not has_experts(self.config, index):
            return super()._mlp(weights, index)
        return routed_experts(self.config, weights, f"{self._prefix(index)}.mlp", self.config.norm_topk_prob)


def has_experts(config: PreTrainedConfig, index: int) -> bool:
    if not getattr(config, "num_experts", 0) or index in getattr(config, "mlp_only_layers", ()):
        return False
    return not (index + 1) % getattr(config, "decoder_sparse_step", 1)


def routed_experts(config: PreTrainedConfig, weights: Weights, prefix: str, normalizes: bool) -> MoE:
    count = positive_int("num_local_experts", config.num_experts)
    hidden, inner = config.hidden_size, config.moe_intermediate_size
    own = weights.shard.split(inner, "moe_intermediate_size")
    return MoE(
        weights,
        WeightSlice(f"{prefix}.gate.weight", (count, hidden)),
        [mlp_slices(f"{prefix}.experts.{expert}", hidden, inner, own) for expert in range(count)],
        top_k_routing(count, config.num_experts_per_tok, normalizes),
        options=ExpertOptions(softmax=True),
    )
