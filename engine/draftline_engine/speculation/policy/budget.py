"""Decides when one group of drafters runs, and on which nodes, from its measured cost and gain."""

from collections.abc import Callable

import numpy as np

from draftline_engine.limits import MAX_LOOKAHEAD
from draftline_engine.runner.work import Work
from draftline_engine.scheduling.request_state import RequestState
from draftline_engine.speculation.arrays import Floats, Ints
from draftline_engine.speculation.draft import DraftBatch
from draftline_engine.speculation.drafter import DrafterGroup
from draftline_engine.speculation.policy.costs import CostModel
from draftline_engine.speculation.policy.gains import GainHistogram

PROBE_SHARE = 0.01  # Of the time, while the group is not worth running.
TRIAL_PASSES = 5
FIRST_OUTPUT_LENGTH = 64
LENGTH_MEMORY = 16  # Requests.
FIRST_SURVIVAL, SURVIVAL_MEMORY = 0.7, 64  # Nodes.


class DrafterBudget:
    def __init__(self, group: DrafterGroup, clock: Callable[[], float]) -> None:
        self.invested_seconds = 0.0  # In this step: on catching up, on the trial and on a probe.
        self._group = group
        self._clock = clock
        self._costs = CostModel(is_on_gpu=group.drafts_chains)
        self._gains = GainHistogram()
        self._passes = 0
        self._has_run = False
        self._savings = 0.0  # Seconds that a probe may take. They build up while the group is idle.
        self._probe_seconds = 0.0  # The last estimate of the cheapest probe.
        self._output_length = float(FIRST_OUTPUT_LENGTH)
        self._survival = FIRST_SURVIVAL  # The usual chance that a chain stays right for one more token.

    @property
    def _is_on_trial(self) -> bool:
        """The first passes are small and count as free, or a slow cold start would turn the group off."""
        return self._passes < TRIAL_PASSES

    def run_if_it_pays(self, drafts: DraftBatch, min_probability: float, price: float) -> bool:
        """Run one pass if it should gain more tokens than its time is worth, at `price` tokens a second."""
        nodes = self._group.open_among(drafts, np.flatnonzero(drafts.path_probabilities > min_probability))
        if not len(nodes):
            return False
        nodes = drafts.likeliest_first(nodes)
        if self._is_on_trial:
            cheapest = min(nodes, key=lambda node: self._group.backlog(drafts.state_at(node)))
            self.invested_seconds += self._run(drafts, np.array([cheapest]))
            return True

        kinds = self._gains.kinds(drafts.best_child_probabilities()[nodes])
        worth = self._gains.worth(kinds, drafts.path_probabilities[nodes], min_probability)
        first = self._work_of([(1, int(drafts.lengths[drafts.owners[nodes[0]]]))])
        seconds = self._costs.seconds(first) + self._costs.extra_seconds(first, len(nodes) - 1)
        count = _best_count(worth, price * seconds)
        if count and self._group.runs_model:
            nodes, worth = self._charge_catching_up(drafts, nodes, worth, price)
            count = _best_count(worth, price * seconds)
        if not count:
            return False
        pass_seconds = float(seconds[count - 1])
        depth = self._chain_depth(count, min_probability, price * pass_seconds)
        spent = self._run(drafts, nodes[:count], depth)
        if self._group.runs_model:
            self.invested_seconds += max(0.0, spent - depth * pass_seconds)
        self._has_run = True
        return True

    def probe_if_due(self, drafts: DraftBatch, step_seconds: float) -> bool:
        """Returns whether it ran a group that does not seem to pay, to see if that still holds."""
        self._savings = 0.0 if self._has_run else self._savings + PROBE_SHARE * step_seconds
        self._has_run = False
        if self._savings <= self._probe_seconds or self._is_on_trial:
            return False
        roots = self._group.open_among(drafts, np.arange(len(drafts.states)))
        rows = {root: 1 + self._group.backlog(drafts.states[root]) for root in roots.tolist()}
        wanted: list[int] = []
        for root in sorted(rows, key=rows.__getitem__):
            work = self._work_of([(rows[each], int(drafts.lengths[each])) for each in (*wanted, root)])
            seconds = self._costs.seconds(work)
            if not wanted:
                self._probe_seconds = seconds
            if seconds > self._savings:
                break
            wanted.append(root)
        if wanted:
            self._savings -= (spent := self._run(drafts, np.array(wanted), is_probe=True))
            self.invested_seconds += spent
        return bool(wanted)

    def note_ending(self, state: RequestState) -> None:
        # An output that was cut short says only that it would have been longer.
        if state.remaining or state.usage.output_tokens > self._output_length:
            self._output_length += (state.usage.output_tokens - self._output_length) / LENGTH_MEMORY
        self._probe_seconds = 0.0

    def _chain_depth(self, roots: int, min_probability: float, pass_cost: float) -> int:
        """A chain is launched whole, so its depth is chosen by what its passes usually gain."""
        if not self._group.drafts_chains:
            return 1
        depths: Floats = np.arange(1, MAX_LOOKAHEAD, dtype=np.float64)
        chances = self._survival**depths
        worth = roots * self._gains.worth(np.zeros(len(chances), np.int64), chances, min_probability)
        return 1 + _best_count(worth, pass_cost * depths)

    def _work_of(self, drafts: list[tuple[int, int]]) -> Work:
        """A pass over one node of each draft, given its rows and its length."""
        work = Work.of((rows, 1, length) for rows, length in drafts)
        return work if self._group.runs_model else Work(rows=work.rows)

    def _charge_catching_up(
        self, drafts: DraftBatch, nodes: Ints, worth: Floats, price: float
    ) -> tuple[Ints, Floats]:
        """Takes the cost off each root's worth, and drops the drafts that would not repay it."""
        owners = drafts.owners[nodes]
        is_root = nodes == owners
        worth[is_root] -= price * self._catch_up_shares(drafts, nodes[is_root])
        is_kept = np.bincount(owners, worth)[owners] > 0
        return nodes[is_kept], worth[is_kept]

    def _catch_up_shares(self, drafts: DraftBatch, roots: Ints) -> Floats:
        """The seconds that catching up takes, spread over the tokens that are likely still to come."""
        states = (drafts.states[root] for root in roots.tolist())
        counts = [(self._group.backlog(each), each.usage.output_tokens, each.remaining) for each in states]
        backlogs, written, remaining = np.array(counts, np.int64).reshape(-1, 3).T
        to_come = np.minimum(remaining, np.maximum(self._output_length - written, written))
        shares: Floats = self._costs.prefill_seconds(backlogs, drafts.lengths[roots]) / to_come
        return shares

    def _run(self, drafts: DraftBatch, nodes: Ints, depth: int = 1, is_probe: bool = False) -> float:
        start = self._clock()
        kinds = self._gains.kinds(drafts.best_child_probabilities())

        def children() -> tuple[Ints, Floats]:
            found = drafts.children_of(nodes)
            return kinds[drafts.parents[found]], drafts.probabilities[found]

        before = children()
        work, passes = self._group.expand(drafts, nodes, depth)
        # A draft that the model declined says nothing about what its guesses are worth.
        answered = nodes[~drafts.is_declined[drafts.owners[nodes]]] if self._group.runs_model else nodes
        self._gains.learn(kinds[answered], before, children(), is_probe)
        seconds = self._clock() - start
        if self._group.drafts_chains and len(answered):
            survival = drafts.best_child_probabilities()[answered].mean()
            self._survival += (survival - self._survival) * min(1, len(answered) / SURVIVAL_MEMORY)
        self._costs.learn(work, seconds / passes)
        self._passes += work.rows > 0
        return seconds


def _best_count(worth: Floats, costs: Floats) -> int:
    """How many of the first nodes gain the most, given what each number of them costs."""
    return int(np.argmax(np.append(0, np.cumsum(worth) - costs[: len(worth)])))
