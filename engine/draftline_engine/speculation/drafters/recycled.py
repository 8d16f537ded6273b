"""Keeps the target's likeliest successors from every row of logits, those of rejected nodes too.

After Token Recycling (arXiv 2408.08696). A request finds only what was learnt under its own salt.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from draftline_engine.runner.forward_batch import Span
from draftline_engine.scheduling.request_state import RequestState
from draftline_engine.speculation.arrays import Ints
from draftline_engine.speculation.contexts import contexts_of
from draftline_engine.speculation.draft import NO_GUESSES, DraftBatch, Guesses
from draftline_engine.speculation.drafter import Drafter
from draftline_engine.speculation.successors import KEY_LENGTH, Successors, SuccessorTable
from draftline_kernels import Backend
from draftline_kernels.pending import Later

if TYPE_CHECKING:
    from torch import Tensor

CAPACITY = 2**17  # Entries, for all salts together.
MEMORY = 4  # Rows. It is short, so that an entry follows the request at hand.


class RecycledLogits(Drafter):
    name = "recycled"
    yields_to_model = True

    def __init__(self, backend: Backend) -> None:
        self.table = SuccessorTable(CAPACITY, MEMORY)
        self._backend = backend
        self._unlearnt: list[tuple[Ints, Ints, Later[Successors]]] = []

    def guess(self, drafts: DraftBatch, nodes: Ints) -> Guesses:
        if drafts.is_shown:
            return NO_GUESSES
        return self.table.guess(nodes, drafts.contexts[nodes], _scopes(drafts.states)[drafts.owners[nodes]])

    def observe(self, spans: Mapping[RequestState, Span], logits: Tensor) -> None:
        """From an asynchronous backend it learns a step late, while the device is busy with the next one."""
        self._learn()
        # In the order of the logits: every tree's nodes, and then every span's scored tokens.
        rows = [(state, text) for state, span in spans.items() for text in _texts_at_nodes(state, span)]
        rows += [(state, text) for state, span in spans.items() for text in _texts_at_scored(state, span)]
        if rows:
            states, texts = zip(*rows, strict=True)
            successors = Successors.of(logits, self._backend)
            self._unlearnt.append((contexts_of(texts, KEY_LENGTH), _scopes(states), successors))
        if not self._backend.is_asynchronous:
            self._learn()

    def _learn(self) -> None:
        while self._unlearnt:
            contexts, scopes, successors = self._unlearnt.pop()
            self.table.learn(contexts, scopes, successors())


def _scopes(states: Iterable[RequestState]) -> Ints:
    return np.array([hash(state.request.cache_salt) for state in states], np.int64)


def _texts_at_nodes(state: RequestState, span: Span) -> list[list[int]]:
    if not span.tree:
        return []
    texts = [state.tokens[-KEY_LENGTH:]]
    for parent, token in zip(span.tree.parents[1:], span.tree.tokens[1:], strict=True):
        texts.append([*texts[parent], token])
    return texts


def _texts_at_scored(state: RequestState, span: Span) -> list[list[int]]:
    ends = range(span.root_offset - span.scored + 1, span.root_offset + 1)
    return [state.tokens[max(0, end - KEY_LENGTH) : end] for end in ends]
