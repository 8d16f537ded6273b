"""What drafters have in common that read the target's hidden states: MTP layers and EAGLE-3 heads."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor

from draftline_engine.kv_cache.block_table import BlockTable
from draftline_engine.runner.forward_batch import Span
from draftline_engine.runner.hidden_states import HiddenStateCache, StateBuffers
from draftline_engine.runner.model_runner import ModelRunner
from draftline_engine.scheduling.request_state import RequestState
from draftline_engine.speculation.drafters.draft_model import DraftModel, DraftPass
from draftline_engine.tree import ROOT


class HiddenStateDrafter(DraftModel):
    """Its row `i` takes token `i + 1` and the target's states at token `i`. As it stands, it runs MTP layers.

    Below the root the target has no states yet, so a node takes the model's own state at its parent.
    """

    follows_target = True
    needs_parent_first = True

    def __init__(
        self, model: ModelRunner, prefill_budget: int, target_states: HiddenStateCache, buffers: StateBuffers
    ) -> None:
        """The model has been built with the taps of `buffers`."""
        super().__init__(model, prefill_budget)
        self._target_states = target_states
        self._buffers = buffers
        self._shifted: dict[RequestState, list[int]] = {}
        # The model's own states at this step's nodes, and where each request's lie among them.
        self._own_states = buffers.outputs.rows(0)
        self._own_rows: defaultdict[RequestState, list[int]] = defaultdict(list)

    def settle(self, state: RequestState) -> None:
        super().settle(state)
        self._own_rows.pop(state, None)

    def release(self, state: RequestState) -> None:
        super().release(state)
        self._shifted.pop(state, None)
        self._own_rows.pop(state, None)

    def _input_from_target(self, states: Tensor) -> Tensor:
        return states

    def _input_from_parent(self, state: Tensor) -> Tensor:
        return state

    def _read(self, state: RequestState) -> Sequence[int]:
        shifted = self._shifted.setdefault(state, [])
        shifted += state.tokens[len(shifted) + 1 :]
        return shifted

    def _new_table(self, state: RequestState) -> BlockTable:
        # Every state depends on the first token, which is in no row.
        return self.model.new_table(f"{state.tokens[0]} {state.request.cache_salt}")

    def _unseen(self, state: RequestState, budget: int) -> Sequence[int] | None:
        return super()._unseen(state, budget) if state.num_uncomputed_tokens == 1 else None

    def _forward(self, spans: Mapping[RequestState, Span], device_tokens: Any = None) -> Tensor:
        if not self._own_rows:
            self._own_states = self._own_states[:0]
        self._fill_inputs(spans)
        logits = super()._forward(spans, device_tokens)
        rows = count(len(self._own_states))
        self._own_states = torch.cat([self._own_states, self._buffers.outputs.rows(len(logits))])
        for state, span in spans.items():
            if span.tree:
                self._own_rows[state] += islice(rows, len(span.nodes))
        return logits

    def _fill_inputs(self, spans: Mapping[RequestState, Span]) -> None:
        slots: dict[int, int] = {}  # By row, for those that take the target's states.
        parents: dict[int, int] = {}  # And for those that take the model's own.
        for state, span in spans.items():
            for offset in range(span.table.num_computed_tokens, span.root_offset + (ROOT in span.nodes)):
                slots[len(slots) + len(parents)] = state.table.pool.holder_of(state.table.slot(offset))
            for parent in span.tree.parents[max(1, span.first_node) :] if span.tree else ():
                parents[len(slots) + len(parents)] = self._own_rows[state][parent]
        inputs, indices = self._buffers.inputs.rows(len(slots) + len(parents)), self.model.backend.indices
        if slots:
            states = self._target_states.read(list(slots.values())).float()
            inputs[indices(list(slots))] = self._input_from_target(states)
        if parents:
            inputs[indices(list(parents))] = self._input_from_parent(
                self._own_states[indices([*parents.values()])]
            )

    def _true_path(self, draft_pass: DraftPass, following: Sequence[int]) -> Sequence[int]:
        """The other nodes are computed again, from the target's states."""
        return [ROOT]
