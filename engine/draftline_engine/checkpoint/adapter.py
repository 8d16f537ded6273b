"""A peft LoRA adapter, served as its base model with the adapter merged in."""

import logging
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig

from draftline_engine.checkpoint.base import EMBEDDINGS, HEAD, Checkpoint
from draftline_engine.checkpoint.generation_config import GENERATION_CONFIG, read_generation_config
from draftline_engine.checkpoint.hf_folder import HuggingFaceFolder
from draftline_engine.checkpoint.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, ModelFiles
from draftline_engine.checkpoint.json_file import read_json_file
from draftline_engine.checkpoint.lora import Lora
from draftline_engine.checkpoint.quantization import Quantization
from draftline_engine.checkpoint.safetensors import TensorFiles
from draftline_engine.checkpoint.stored import Read, Stored
from draftline_engine.checkpoint.tokenizer_files import TokenizerParts, read_tokenizer
from draftline_engine.checkpoint.weight_slice import WeightSlice
from draftline_engine.errors import LoadError, Unsupported
from draftline_engine.limits import Limits
from draftline_engine.request import GenerationDefaults

MERGE = "merge the adapter into its base with peft's merge_and_unload, and serve the saved result"
# Each changes what the adapter computes. So may any `use_...` or `..._config` that is not harmless.
MISSING_KEYS = (
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
)
HARMLESS_KEYS = ("use_dora", "use_rslora", "eva_config", "runtime_config", "velora_config")
# Other initializations, such as PiSSA's, also change the base's weights.
PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
OTHER_MODALITIES = ("vision_", "visual.", "audio_", "multi_modal_", "embed_vision", "embed_audio")

logger = logging.getLogger(__name__)


class PeftAdapter(Checkpoint):
    """Its own tokenizer, template and generation config win over the base's, where it has them."""

    def __init__(self, name: str, files: ModelFiles) -> None:
        super().__init__(name)
        self._folder = files.folder
        config = read_json_file(files.folder / ADAPTER_CONFIG, allows_bom=True)
        if fault := _unsupported_setting(config):
            raise LoadError(
                f"{files.folder / ADAPTER_CONFIG} has {fault} = {config.get(fault)!r}, "
                f"which is not supported: {MERGE}"
            )
        self._base = HuggingFaceFolder(name, files) if _holds_base(files) else _open_base(name, config)
        if self._base.name == name:
            logger.warning(
                "%s holds an adapter and a model, so the one is applied to the other. "
                "If the model has it merged in already, delete %s",
                name,
                ADAPTER_CONFIG,
            )
        # It is small, and its sizes are needed for the config.
        if not (weights := files.fetch_weights([ADAPTER_WEIGHTS]) / ADAPTER_WEIGHTS).exists():
            raise LoadError(
                f"{name} has no {ADAPTER_WEIGHTS}: save the adapter as safetensors, "
                f"since a pickle is never read. If the folder holds a merged model, delete {ADAPTER_CONFIG}"
            )
        self._tensors = TensorFiles([weights], described_by=f"the base {self._base.name}")
        if not any(map(_is_for_text, self._tensors)):
            raise LoadError(f"{weights} holds no tensor for the text model: save the adapter again")
        self._lora = Lora(config, self._tensors)

    @property
    def model_type(self) -> str:
        return self._base.model_type

    def read_config(self) -> PreTrainedConfig:
        config = self._base.read_config()
        if saved := next(filter(None, map(self._lora.replacement, EMBEDDINGS)), None):
            config.vocab_size = self._tensors.size(saved)[0]  # Training may have added tokens.
        return config

    def read_quantization(self) -> Quantization:
        try:
            return MergedQuantization(self._base.read_quantization(), self._lora)
        except Unsupported as error:
            raise Unsupported(
                f"the base {self._base.name}, which has {error}",
                f"name its 16-bit original in {ADAPTER_CONFIG}",
            ) from error

    def read_tokenizer(self) -> TokenizerParts:
        has_own = (self._folder / "tokenizer.json").exists()
        parts = read_tokenizer(self._folder) if has_own else self._base.read_tokenizer()
        if (file := self._folder / "chat_template.jinja").exists():
            return parts._replace(chat_template=file.read_text("utf-8-sig"), template_file=file)
        if has_own and not parts.chat_template:
            return self._base.read_tokenizer()._replace(
                encoder=parts.encoder, named_tokens=parts.named_tokens
            )
        return parts

    def read_generation_defaults(self, limits: Limits, tokenizer_eos: int | None) -> GenerationDefaults:
        defaults = self._base.read_generation_defaults(limits, tokenizer_eos)
        if (own := self._folder / GENERATION_CONFIG).exists():
            return read_generation_config(own, limits, [sorted(defaults.eos_token_ids)])
        return defaults

    def has_own_head(self) -> bool:
        """An adapter changes only one of two tied tensors, unless it says the same of both."""
        return any(map(self._lora.tensors_for, (HEAD, *EMBEDDINGS))) or self._base.has_own_head()

    def unused_tensors(self, expected: Collection[str]) -> list[str]:
        used = {tensor for name in expected for tensor in self._lora.tensors_for(name)}
        return [name for name in self._tensors if name not in used and _is_for_text(name)]

    def open_weights(self, expected: Mapping[str, tuple[int, ...]]) -> Read:
        sources = {name: name for name in expected}
        if (
            HEAD in expected
            and self._base.read_config().tie_word_embeddings
            and not self._base.has_own_head()
        ):
            sources[HEAD] = next(name for name in EMBEDDINGS if name in expected)
        for name, size in expected.items():
            self._lora.check(name, size)
        # A layer's own base weight, which peft saves after a resize, is also that of a head tied to it.
        saved = {
            name: each
            for name in sources.values()
            if (each := self._lora.replacement(name)) and ".base_layer." in each
        }
        needed = {
            sources[name]: size
            for name, size in expected.items()
            if not (self._lora.replacement(name) or sources[name] in saved)
        }
        read_base = self._base.open_weights(needed)

        def read_source(part: WeightSlice) -> Stored:
            if (source := sources[part.name]) in saved:
                return self._tensors.read(saved[source], part.rows, part.columns)
            return read_base(replace(part, name=source))

        return lambda part: self._lora.read(read_source, part)


