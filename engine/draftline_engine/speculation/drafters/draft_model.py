"""A small model with the target's tokenizer, as a drafter. The other model drafters build on it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from draftline_engine.kv_cache.block_table import BlockTable
from draftline_engine.kv_cache.prefix_index import common_length
from draftline_engine.limits import MAX_LOOKAHEAD
from draftline_engine.runner.forward_batch import Span, work_of
from draftline_engine.runner.model_runner import ModelRunner
from draftline_engine.runner.work import Work
from draftline_engine.scheduling.request_state import RequestState
from draftline_engine.speculation.arrays import Ints
from draftline_engine.speculation.calibration import MODEL
from draftline_engine.speculation.draft import Chains, DraftBatch, Guesses
from draftline_engine.speculation.drafter import Drafter
from draftline_engine.speculation.partial_vocabulary import FrequentHead
from draftline_engine.tree import ROOT, Tree
from draftline_kernels import Draw
from draftline_kernels.draw import NO_TOKEN
from draftline_kernels.pending import PendingRanking

if TYPE_CHECKING:
    from torch import Tensor

TOP_N = 3  # Guesses after each node.

# A backlog of up to this many tokens is the last accepted run. It is computed whatever the budget.
ACCEPTED_RUN = 32

# By depth: chains whose tokens are still on the device. Penalties therefore miss those tokens.
BLANK_CHAINS = [Tree.chain([0] * (1 + depth)) for depth in range(MAX_LOOKAHEAD)]


@dataclass(slots=True)
class DraftPass:
    """The nodes that the model runs in this step, in the order of their slots."""

    tree: Tree
    max_depth: int
    max_nodes: int = 0  # Limited by the free slots.
    places: dict[int, int] = field(default_factory=dict)  # Where each node of the draft lies in `tree`.
    asked: list[int] = field(default_factory=list)  # The draft's nodes that this pass answers for.
    guesses: list[dict[int, float]] = field(default_factory=list)  # After each node of `tree` that has run.
    chain: Sequence[int] = ()  # The tokens that ran below the root, if they ran in place of a tree.

    def add(self, parent: int, token: int) -> int | None:
        """The parent's child that holds the token, which is added if the limits allow."""
        if len(self.tree) < self.max_nodes and self.tree.depths[parent] < self.max_depth:
            return self.tree.add(parent, token)
        return self.tree.child(parent, token)


