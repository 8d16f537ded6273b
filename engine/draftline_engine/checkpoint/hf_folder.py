"""The Hugging Face layout: JSON configs and safetensors, in a folder or on the hub."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from draftline_engine.checkpoint.base import EMBEDDINGS, HEAD, Checkpoint
from draftline_engine.checkpoint.eagle3_config import EAGLE3, read_eagle3_config, speculator_type
from draftline_engine.checkpoint.generation_config import GENERATION_CONFIG, read_generation_config
from draftline_engine.checkpoint.hub import CONFIG, ModelFiles
from draftline_engine.checkpoint.json_file import read_json_file
from draftline_engine.checkpoint.safetensors import TensorFiles, model_files
from draftline_engine.checkpoint.schemes.base import Scheme
from draftline_engine.checkpoint.schemes.methods import scheme_of
from draftline_engine.checkpoint.sizes import check_sizes
from draftline_engine.checkpoint.stored import Read
from draftline_engine.checkpoint.tokenizer_files import TokenizerParts, read_tokenizer
from draftline_engine.errors import LoadError
from draftline_engine.limits import Limits
from draftline_engine.request import GenerationDefaults

MULTIMODAL = ("gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe")  # Their text model is served alone.
COMPARED_ROWS = 4096


class HuggingFaceFolder(Checkpoint):
    def __init__(self, name: str, files: ModelFiles) -> None:
        super().__init__(name)
        self._files = files
        gguf = min(files.folder.glob("*.gguf"), default=None)
        if gguf and not files.is_on_hub and not any(files.folder.glob("*.safetensors")):
            raise LoadError(f"{name} holds GGUF files: name the one to serve, such as {gguf}")
        self._config = read_json_file(files.folder / CONFIG)

    @property
    def model_type(self) -> str:
        kind = str(self._config.get("model_type"))
        if kind in MULTIMODAL:
            return str(self._text_config.get("model_type", f"{kind}_text"))
        return speculator_type(self._config) or kind

    def read_config(self) -> PreTrainedConfig:
        check_sizes(self._config)
        check_sizes(self._text_config)
        if self.model_type == EAGLE3:
            return read_eagle3_config(self._config)
        config: PreTrainedConfig = AutoConfig.from_pretrained(self._files.folder, trust_remote_code=False)
        if config.model_type not in MULTIMODAL:
            return config
        text: PreTrainedConfig = config.text_config
        text.update({"tie_word_embeddings": config.tie_word_embeddings, "dtype": config.dtype or text.dtype})
        return text

    def read_quantization(self) -> Scheme:
        return scheme_of(
            self._config.get("quantization_config") or self._text_config.get("quantization_config")
        )

    def read_tokenizer(self) -> TokenizerParts:
        return read_tokenizer(self._files.folder)

    def read_generation_defaults(self, limits: Limits, tokenizer_eos: int | None) -> GenerationDefaults:
        others = [self._config.get("eos_token_id"), self._text_config.get("eos_token_id"), tokenizer_eos]
        return read_generation_config(self._files.folder / GENERATION_CONFIG, limits, others)

    def has_own_head(self) -> bool:
        files = self._tensors
        if not (HEAD in files and (embedding := next((name for name in EMBEDDINGS if name in files), None))):
            return False
        rows = range(files.size(HEAD)[0])
        return files.size(HEAD) != files.size(embedding) or not all(
            torch.equal(
                *(files.read(name, rows[start : start + COMPARED_ROWS]).float() for name in (HEAD, embedding))
            )
            for start in rows[::COMPARED_ROWS]
        )

    def find_tensor(self, name: str) -> Tensor | None:
        return self._tensors.read_small(name) if name in self._tensors else None

    def open_weights(self, expected: Mapping[str, tuple[int, ...]]) -> Read:
        scheme = self.read_quantization()
        for name, size in sorted(expected.items()):
            scheme.check(self._tensors, name, size)
        return partial(scheme.read, self._tensors)

    @property
    def _text_config(self) -> Mapping[str, Any]:
        inner = self._config.get("text_config")
        return inner if isinstance(inner, dict) else {}

    @cached_property
    def _tensors(self) -> TensorFiles:
        return TensorFiles(model_files(self._files.fetch_weights()))
