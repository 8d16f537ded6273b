"""Models of real shapes with random weights, which need no download."""

import gc
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import DeepseekV3Config, GptOssConfig, LlamaConfig, PreTrainedConfig, Qwen3_5TextConfig

from draftline_engine import Engine, EngineSettings
from draftline_engine.checkpoint.schemes.methods import scheme_of
from draftline_engine.checkpoint.weight_slice import WeightSlice
from draftline_engine.models.decoder import Decoder
from draftline_engine.models.model import Model, Tables
from draftline_engine.models.shape import ModelShape
from draftline_engine.models.weight_loader import WeightLoader
from draftline_engine.models.weights import UNSHARDED, Shard
from draftline_engine.request import GenerationDefaults
from draftline_engine.startup.assembly import assemble
from draftline_engine.startup.memory import ModelSet
from draftline_engine.text.detokenizer import Detokenizer
from draftline_kernels import Backend, create_backend
from draftline_kernels.fp8 import Fp8, Weight


def llama(
    layers: int, hidden: int, inner: int, heads: int, cache_heads: int, vocabulary: int, **changes: Any
) -> LlamaConfig:
    return LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=cache_heads,
        vocab_size=vocabulary,
        max_position_embeddings=8192,
        **changes,
    )


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
LLAMA_8B = llama(32, 4096, 14336, 32, 8, 128_256)
LLAMA_1B = llama(16, 2048, 8192, 32, 8, 128_256, tie_word_embeddings=True)
QWEN_2B = Qwen3_5TextConfig(
    num_hidden_layers=24,
    hidden_size=2048,
    intermediate_size=6144,
    num_attention_heads=8,
    num_key_value_heads=2,
    linear_num_value_heads=16,
    tie_word_embeddings=True,
)


def deepseek(**changes: Any) -> DeepseekV3Config:
    """A dense layer and a layer of experts in FP8, with what one of eight ranks holds of DeepSeek-V3."""
    return DeepseekV3Config(
        **{
            "num_hidden_layers": 2,
            "first_k_dense_replace": 1,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "intermediate_size": 2304,
            "moe_intermediate_size": 256,
            "max_position_embeddings": 8192,
            "quantization_config": FP8,
        }
        | changes
    )


@dataclass(frozen=True)
class Scale:
    target: PreTrainedConfig
    drafter: LlamaConfig
    requests: int
    context: int
    output_tokens: int
    repeats: int


class Scales(NamedTuple):
    real: Scale
    rehearsed: Scale


REAL = Scale(LLAMA_8B, LLAMA_1B, requests=32, context=4096, output_tokens=48, repeats=20)
REHEARSAL = Scale(
    llama(1, 32, 48, 2, 1, 64), llama(1, 16, 16, 1, 1, 64), requests=2, context=32, output_tokens=8, repeats=1
)
TINY = {"hidden_size": 16, "vocab_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}


def _scales(real: PreTrainedConfig, rehearsed: PreTrainedConfig) -> Scales:
    drafter = llama(1, 256, 512, 4, 2, real.vocab_size)
    return Scales(replace(REAL, target=real, drafter=drafter), replace(REHEARSAL, target=rehearsed))


DENSE = Scales(REAL, REHEARSAL)
EXPERTS = _scales(
    deepseek(),
    deepseek(
        **TINY,
        **dict.fromkeys(["num_hidden_layers", "n_group", "topk_group", "num_experts_per_tok"], 1),
        **dict.fromkeys(["moe_intermediate_size", "q_lora_rank", "kv_lora_rank"], 16),
        **dict.fromkeys(["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], 8),
        first_k_dense_replace=0,
        n_routed_experts=2,
    ),
)
WINDOWS = _scales(
    GptOssConfig(num_hidden_layers=2, num_local_experts=32),
    GptOssConfig(
        **TINY,
        **dict.fromkeys(["num_hidden_layers", "num_local_experts", "num_experts_per_tok"], 2),
        **dict.fromkeys(["intermediate_size", "head_dim"], 16),
        sliding_window=5,
    ),
)
HYBRID = _scales(
    QWEN_2B,
    Qwen3_5TextConfig(
        **TINY,
        **dict.fromkeys(["num_hidden_layers", "full_attention_interval"], 2),
        **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 1),
        **dict.fromkeys(
            ["intermediate_size", "head_dim", "linear_key_head_dim", "linear_value_head_dim"], 16
        ),
    ),
)


class NumberTokenizer:
    """Spells a token as its id."""

    def __init__(self) -> None:
        self.vocabulary: dict[str, int] = {}
        self.markers: dict[str, int] = {}
        self.reasoning = None

    def starts_turn(self, tokens: Sequence[int]) -> bool:
        return False

    def silent_tokens_in(self, texts: Sequence[str]) -> dict[str, int]:
        return {}

    def detokenizer(self, is_at_start: bool) -> Detokenizer:
        return Detokenizer(lambda token, _: b"%d " % token)


class RandomSource:
    """Stands in for a `ModelSource`. Every load gives the same weights."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self.name = "a random model"
        self.shape = ModelShape(config, quantization=scheme_of(getattr(config, "quantization_config", None)))
        self.tokenizer = NumberTokenizer()
        self.vocabulary_size = config.vocab_size
        self.generation_defaults = GenerationDefaults()

    def load(
        self,
        backend: Backend,
        shard: Shard = UNSHARDED,
        target_tables: Tables | None = None,
        digest: None = None,
    ) -> Model:
        return self.shape.build(WeightLoader(shard, partial(_random_weight, backend), backend, target_tables))

    def load_head(self, model: Decoder, backend: Backend, token_ids: Sequence[int]) -> Model:
        return model.with_head(
            backend.for_tables.matrix(_random_weight(backend, model.head_slice.cut(token_ids)))
        )


def _random_weight(backend: Backend, part: WeightSlice) -> Weight:
    torch.manual_seed(zlib.crc32(repr(part).encode()))
    values, inputs = (
        torch.randn(part.kept_size, device=backend.constant(torch.empty(0)).device),
        part.kept_size[-1],
    )
    if values.ndim == 1:
        return (0 if part.may_be_zero else -4 if part.name.endswith("A_log") else 1) + values / 10
    if not (group := backend.precision.fp8_group) or "proj" not in part.name:
        return values * inputs**-0.5
    scales = values.new_full((len(values), -(-inputs // group)), inputs**-0.5)
    return Fp8(values.to(torch.float8_e4m3fn).view(torch.uint8), scales, group)


def random_engine(scale: Scale, graphs: bool = True, **settings: Any) -> Engine:
    gc.collect()  # An earlier engine has cycles, and holds much of the GPU's memory until they are collected.
    usual = {"kv_blocks": scale.context // 2, "speculation": "off", "draft_table_seconds": 0}
    chosen = EngineSettings(**usual | settings)
    backend = create_backend("triton", deterministic=chosen.deterministic)
    if not graphs:
        backend.graph_rows = ()
    drafter = None if chosen.speculation == "off" else RandomSource(scale.drafter)
    return Engine(*assemble(ModelSet(chosen, backend, RandomSource(scale.target), drafter)))
