"""Models of real shapes with random weights, which need no download."""

import zlib
from dataclasses import dataclass
from typing import Any

import torch
from transformers import LlamaConfig

from draftline_engine import Engine, EngineSettings
from draftline_engine.loading import assemble_engine
from draftline_engine.models.llama import LlamaShape
from draftline_engine.paged_model import Model
from draftline_engine.request import GenerationDefaults
from draftline_engine.text.detokenizer import Detokenizer
from draftline_kernels import Backend, create_backend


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


LLAMA_8B = llama(32, 4096, 14336, 32, 8, 128_256)
LLAMA_1B = llama(16, 2048, 8192, 32, 8, 128_256, tie_word_embeddings=True)


@dataclass(frozen=True)
class Scale:
    target: LlamaConfig
    drafter: LlamaConfig
    requests: int
    context: int
    output_tokens: int
    repeats: int


REAL = Scale(LLAMA_8B, LLAMA_1B, requests=32, context=4096, output_tokens=48, repeats=20)
REHEARSAL = Scale(
    llama(1, 32, 48, 2, 1, 64), llama(1, 16, 16, 1, 1, 64), requests=2, context=32, output_tokens=8, repeats=1
)


class NumberTokenizer:
    """Spells a token as its id."""

    def __init__(self) -> None:
        self.vocabulary: dict[str, int] = {}

    def detokenizer(self) -> Detokenizer:
        return Detokenizer(lambda token, _: b"%d " % token)


class RandomCheckpoint:
    """Stands in for a `Checkpoint`. Every load gives the same weights."""

    def __init__(self, config: LlamaConfig, is_fp16: bool = False) -> None:
        self.name = "a random model"
        self.is_fp16 = is_fp16
        self.shape = LlamaShape(config)
        self.tokenizer = NumberTokenizer()
        self.vocabulary_size = config.vocab_size
        self.generation_defaults = GenerationDefaults()

    def load(self, backend: Backend) -> Model:
        sizes = self.shape.tensors()

        def weights(name: str) -> torch.Tensor:
            torch.manual_seed(zlib.crc32(name.encode()))
            values = torch.randn(sizes[name], device=backend.device)
            return values * sizes[name][1] ** -0.5 if values.ndim == 2 else 1 + values / 10

        return self.shape.build(weights, backend)


def random_engine(scale: Scale, graphs: bool = True, **settings: Any) -> Engine:
    chosen = EngineSettings(**{"kv_blocks": scale.context // 2, "speculation": "off"} | settings)
    backend = create_backend("triton", deterministic=chosen.deterministic)
    if not graphs:
        backend.graph_rows = ()
    drafter = None if chosen.speculation == "off" else RandomCheckpoint(scale.drafter)
    return assemble_engine(chosen, backend, RandomCheckpoint(scale.target), drafter)
