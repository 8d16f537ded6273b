"""A small model with the target's tokenizer, as a drafter."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from draftline_engine.batch import Span
from draftline_engine.cache.table import BlockTable
from draftline_engine.paged_model import PagedModel
from draftline_engine.speculation.drafter import DraftOrder
from draftline_engine.speculation.growth import RANKS, Growth
from draftline_engine.tree import Tree

# A request this close behind is only catching up on the last accepted run, which is never put off.
ACCEPTED_RUN = 32


@dataclass(slots=True)
class _Draft:
    order: DraftOrder
    table: BlockTable
    unseen: Sequence[int]  # Committed tokens before the root, to compute in the first pass.
    growth: Growth | None  # None while there are more of those than the budget allows.

    def span(self) -> Span:
        if self.growth is None:
            return Span(self.table, self.unseen)
        return Span(self.table, self.unseen, self.growth.fed, self.growth.first_unfed)


class DraftModel:
    """Has its own pool, and abstains when that is full."""

    def __init__(self, model: PagedModel, catch_up_budget: int) -> None:
        self.model = model
        self._catch_up_budget = catch_up_budget
        self._tables: dict[Hashable, BlockTable] = {}

    def propose(self, orders: Sequence[DraftOrder]) -> list[Tree | None]:
        drafts = self._plan(orders)
        growing = [draft for draft in drafts.values() if draft.unseen or draft.growth]
        while growing:
            self._run(growing)
            growing = [
                d for d in growing if d.growth and not d.growth.is_done and d.table.reserve(d.span().end)
            ]

        trees: list[Tree | None] = []
        for order in orders:
            if (draft := drafts.get(order.request_id)) is None:
                trees.append(Tree(order.tokens[-1]))
            elif draft.growth is None:
                trees.append(None)
            else:
                draft.table.commit(order.tokens, len(order.tokens))
                trees.append(draft.growth.tree())
        return trees

    def release(self, request_id: Hashable) -> None:
        if table := self._tables.pop(request_id, None):
            table.release()

    def _plan(self, orders: Sequence[DraftOrder]) -> dict[Hashable, _Draft]:
        """The first pass's work, with its slots reserved. An order that cannot be served is left out."""
        drafts: dict[Hashable, _Draft] = {}
        budget = self._catch_up_budget
        for order in orders:
            tokens = order.tokens
            depth = min(order.depth, self.model.context_length - len(tokens) + 1)
            table = self._table_for(order, may_start=budget > 0) if depth > 0 else None
            if table is None:
                self.release(order.request_id)
                continue
            behind = len(tokens) - 1 - table.length
            count = behind if behind <= ACCEPTED_RUN and table.blocks else min(behind, budget)
            budget -= min(count, budget) if behind > ACCEPTED_RUN else 0
            growth = Growth(tokens[-1], depth) if count == behind else None
            draft = _Draft(order, table, tokens[table.length : table.length + count], growth)
            if table.reserve(draft.span().end):
                drafts[order.request_id] = draft
            else:
                self.release(order.request_id)
        return drafts

    def _table_for(self, order: DraftOrder, may_start: bool) -> BlockTable | None:
        table = self._tables.setdefault(order.request_id, BlockTable(self.model.pool, order.cache_salt))
        # An empty table starts only when it can compute: by then others may have cached its prefix.
        if not table.blocks and may_start:
            prefix = table.find_prefix(order.tokens)
            if not table.could_hold(prefix, len(order.tokens)):
                return None
            table.start_from(prefix)
        return table

    def _run(self, drafts: Sequence[_Draft]) -> None:
        """One pass of the model: catch up, and rank the children of each tree's newest nodes."""
        spans = [draft.span() for draft in drafts]
        logits = self.model.forward(spans)
        draws = [
            draw
            for draft, span in zip(drafts, spans, strict=True)
            if span.tree
            for draw in draft.order.sampler.draws(span.tree, span.nodes)
        ]
        token_ids, confidences = self.model.backend.sample(logits, draws, RANKS)
        row = 0
        for draft, span in zip(drafts, spans, strict=True):
            rows = slice(row, row := row + len(span.nodes))
            if draft.unseen:
                draft.table.advance(draft.order.tokens, span.root_offset)
                draft.unseen = ()
            if draft.growth:
                draft.growth.extend(token_ids[rows], confidences[rows])
