"""Runs one model over its KV cache. The target has a runner, and so has each draft model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from draftline_engine.kv_cache.block_pool import BlockPool
from draftline_engine.kv_cache.block_table import BlockTable
from draftline_engine.kv_cache.recurrent_table import RecurrentTable
from draftline_engine.kv_cache.windowed_table import WindowedTable
from draftline_engine.models.model import Model, Taps
from draftline_engine.runner.forward_batch import ForwardBatch, SlotCopies, Span, build_step
from draftline_kernels import Backend, Cache
from draftline_kernels.recurrent import StateCache

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor


BatchHook = Callable[[ForwardBatch], None]


class ModelRunner:
    def __init__(
        self,
        model: Model,
        backend: Backend,
        vocabulary_size: int,
        pool: BlockPool,
        taps: Taps | None = None,
        before_forward: BatchHook = lambda batch: None,
        after_forward: BatchHook = lambda batch: None,
        kv_caches: Sequence[Cache] = (),
        states: StateCache | None = None,
    ) -> None:
        self.backend = backend
        self.context_length = model.context_length
        self.vocabulary_size = vocabulary_size
        self.pool = pool
        self._before_forward = before_forward
        self._after_forward = after_forward
        self._kv_caches = kv_caches or [
            backend.cache(layout, each.size, each.block_size)
            for layout, each in zip(model.cache_layouts, pool.with_window_pool, strict=True)
        ]
        if pool.states and model.state_layout and not states:
            states = backend.state_cache(model.state_layout, pool.states.size, pool.states.entries)
        self.states = states
        # A backend with no recurrent layers need not know the last argument.
        caches = [self._kv_caches[0], None, states] if states else self._kv_caches
        self._run = backend.compile(lambda ops: model.forward(ops, taps or {}), *caches)

    def sibling(self, model: Model, backend: Backend, vocabulary_size: int) -> ModelRunner:
        """A runner on the same KV cache, for a model that computes nearly the same keys and values."""
        return ModelRunner(
            model, backend, vocabulary_size, self.pool, kv_caches=self._kv_caches, states=self.states
        )

    def new_table(self, salt: str, is_scratch: bool = False) -> BlockTable:
        """An empty block table. It shares cached blocks only with tables that have the same salt."""
        return new_table(self.pool, salt, is_scratch)

    def forward(self, spans: Sequence[Span], device_tokens: Any = None) -> Tensor:
        """The logits after each span's nodes, in order. They last until the next call.

        On an asynchronous backend, the rows' tokens may come from a `PendingRanking` in place of the spans.
        """
        batch = ForwardBatch(self.take_copies(), build_step(spans, device_tokens))
        self._before_forward(batch)
        logits = self.execute(batch)
        self._after_forward(batch)
        self.pool.index.sort()  # Now, while an asynchronous device is busy.
        # Checkpoints pad their vocabulary with ids that are no token.
        return logits[:, : self.vocabulary_size]

    def execute(self, batch: ForwardBatch) -> Tensor:
        self.copy_slots(batch.copies)
        return self._run(batch.step)

    def take_copies(self) -> SlotCopies:
        """Those that the pools have queued. They must be made before the KV cache is next used."""
        copies = SlotCopies(*(slots for pool in self.pool.with_window_pool for slots in pool.take_copies()))
        return copies._replace(state_updates=self.pool.states.take_updates()) if self.pool.states else copies

    def copy_slots(self, copies: SlotCopies) -> None:
        if copies.sources:
            self._kv_caches[0].copy_slots(copies.sources, copies.destinations)
        if copies.window_sources:
            self._kv_caches[1].copy_slots(copies.window_sources, copies.window_destinations)
        if self.states and copies.state_updates:
            self.states.update(copies.state_updates)

    def read_block(self, blocks: Sequence[int]) -> NDArray[np.uint8]:
        """This rank's keys and values for one block of tokens, which lies in one block of each pool."""
        parts = zip(self._kv_caches, blocks, strict=True)
        return np.concatenate([cache.read_block(block) for cache, block in parts])

    def write_block(self, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        parts = np.split(data, [self._first_cache_bytes])
        for cache, block, part in zip(self._kv_caches, blocks, parts, strict=False):
            cache.write_block(block, part)

    def read_state(self, state: int) -> NDArray[np.uint8]:
        """This rank's part of a hybrid model's recurrent state."""
        return cast(StateCache, self.states).read_state(state)

    def write_state(self, state: int, data: NDArray[np.uint8]) -> None:
        cast(StateCache, self.states).write_state(state, data)

    @cached_property
    def _first_cache_bytes(self) -> int:
        return len(self._kv_caches[0].read_block(0))


def new_table(pool: BlockPool, salt: str, is_scratch: bool = False) -> BlockTable:
    if pool.window:
        return WindowedTable(pool, pool.window, salt, is_scratch)
    if pool.states:
        return RecurrentTable(pool, pool.states, salt, is_scratch)
    return BlockTable(pool, salt)
