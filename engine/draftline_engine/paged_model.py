"""A model with its cache: what the target and a draft model both are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from draftline_engine.batch import Span, build_step
from draftline_engine.cache.pool import BlockPool
from draftline_kernels import Backend, CacheLayout, Ops, Rows

if TYPE_CHECKING:
    from torch import Tensor


class Model(Protocol):
    @property
    def cache_layout(self) -> CacheLayout: ...

    @property
    def context_length(self) -> int: ...

    def forward(self, ops: Ops[Rows]) -> Rows:
        """The logits of the step's output rows."""


class PagedModel:
    def __init__(
        self, model: Model, backend: Backend, vocabulary_size: int, blocks: int, block_size: int
    ) -> None:
        self.backend = backend
        self.context_length = model.context_length
        self.vocabulary_size = vocabulary_size
        self.pool = BlockPool(blocks, block_size)
        self._cache = backend.cache(model.cache_layout, blocks, block_size)
        self._run = backend.compile(model.forward, self._cache)

    def forward(self, spans: Sequence[Span]) -> Tensor:
        """The logits after each span's nodes, in order. They last until the next call."""
        sources, destinations = self.pool.take_copies()
        if sources:
            self._cache.copy_slots(sources, destinations)
        # Checkpoints pad their vocabulary with ids that are no token.
        return self._run(build_step(spans))[:, : self.vocabulary_size]
