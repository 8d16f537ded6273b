"""Joins a checkpoint to its architecture: a model's shape, tokenizer, generation defaults and weights."""

import copy
import logging
import math
import sys
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from functools import cached_property
from typing import TypeVar

from tqdm import tqdm

from draftline_engine.chat.tokenizer import Tokenizer
from draftline_engine.checkpoint.base import Checkpoint
from draftline_engine.checkpoint.digest import WeightsDigest
from draftline_engine.checkpoint.eagle3_config import EAGLE3
from draftline_engine.checkpoint.formats import open_checkpoint
from draftline_engine.checkpoint.stored import Read, Stored, with_transposes
from draftline_engine.checkpoint.weight_slice import WeightSlice
from draftline_engine.errors import LoadError, Unsupported, first_line
from draftline_engine.kv_cache.state_pool import NO_LANDMARKS, Landmarks
from draftline_engine.limits import Limits
from draftline_engine.models.decoder import Decoder
from draftline_engine.models.model import Model, Tables
from draftline_engine.models.shape import ARCHITECTURES, ModelShape
from draftline_engine.models.weight_loader import WeightLoader
from draftline_engine.models.weights import UNSHARDED, Shard, WeightRole
from draftline_engine.request import GenerationDefaults
from draftline_kernels import Backend

Result = TypeVar("Result")

logger = logging.getLogger(__name__)


class ModelSource:
    """Making one reads only the config, so that a wrong model is refused before a long download."""

    def __init__(self, name: str, checkpoint: Checkpoint | None = None) -> None:
        self.name = name
        self._checkpoint = checkpoint or open_checkpoint(name)
        self._is_one_layer = False
        self.shape = self._checked(self._parse_shape)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_parts(self._checkpoint.read_tokenizer())

    @cached_property
    def generation_defaults(self) -> GenerationDefaults:
        limits = Limits(self.shape.context_length, self.vocabulary_size, cache_tokens=0)
        return self._checkpoint.read_generation_defaults(limits, self.tokenizer.eos_token_id)

    @cached_property
    def vocabulary_size(self) -> int:
        return min(self.shape.embedding_rows, max(self.tokenizer.vocabulary.values()) + 1)

    def mtp_layer(self) -> "ModelSource":
        if not (shape := self._checked(self.shape.prediction_layer)):
            raise LoadError(f"{self.name} has no prediction layer: choose another --draft-model")
        layer = copy.copy(self)
        layer.shape, layer._is_one_layer = shape, True
        return layer

    def load(
        self,
        backend: Backend,
        shard: Shard = UNSHARDED,
        target_tables: Tables | None = None,
        digest: WeightsDigest | None = None,
    ) -> Model:
        shape = self._stored_shape()
        counter = shape.for_shard(shard).counter
        read = self._open_weights(shape)
        for line in shape.quantization.summary if backend.precision.stored and shard.rank == 0 else ():
            logger.info("%s: %s", self.name, line)
        with tqdm(
            desc=f"Loading {self.name}",
            total=counter.reads,
            unit=" weights",
            unit_scale=True,
            mininterval=0.1 if sys.stderr.isatty() else 10,
            disable=shard.rank > 0,
        ) as progress:

            def on_read(part: WeightSlice, weight: Stored) -> None:
                progress.update(math.prod(part.kept_size))
                if digest:
                    digest.add(weight)

            return shape.build(WeightLoader(shard, read, backend, target_tables, on_read))

    def load_head(self, model: Decoder, backend: Backend, token_ids: Sequence[int]) -> Model:
        """The model, which `load` made, with a head for only these tokens."""
        part = model.head_slice.cut(token_ids)
        weights = WeightLoader(UNSHARDED, self._open_weights(self._stored_shape()), backend)
        return model.with_head(weights.matrix(part, role=WeightRole.TABLE))

    def _open_weights(self, shape: ModelShape) -> Read:
        expected = shape.for_shard(UNSHARDED).counter.tensors
        if not self._is_one_layer and (unused := self._checkpoint.unused_tensors(expected)):
            raise LoadError(
                f"{self.name} holds {unused[0]}, which {self._checkpoint.model_type} would not apply: "
                "choose the model as plain safetensors, with any adapter merged in"
            )
        return with_transposes(self._checkpoint.open_weights(expected))

    def _stored_shape(self) -> ModelShape:
        # As in transformers, a head that is stored and differs wins over the config.
        if self.shape.config.tie_word_embeddings and self._checkpoint.has_own_head():
            return self.shape.with_config(tie_word_embeddings=False)
        return self.shape

    def _parse_shape(self) -> ModelShape:
        kind = self._checkpoint.model_type
        if kind == EAGLE3:
            raise LoadError(f"{self.name} is an EAGLE-3 head: pass it as --draft-model, beside its target")
        if kind not in ARCHITECTURES:
            stems = {name.removesuffix("_text"): name for name in ARCHITECTURES}
            nearest = "".join(
                f" (the nearest is {stems[stem]})" for stem in get_close_matches(kind, stems, 1)
            )
            raise LoadError(
                f"{self.name} has the architecture {kind!r}, which is not supported{nearest}: "
                f"choose a model whose model_type is one of {', '.join(ARCHITECTURES)}"
            )
        config = self._checkpoint.read_config()
        return ModelShape(config, quantization=self._checkpoint.read_quantization())

    def _checked(self, read_config: Callable[[], Result]) -> Result:
        try:
            return read_config()
        except LoadError:
            raise
        except Unsupported as error:
            raise LoadError(f"{self.name} uses {error}, which is not supported: {error.remedy}") from error
        except Exception as error:
            raise LoadError(
                f"{self.name} has an invalid {self._checkpoint.config_name} ({first_line(error)}): correct it"
            ) from error


def landmarks_of(source: ModelSource) -> Landmarks:
    """Only a hybrid model has a use for them."""
    if not source.shape.state_layout:
        return NO_LANDMARKS
    turn_ends = source.generation_defaults.eos_token_ids
    return Landmarks(turn_ends, frozenset(source.tokenizer.markers.values()) - turn_ends)
