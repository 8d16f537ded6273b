"""The interface of a drafter. Nothing that a drafter does can change a request's tokens."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from draftline_engine.runner.forward_batch import Span
from draftline_engine.runner.work import Work
from draftline_engine.scheduling.request_state import RequestState
from draftline_engine.speculation.arrays import Ints
from draftline_engine.speculation.draft import OF_MODEL, Chains, DraftBatch, Guesses

if TYPE_CHECKING:
    from torch import Tensor


class Drafter(ABC):
    """One that runs no model is a lookup: it takes microseconds for a node."""

    name: str  # In the metrics, and in the calibration's weights.
    runs_model = False
    yields_to_model = False  # Trees of a fixed depth, and proposals, use it only where there is no model.
    follows_target = False  # It reads what the target has computed, so it can make no proposal.
    needs_parent_first = False  # It cannot be asked about a node in the same pass as about its parent.
    drafts_chains = False  # It has `guess_chains`, and each call makes the host wait for a device.

    @abstractmethod
    def guess(self, drafts: DraftBatch, nodes: Ints) -> Guesses:
        """What may follow each node. A node comes with or after its parent, and only once in a step."""

    def guess_chains(self, drafts: DraftBatch, roots: Ints, depth: int) -> Chains:
        """As `guess`, and on along each root's first guesses, in up to `depth` passes."""
        raise NotImplementedError

    def applies_to(self, drafts: DraftBatch) -> bool:
        """False if it is sure to have no guess for any of them."""
        return True

    def backlog(self, state: RequestState) -> int:
        """Committed tokens that its model would have to compute before its first guess."""
        return 0

    def observe(self, spans: Mapping[RequestState, Span], logits: Tensor) -> None:  # noqa: B027
        """The target has computed these spans, whose tokens are not yet committed."""

    def settle(self, state: RequestState) -> None:  # noqa: B027
        """For a model: the step in which the request had a draft is over, and its tokens are committed."""

    def release(self, state: RequestState) -> None:  # noqa: B027
        """Forget a request that has ended or was preempted, if it is known."""


class DrafterGroup:
    """Drafters that are asked together: all the lookups, or the draft model."""

    def __init__(self, drafters: Sequence[Drafter]) -> None:
        self.drafters = drafters
        self.runs_model = drafters[0].runs_model
        self.drafts_chains = drafters[0].drafts_chains

    @classmethod
    def all_of(cls, drafters: Sequence[Drafter]) -> list[DrafterGroup]:
        """Cheapest first."""
        groups = ([each for each in drafters if each.runs_model == kind] for kind in (False, True))
        return [cls(group) for group in groups if group]

    def backlog(self, state: RequestState) -> int:
        return sum(drafter.backlog(state) for drafter in self.drafters)

    def open_among(self, drafts: DraftBatch, nodes: Ints) -> Ints:
        """Those that it may still be asked about."""
        is_asked, owners = drafts.is_asked[:, int(self.runs_model)], drafts.owners[nodes]
        is_open = ~is_asked[nodes] & (drafts.depths[nodes] < drafts.max_depths[owners])
        if self.runs_model:
            is_open &= ~drafts.is_declined[owners]
        if self.drafts_chains:
            # A step launches its chains once. Only a constraint's masks need the host after each pass.
            is_open &= ((nodes == owners) & ~is_asked.any()) | drafts.is_guided[owners]
        if self.drafters[0].needs_parent_first:
            is_open &= is_asked[drafts.parents[nodes]] | (nodes == owners)
        return nodes[is_open]

    def expand(self, drafts: DraftBatch, nodes: Ints, depth: int = 1) -> tuple[Work, int]:
        """Gives nodes children, or roots chains of up to that depth. Returns the mean pass, and how many."""
        if self.drafts_chains and len(roots := nodes[nodes < len(drafts.states)]):
            drafts.is_asked[roots, OF_MODEL] = True
            chains = self.drafters[0].guess_chains(drafts, roots, depth)
            drafts.merge({self.drafters[0].name: drafts.guesses_along(chains)})
            return chains.work, chains.tokens.shape[1]
        drafts.is_asked[nodes, int(self.runs_model)] = True
        guesses = {drafter.name: drafter.guess(drafts, nodes) for drafter in self.drafters}
        drafts.merge(guesses)
        return guesses[self.drafters[0].name].work if self.runs_model else Work(rows=len(nodes)), 1
