"""A small model with the target's tokenizer, as a drafter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from draftline_engine.batch import Span, work_of
from draftline_engine.cache.table import BlockTable
from draftline_engine.costs import Work
from draftline_engine.paged_model import PagedModel
from draftline_engine.speculation.draft import Draft
from draftline_engine.state import RequestState
from draftline_engine.tree import MAX_NODES, ROOT, Tree
from draftline_kernels.draw import NO_TOKEN

RANKS = 3

# A request this close behind is only catching up on the last accepted run, which is never put off.
ACCEPTED_RUN = 32


@dataclass(slots=True)
class _Computed:
    """The nodes that the model has run in this step, in the order of their slots."""

    tree: Tree
    candidates: list[int] = field(default_factory=lambda: [ROOT])  # Each one's number in the draft.


class DraftModel:
    """Has its own pool, and declines when that is full."""

    name = "model"

    def __init__(self, model: PagedModel, catch_up_budget: int) -> None:
        self.model = model
        self._catch_up_budget = catch_up_budget
        self._tables: dict[RequestState, BlockTable] = {}
        self._computed: dict[RequestState, _Computed] = {}

    def backlog(self, request: RequestState) -> int:
        table = self._tables.get(request) or self._new_table(request)
        return len(request.tokens) - 1 - (table.length or table.find_prefix(request.tokens).length)

    def expand(self, wanted: Mapping[Draft, Sequence[int]]) -> Work:
        spans, budget = {}, self._catch_up_budget
        for draft, nodes in wanted.items():
            span = self._plan(draft, nodes, budget)
            if span is None or not span.tree:
                draft.decline(self.name)
            if span:
                spans[draft] = span
                budget -= len(span.tokens) if len(span.tokens) > ACCEPTED_RUN or not span.tree else 0
        if spans:
            work = work_of(spans.values())
            self._run(spans)
            return work
        return Work()

    def settle(self, request: RequestState) -> None:
        """Keep the slots of the nodes that came true, so that they are not computed again."""
        if computed := self._computed.pop(request, None):
            table, tree = self._tables[request], computed.tree
            # The newest token is left out: its logits are needed.
            following = [*request.tokens[table.length + 1 : -1], *[NO_TOKEN] * (1 + tree.depth)]
            path = tree.walk([following[depth] for depth in tree.depths])
            table.keep_path(table.length, path)
            table.commit(request.tokens, min(table.length + len(path), len(request.tokens) - 1))

    def release(self, request: RequestState) -> None:
        self._computed.pop(request, None)
        if table := self._tables.pop(request, None):
            table.release()

    def _new_table(self, request: RequestState) -> BlockTable:
        return BlockTable(self.model.pool, request.request.cache_salt)

    def _plan(self, draft: Draft, nodes: Sequence[int], budget: int) -> Span | None:
        """A draft's rows in this pass, with their slots reserved."""
        request = draft.request
        is_first = request not in self._computed
        if is_first:
            unseen = self._unseen(draft, budget)
            if unseen is None:
                return None
        else:
            unseen = []
        table = self._tables[request]
        if table.length + len(unseen) < len(request.tokens) - 1:
            draft.is_waiting = True
            return Span(table, unseen) if unseen else None

        computed = self._computed.setdefault(request, _Computed(Tree(request.tokens[-1])))
        first_node = 0 if is_first else len(computed.tree)
        room = min(MAX_NODES, table.reach - len(request.tokens) + 1)
        for node in sorted(set(nodes) - {ROOT}):
            parent, position = draft.tree.parents[node], len(request.tokens) - 1 + draft.tree.depths[node]
            if (
                parent in computed.candidates
                and len(computed.tree) < room
                and position < self.model.context_length
            ):
                computed.tree.add(computed.candidates.index(parent), draft.tree.tokens[node])
                computed.candidates.append(node)
            else:
                draft.offer(self.name, node, {})
        span = Span(table, unseen, computed.tree, first_node)
        table.reserve(span.end)
        return span if span.nodes else None

    def _unseen(self, draft: Draft, budget: int) -> Sequence[int] | None:
        """The committed tokens to compute now, with slots reserved. `None` if the request does not fit."""
        request, tokens = draft.request, draft.request.tokens
        table = self._tables.get(request) or self._tables.setdefault(request, self._new_table(request))
        fits = len(tokens) <= self.model.context_length
        if fits and not table.blocks:
            # An empty table starts only when it can compute: by then others may have cached its prefix.
            if budget <= 0:
                draft.is_waiting = True
                return None
            prefix = table.find_prefix(tokens)
            if fits := table.could_hold(prefix, len(tokens)):
                table.start_from(prefix)
        behind = len(tokens) - 1 - table.length
        count = behind if behind <= ACCEPTED_RUN else min(behind, max(0, budget))
        if fits and table.reserve(table.length + count + (count == behind)):
            return tokens[table.length : table.length + count]
        self.release(request)
        return None

    def _run(self, spans: Mapping[Draft, Span]) -> None:
        logits = self.model.forward(list(spans.values()))
        draws = [
            draw
            for draft, span in spans.items()
            if span.tree
            for draw in draft.request.sampler.draws(span.tree, span.nodes)
        ]
        rankings = zip(*self.model.backend.sample(logits, draws, RANKS), strict=True)
        for draft, span in spans.items():
            if span.tokens:
                span.table.advance(draft.request.tokens, span.root_offset)
            for node in span.nodes:
                confidences = dict(zip(*next(rankings), strict=True))
                confidences.pop(NO_TOKEN, None)
                draft.offer(self.name, self._computed[draft.request].candidates[node], confidences)