class DraftModel(Drafter):
    """Has its own KV cache, and declines a draft when that is full."""

    name = MODEL
    runs_model = True

    def __init__(self, model: ModelRunner, prefill_budget: int, frequent: FrequentHead | None = None) -> None:
        self.model = model
        self.drafts_chains = model.backend.is_asynchronous
        self._frequent = frequent
        self._prefill_budget = prefill_budget
        self._tables: dict[RequestState, BlockTable] = {}
        self._passes: dict[RequestState, DraftPass] = {}

    def backlog(self, state: RequestState) -> int:
        table, tokens = self._tables.get(state) or self._new_table(state), self._read(state)
        return max(0, len(tokens) - 1 - (table.num_computed_tokens or table.find_prefix(tokens).length))

    def guess(self, drafts: DraftBatch, nodes: Ints) -> Guesses:
        spans = self._plan_all(drafts, nodes)
        work = work_of(spans.values())
        if running := {state: span for state, span in spans.items() if span.tokens or span.nodes}:
            self._run(running)
        asked = [node for state, span in spans.items() if span.tree for node in self._passes[state].asked]
        return Guesses.of(self._entries(drafts, asked))._replace(work=work)

    def guess_chains(self, drafts: DraftBatch, roots: Ints, depth: int) -> Chains:
        """Each pass takes its tokens from the one before on the device, so the host waits only at the end."""
        planned = self._plan_all(drafts, roots)
        lengths = {
            state: self._reserve_chain(drafts, state, depth) for state, span in planned.items() if span.tree
        }
        # Longest first, so that each pass has the first rows of the one before.
        states = sorted(lengths, key=lengths.__getitem__, reverse=True)
        spans = {state: planned[state] for state in states} | planned
        rankings: list[PendingRanking] = []
        works = []
        while spans:
            tokens = rankings[-1].best[: len(spans)] if rankings else None
            logits = self._forward(spans, tokens)
            works.append(work_of(spans.values()))
            rankings.append(self.model.backend.start_sampling(logits, _draws(spans), TOP_N))
            self._advance(spans)
            passes = len(rankings)
            going = (state for state in states if lengths[state] > passes)
            spans = {state: Span(self._tables[state], (), BLANK_CHAINS[passes], passes) for state in going}

        size = len(states), max(1, len(rankings)), TOP_N
        token_ids, confidences = np.full(size, NO_TOKEN), np.zeros(size)
        for place, ranking in enumerate(rankings):
            ids, values = ranking.result()
            token_ids[: len(ids), place], confidences[: len(ids), place] = ids, values
        for state, firsts in zip(states, token_ids[:, :, 0].tolist(), strict=True):
            draft_pass = self._passes[state]
            draft_pass.chain, draft_pass.guesses = firsts[: lengths[state] - 1], [{}]
        answered = np.array([self._passes[state].asked[0] for state in states], np.int64)
        return Chains(answered, token_ids, confidences, Work.mean(works))

    def settle(self, state: RequestState) -> None:
        """Keep the slots of the nodes that came true, so that they are not computed again."""
        if draft_pass := self._passes.pop(state, None):
            table, tokens = self._tables[state], self._read(state)
            # The newest token is left out: its logits are needed.
            path = self._true_path(draft_pass, tokens[table.num_computed_tokens + 1 : -1])
            table.keep_path(table.num_computed_tokens, path)
            table.commit(tokens, min(table.num_computed_tokens + len(path), len(tokens) - 1))

    def release(self, state: RequestState) -> None:
        self._drop_table(state)

    # Subclasses override the next seven methods, and `_unseen`.

    def _read(self, state: RequestState) -> Sequence[int]:
        """The model's tokens, up to the root of its tree. The list only ever grows."""
        return state.tokens

    def _new_table(self, state: RequestState) -> BlockTable:
        return self.model.new_table(state.request.cache_salt)

    def _place(self, drafts: DraftBatch, node: int, draft_pass: DraftPass) -> int | None:
        """Add what the model must run to say what follows a node of the draft."""
        if not drafts.depths[node]:
            return ROOT
        parent = draft_pass.places.get(int(drafts.parents[node]))
        return None if parent is None else draft_pass.add(parent, int(drafts.tokens[node]))

    def _forward(self, spans: Mapping[RequestState, Span], device_tokens: Any = None) -> Tensor:
        if self._frequent and self._frequent.suits(state.tokens for state in spans):
            logits = self._frequent.model.forward(list(spans.values()), device_tokens)
            return self._frequent.vocabulary.widen(logits)
        return self.model.forward(list(spans.values()), device_tokens)

    def _guess_after_rows(self, spans: Mapping[RequestState, Span], logits: Tensor) -> list[dict[int, float]]:
        return self._best_tokens(logits, _draws(spans), TOP_N)

    def _entries(self, drafts: DraftBatch, asked: Sequence[int]) -> Iterator[tuple[int, int, float]]:
        for node in asked:
            draft_pass = self._passes[drafts.state_at(node)]
            yield from ((node, *guess) for guess in draft_pass.guesses[draft_pass.places[node]].items())

    def _true_path(self, draft_pass: DraftPass, following: Sequence[int]) -> Sequence[int]:
        if len(tree := draft_pass.tree) == 1:
            return range(1 + common_length(draft_pass.chain, following))
        return tree.walk([following[depth] if depth < len(following) else NO_TOKEN for depth in tree.depths])

    def _run(self, spans: Mapping[RequestState, Span]) -> None:
        guesses = iter(self._guess_after_rows(spans, self._forward(spans)))
        for state, span in spans.items():
            if span.tree:
                self._passes[state].guesses += islice(guesses, len(span.nodes))
        self._advance(spans)

    def _advance(self, spans: Mapping[RequestState, Span]) -> None:
        for state, span in spans.items():
            if span.tokens:
                span.table.advance(self._read(state), span.root_offset)

    def _reserve_chain(self, drafts: DraftBatch, state: RequestState, depth: int) -> int:
        """Returns how many of its nodes will run, the root included."""
        if state.guide:
            return 1
        table, draft_pass = self._tables[state], self._passes[state]
        root = len(self._read(state)) - 1
        wanted = min(depth, int(drafts.max_depths[draft_pass.asked[0]]), 1 + draft_pass.max_depth)
        table.reserve_tree(root, length := min(wanted, table.max_nodes(root)))
        return length

    def _best_tokens(self, logits: Tensor, draws: Sequence[Draw], top_n: int) -> list[dict[int, float]]:
        """For each row, the model's confidence in its best tokens."""
        ranking = self.model.backend.sample(logits, draws, top_n)
        rows = (zip(*row, strict=True) for row in zip(*ranking, strict=True))
        return [{token: confidence for token, confidence in row if token != NO_TOKEN} for row in rows]

    def _plan_all(self, drafts: DraftBatch, nodes: Ints) -> dict[RequestState, Span]:
        spans, budget = {}, self._prefill_budget
        for draft, own in drafts.by_draft(nodes).items():
            span = self._plan(drafts, draft, own, budget)
            drafts.is_declined[draft] = span is None or not span.tree
            if span:
                spans[drafts.states[draft]] = span
                budget -= len(span.tokens) if len(span.tokens) > ACCEPTED_RUN or not span.tree else 0
        return spans

    def _plan(self, drafts: DraftBatch, draft: int, nodes: Sequence[int], budget: int) -> Span | None:
        """A draft's rows in this pass, with their slots reserved."""
        state = drafts.states[draft]
        tokens, is_first = self._read(state), state not in self._passes
        unseen = self._unseen(state, budget) if is_first else []
        if unseen is None:
            return None
        table = self._tables[state]
        if not table.blocks or table.num_computed_tokens + len(unseen) < len(tokens) - 1:
            drafts.is_waiting[draft] = True
            return Span(table, unseen) if unseen else None

        if is_first:
            max_depth = min(self.model.context_length, table.max_tokens) - len(tokens)
            self._passes[state] = DraftPass(Tree(tokens[-1]), max_depth)
        draft_pass = self._passes[state]
        first_node = 0 if is_first else len(draft_pass.tree)
        draft_pass.max_nodes, draft_pass.asked = table.max_nodes(len(tokens) - 1), []
        for node in nodes:
            if (place := self._place(drafts, node, draft_pass)) is not None:
                draft_pass.places[node] = place
                draft_pass.asked.append(node)
        span = Span(table, unseen, draft_pass.tree, first_node)
        table.reserve_tree(span.root_offset, len(draft_pass.tree))
        return span if span.nodes or draft_pass.asked else None

    def _unseen(self, state: RequestState, budget: int) -> Sequence[int] | None:
        """The committed tokens to compute now, with slots reserved. `None` if the request does not fit."""
        tokens = self._read(state)
        table = self._tables.get(state) or self._tables.setdefault(state, self._new_table(state))
        if len(tokens) > table.max_tokens:
            table.release()
        fits = 0 < len(tokens) <= self.model.context_length
        if fits and not table.blocks:
            # Look the prefix up only once there is budget: by then others may have cached more of it.
            if budget <= 0:
                return []
            prefix = table.find_prefix(tokens)
            if fits := table.could_hold(prefix, len(tokens)):
                table.start_from(prefix)
        behind = len(tokens) - 1 - table.num_computed_tokens
        count = behind if behind <= ACCEPTED_RUN else min(behind, max(0, budget))
        root_slots = 1 if count == behind else 0  # The root runs only once the model has caught up.
        if fits and table.reserve(table.num_computed_tokens + count + root_slots):
            return tokens[table.num_computed_tokens : table.num_computed_tokens + count]
        self._drop_table(state)
        return None

    def _drop_table(self, state: RequestState) -> None:
        self._passes.pop(state, None)
        if table := self._tables.pop(state, None):
            table.release()


def _draws(spans: Mapping[RequestState, Span]) -> list[Draw]:
    return [state.draw(span.tree, node) for state, span in spans.items() if span.tree for node in span.nodes]
