"""A decoder with RMS norms. An architecture gives each layer's cache, attention and MLP."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

from torch import Tensor
from transformers import PreTrainedConfig

from draftline_engine.checkpoint.weight_slice import WeightSlice
from draftline_engine.errors import Unsupported
from draftline_engine.models.layers.caches import LayerCaches
from draftline_engine.models.layers.transforms import Transform
from draftline_engine.models.model import FINAL, Tables, Taps
from draftline_engine.models.support import require
from draftline_engine.models.weights import WeightRole, Weights
from draftline_kernels import CacheLayout, Matrix, Ops, Rows
from draftline_kernels.recurrent import StateLayout

FULL, SLIDING = "full_attention", "sliding_attention"  # A config's `layer_types`.


class Attention(Protocol):
    @property
    def output(self) -> Transform: ...

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        """Attention up to the output projection, which is `output`."""


class Epilogue(Protocol):
    def __call__(self, ops: Ops[Rows], x: Rows, residual: Rows) -> tuple[Rows, Rows]:
        """Takes the MLP's output and the residual, for every row. The layer's output is the results' sum."""


class Layer(NamedTuple):
    attention_norm: Tensor | None
    attention: Attention
    mlp_norm: Tensor | None
    mlp: Transform
    epilogue: Epilogue | None = None

    @classmethod
    def of(cls, weights: Weights, prefix: str, hidden: int, attention: Attention, mlp: Transform) -> "Layer":
        norms = [weights.norm(f"{prefix}.{name}_layernorm", hidden) for name in ("input", "post_attention")]
        return cls(norms[0], attention, norms[1], mlp)


def run_layers(
    ops: Ops[Rows], residual: Rows, layers: Sequence[Layer], norm: Tensor, epsilon: float, taps: Taps
) -> Rows:
    """The final, normed hidden states of the output rows. Each tap sees every row."""

    def add_and_norm(x: Rows, residual: Rows, weight: Tensor | None) -> tuple[Rows, Rows]:
        if weight is None:
            return (total := ops.add(x, residual)), total
        return ops.add_rms_norm(x, residual, weight, epsilon), residual

    first_norm, *next_norms = [layer.attention_norm for layer in layers] + [norm]
    x = residual if first_norm is None else ops.rms_norm(residual, first_norm, epsilon)
    needs_all_rows = FINAL in taps or layers[-1].epilogue
    for index, (layer, next_norm) in enumerate(zip(layers, next_norms, strict=True)):
        if index in taps:
            ops.apply(residual, taps[index])
        x = layer.attention(ops, x)
        if layer is layers[-1] and not needs_all_rows:
            # The other rows' keys and values are now cached, and nothing else of them is needed.
            x, residual = ops.outputs(x), ops.outputs(residual)
        x, residual = add_and_norm(layer.attention.output(ops, x), residual, layer.mlp_norm)
        x = layer.mlp(ops, x)
        if layer.epilogue:
            x, residual = layer.epilogue(ops, x, residual)
        x, residual = add_and_norm(x, residual, next_norm)
    if FINAL in taps:
        ops.apply(x, taps[FINAL])
    return ops.outputs(x) if needs_all_rows else x


class Decoder(ABC):
    rope_switch: int | None
    scope = "model"  # What the names of its layers and its last norm start with.
    has_windows = False  # Whether transformers' model of this family reads `sliding_window`.

    def __init__(self, config: PreTrainedConfig, weights: Weights) -> None:
        require(config, hidden_act="silu", is_causal=True)
        self.config = config
        self.context_length: int = config.max_position_embeddings
        indices = range(config.num_hidden_layers)
        if not self.has_windows and any(map(self._window, indices)):
            raise Unsupported(f"a sliding_window of {config.sliding_window} tokens")
        self._caches = LayerCaches([self._cache(weights, index) for index in indices])
        self.cache_layouts, self.state_layout = self._caches.layouts, self._caches.state_layout

        self._has_head = weights.shard.rank == 0
        self._has_own_head = self._has_head and not config.tie_word_embeddings
        head = "lm_head" if self._has_own_head else "model.embed_tokens"
        self.head_slice = WeightSlice(f"{head}.weight", (config.vocab_size, config.hidden_size))
        self.tables = self._tables(weights)
        self._layers = [self._layer(weights, index) for index in indices]
        self._final_norm = self._norm(weights, f"{self.scope}.norm", config.hidden_size)

    @abstractmethod
    def _cache(self, weights: Weights, index: int) -> CacheLayout | StateLayout | None:
        """What that layer caches."""

    @abstractmethod
    def _layer(self, weights: Weights, index: int) -> Layer: ...

    def with_head(self, head: Matrix) -> Self:
        """A model that shares every other weight with this one."""
        model = copy.copy(self)
        model.tables = Tables(self.tables.embedding, head)
        return model

    def forward(self, ops: Ops[Rows], taps: Taps) -> Rows:
        x = run_layers(ops, self._embed(ops), self._layers, self._final_norm, self.config.rms_norm_eps, taps)
        return self._logits(ops, x) if self._has_head else x

    def _tables(self, weights: Weights) -> Tables:
        embedding = weights.matrix(
            WeightSlice("model.embed_tokens.weight", self.head_slice.size), role=WeightRole.TABLE
        )
        head = weights.matrix(self.head_slice, role=WeightRole.TABLE) if self._has_own_head else embedding
        return Tables(embedding, head)

    def _prefix(self, index: int) -> str:
        return f"{self.scope}.layers.{index}"

    def _embed(self, ops: Ops[Rows]) -> Rows:
        return ops.embed(self.tables.embedding)

    def _logits(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.logits(x, self.tables.head)

    def _norm(self, weights: Weights, name: str, width: int) -> Tensor:
        return weights.norm(name, width)

    def _window(self, index: int) -> int:
        """The positions that a layer attends to, or 0 for all."""
        window, kinds = (
            getattr(self.config, "sliding_window", None),
            getattr(self.config, "layer_types", None),
        )
        kind = kinds[index] if kinds else SLIDING
        if kind not in (FULL, SLIDING):
            raise Unsupported(f"the layer type {kind!r}")
        if kind == FULL or not window or window >= self.context_length:
            return 0
        if window < 2:
            raise Unsupported(f"a sliding_window of {window} tokens")
        return int(window)
