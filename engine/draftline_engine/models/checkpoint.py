"""A model on disk: its config, tokenizer, generation defaults and weights."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm
from transformers import AutoConfig, PreTrainedConfig

from draftline_engine.errors import InvalidRequest, LoadError, first_line
from draftline_engine.limits import Limits
from draftline_engine.models import hub
from draftline_engine.models.llama import LlamaShape
from draftline_engine.models.shape import Shape, Unsupported
from draftline_engine.models.weight_files import WeightFiles
from draftline_engine.paged_model import Model
from draftline_engine.request import GenerationDefaults, SamplingParams
from draftline_engine.text.tokenizer import Tokenizer
from draftline_kernels import Backend

# By the config's `model_type`.
ARCHITECTURES: dict[str, Callable[[PreTrainedConfig], Shape]] = {"llama": LlamaShape}

SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class Checkpoint:
    """Making one reads all but the weights, so that a wrong model is refused before a long download."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._folder = hub.fetch(name, hub.DESCRIPTION)
        self._config = _read_json(self._folder / "config.json")
        self.shape = self._read_shape()
        self.is_fp16 = (self._config.get("dtype") or self._config.get("torch_dtype")) == "float16"
        self.tokenizer = Tokenizer.load(self._folder)
        self.vocabulary_size = min(self.shape.embedding_rows, max(self.tokenizer.vocabulary.values()) + 1)
        self.generation_defaults = self._read_generation_defaults()

    def load(self, backend: Backend) -> Model:
        files = WeightFiles(hub.fetch(self.name, hub.WEIGHTS), self.shape.tensors())
        with tqdm(
            desc=f"Loading {self.name}",
            total=self.shape.parameters,
            unit=" weights",
            unit_scale=True,
            mininterval=0.1 if sys.stderr.isatty() else 10,
        ) as progress:

            def read(name: str) -> Tensor:
                tensor = files.read(name)
                progress.update(tensor.numel())
                return tensor

            return self.shape.build(read, backend)

    def _read_shape(self) -> Shape:
        kind = str(self._config.get("model_type"))
        if kind not in ARCHITECTURES:
            raise LoadError(
                f"{self.name} has the architecture {kind!r}, which is not supported: "
                f"choose a model whose model_type is {' or '.join(ARCHITECTURES)}"
            )
        try:
            if self._config.get("quantization_config"):
                raise Unsupported("a quantization_config")
            return ARCHITECTURES[kind](AutoConfig.from_pretrained(self._folder, trust_remote_code=False))
        except Unsupported as error:
            raise LoadError(
                f"{self.name} uses {error}, which is not supported: choose another model"
            ) from error
        except Exception as error:
            raise LoadError(
                f"{self.name} has an invalid config.json ({first_line(error)}): correct it"
            ) from error

    def _read_generation_defaults(self) -> GenerationDefaults:
        file = self._folder / "generation_config.json"
        generation = _read_json(file) if file.exists() else {}
        values = {key: generation[key] for key in SAMPLING_KEYS if generation.get(key) is not None}
        # As in transformers, a model is greedy unless it asks to be sampled.
        values["temperature"] = values.get("temperature", 1.0) if generation.get("do_sample") else 0.0
        try:
            Limits(self.shape.context_length, self.vocabulary_size, 0).check_sampling(
                SamplingParams(**values)
            )
        except (InvalidRequest, TypeError) as error:
            raise LoadError(f"{file} is invalid ({error}): correct it") from error

        sources = (
            generation.get("eos_token_id"),
            self._config.get("eos_token_id"),
            self.tokenizer.eos_token_id,
        )
        eos: Any = next((source for source in sources if source is not None), [])
        return GenerationDefaults(**values, eos_token_ids=frozenset(eos if isinstance(eos, list) else [eos]))


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except FileNotFoundError:
        raise LoadError(
            f"{file.parent} has no {file.name}: give a folder in the Hugging Face layout"
        ) from None
    except (OSError, ValueError, TypeError) as error:
        raise LoadError(f"{file} is damaged ({first_line(error)}): download the model again") from error