class MergedQuantization(Quantization):
    """A merged weight has no levels any more, so it is held at 16 bits."""

    def __init__(self, base: Quantization, lora: Lora) -> None:
        self.name, self.fp8_group = base.name, base.fp8_group
        self._base, self._lora = base, lora

    def held_bytes(self, name: str) -> float | None:
        return 2 if self._lora.tensors_for(name) else self._base.held_bytes(name)


def _unsupported_setting(config: Mapping[str, Any]) -> str | None:
    if config.get("peft_type") != "LORA":
        return "peft_type"
    if config.get("init_lora_weights", True) not in PLAIN_INITIALIZATIONS:
        return "init_lora_weights"
    doubtful = (
        key for key in config if key in MISSING_KEYS or key.startswith("use_") or key.endswith("_config")
    )
    return next((key for key in doubtful if config[key] and key not in HARMLESS_KEYS), None)


def _is_for_text(tensor: str) -> bool:
    return not any(part in tensor for part in OTHER_MODALITIES)


def _holds_base(files: ModelFiles) -> bool:
    """Some trainers save the base's config beside an adapter, without its weights."""
    return (files.folder / CONFIG).exists() and any(files.fetch_weights().glob("model*.safetensors"))


def _open_base(adapter: str, config: Mapping[str, Any]) -> HuggingFaceFolder:
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    remedy = f"set base_model_name_or_path in its {ADAPTER_CONFIG} to the base's folder or hub name"
    if not name or not isinstance(name, str):
        raise LoadError(f"the adapter {adapter} names no base model: {remedy}")
    try:
        files = ModelFiles(f"{name}@{revision}" if revision and not os.path.isdir(name) else name)  # noqa: PTH112
        base = HuggingFaceFolder(name, files)
    except LoadError as error:
        raise LoadError(f"the base of the adapter {adapter} did not load ({error}): {remedy}") from error
    if (files.folder / ADAPTER_CONFIG).exists():
        raise LoadError(f"the base of the adapter {adapter} is an adapter too: {MERGE}")
    return base
