"""`--speculation fixed:K`: trees of a given depth. The ladder and proposals grow theirs the same way."""

from collections.abc import Sequence

import numpy as np

from draftline_engine.limits import MAX_LOOKAHEAD
from draftline_engine.speculation.arrays import Ints, ranks_within
from draftline_engine.speculation.draft import DraftBatch
from draftline_engine.speculation.drafter import Drafter, DrafterGroup
from draftline_engine.speculation.policy.base import SpeculationPolicy

BRANCHES = 2  # Nodes beside the chain of first choices.


class FixedPolicy(SpeculationPolicy):
    def __init__(self, drafters: Sequence[Drafter], depth: int) -> None:
        self._drafters = drafters
        self._depth = depth

    @property
    def max_depth(self) -> int:
        return self._depth

    def grow(self, drafts: DraftBatch) -> Ints:
        return grow_to_depth(drafts, self._drafters)


def grow_to_depth(drafts: DraftBatch, drafters: Sequence[Drafter]) -> Ints:
    """For each draft, the chain of first choices, and the likeliest nodes off it."""
    groups = DrafterGroup.all_of([each for each in fixed_drafters(drafters) if each.applies_to(drafts)])
    while True:
        chosen = _choose(drafts)
        for group in groups:
            if len(nodes := group.open_among(drafts, chosen)):
                group.expand(drafts, nodes, MAX_LOOKAHEAD)
                break
        else:
            return drafts.likeliest_first(chosen[len(drafts.states) :])


def fixed_drafters(drafters: Sequence[Drafter]) -> list[Drafter]:
    """Those that trees of a given depth use."""
    has_model = any(drafter.runs_model for drafter in drafters)
    return [each for each in drafters if not (has_model and each.yields_to_model)]


def _choose(drafts: DraftBatch) -> Ints:
    """In ascending order, so the roots come first."""
    if (roots := len(drafts.states)) == len(drafts):
        return np.arange(roots)
    is_first_choice = np.ones(len(drafts), bool)
    is_first_choice[roots:] = ranks_within(drafts.parents[roots:], drafts.probabilities[roots:]) == 0
    is_chosen = is_first_choice
    for _ in range(drafts.depths.max()):
        is_chosen = is_chosen[drafts.parents] & is_first_choice
    # A parent is at least as likely as its child and wins a tie, so no node comes without it.
    others = np.flatnonzero(~is_chosen)
    is_chosen[others] = ranks_within(drafts.owners[others], drafts.path_probabilities[others]) < BRANCHES
    return np.flatnonzero(is_chosen)
