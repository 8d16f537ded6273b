"""`--speculation auto`: trees sized by measured gain.

Time has a price: the tokens a second that steps under this load have been yielding. A node is worth
checking if its chance of acceptance is above the price of its row, and a drafter's pass is worth running
if the nodes that it is likely to find are worth more than its own time. Buying whatever is worth its
price raises the rate, and so the price, until tokens a second can rise no further.

The host's own time is priced too. While trees do not repay it, all drafting rests for most steps.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from draftline_engine.limits import MAX_LOOKAHEAD
from draftline_engine.runner.work import Work
from draftline_engine.scheduling.request_state import RequestState
from draftline_engine.speculation.acceptance import AcceptanceTracker
from draftline_engine.speculation.arrays import Ints, ranks_within
from draftline_engine.speculation.draft import DraftBatch
from draftline_engine.speculation.drafter import Drafter, DrafterGroup
from draftline_engine.speculation.policy.base import SpeculationPolicy
from draftline_engine.speculation.policy.budget import DrafterBudget
from draftline_engine.speculation.policy.costs import CostModel
from draftline_engine.speculation.policy.ladder import ladder_depth
from draftline_engine.tree import MAX_NODES

SPEEDUP_MEMORY = 24  # Steps.
DEPTH_MEMORY = 16  # Steps.
ROWS_AHEAD = 8  # A row's price is the least mean over this many more, since costs rise in jumps.
MIN_PROBABILITY = 0.02
MIN_PASSES = 2  # Of the target, before its costs are believed. The first one is cold.

# The cost of other sizes is learnt only by trying them, so now and then a step is resized on purpose.
RESIZING = (*[1] * 5, 1.4, *[1] * 11, 0.7, *[1] * 6)

# The balance is the time that speculation has saved, in plain steps. Each step adds an allowance to it.
ALLOWANCE = 0.015
MAX_BALANCE, MIN_BALANCE = 1.0, -1.0


class Choice(NamedTuple):
    nodes: Ints
    tokens: float = 0.0  # Expected from those.
    seconds: float = 0.0  # That they add to the target's pass.
    min_probability: float = 1.0  # What one more node would need, to be worth its row.


NOTHING = Choice(np.zeros(0, np.int64))


class AutoPolicy(SpeculationPolicy):
    calibrates = True

    def __init__(
        self,
        drafters: Sequence[Drafter],
        acceptance: AcceptanceTracker,
        costs: CostModel,
        clock: Callable[[], float],
    ) -> None:
        self._budgets = [DrafterBudget(group, clock) for group in DrafterGroup.all_of(drafters)]
        self._costs = costs
        self._acceptance = acceptance
        self._steps = 0
        self._balance = MAX_BALANCE
        self._mean_depths: deque[float] = deque(maxlen=DEPTH_MEMORY)
        # For each size of step: recent tokens, and those that plain decoding would yield in the same time.
        self._recent: defaultdict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._plain = Work()
        self._choice: Choice | None = None  # In this step, if it had drafts.
        self._waiting_share = 0.0  # Of those drafts: the draft model was still catching up with them.

    @property
    def max_depth(self) -> int:
        return MAX_LOOKAHEAD

    @property
    def proposal_depth(self) -> int:
        # We cannot know what the caller's verification will cost.
        return ladder_depth(self._acceptance.rate)

    @property
    def current_depth(self) -> int:
        """The mean over recent steps, in which a stream without a tree counts as 0."""
        return round(sum(self._mean_depths) / max(1, len(self._mean_depths)))

    @property
    def is_resting(self) -> bool:
        return self._balance < 0

    def begin_step(self, plain: Callable[[], Work]) -> None:
        self._plain, self._choice = plain(), None
        for budget in self._budgets:
            budget.invested_seconds = 0.0

    def grow(self, drafts: DraftBatch) -> Ints:
        if self._costs.passes < MIN_PASSES:
            return NOTHING.nodes
        nodes = (choice := self._grow_while_it_pays(drafts)).nodes
        depths = np.zeros(len(drafts.states), np.int64)
        np.maximum.at(depths, drafts.owners[nodes], drafts.depths[nodes])
        self._mean_depths.append(float(depths.mean()))
        self._choice, self._waiting_share = choice, float(drafts.is_waiting.mean())
        return nodes

    def end_step(self, seconds: float) -> None:
        if self.is_resting:
            self._mean_depths.append(0)
        elif self._choice:
            rows, choice = self._plain.rows, self._choice
            seconds -= sum(budget.invested_seconds for budget in self._budgets)
            # Catching up has been priced already. A rest halfway would let the backlog grow again.
            seconds = seconds * (1 - self._waiting_share) + choice.seconds
            extra_steps = seconds / self._costs.seconds(self._plain)
            recent = self._recent[rows.bit_length()]
            for index, tokens in enumerate((rows + choice.tokens, rows * (1 + extra_steps))):
                recent[index] += tokens - recent[index] / SPEEDUP_MEMORY
            self._balance += choice.tokens / rows - extra_steps
        self._balance = min(max(self._balance + ALLOWANCE, MIN_BALANCE), MAX_BALANCE)

    def note_ending(self, state: RequestState) -> None:
        for budget in self._budgets:
            budget.note_ending(state)

    def _grow_while_it_pays(self, drafts: DraftBatch) -> Choice:
        # Prefill rows count as tokens too, or trees would seem cheap beside them and hold them up.
        plain_seconds, recent = self._costs.seconds(self._plain), self._recent[self._plain.rows.bit_length()]
        price = self._plain.rows / plain_seconds * max(1.0, recent[0] / recent[1] if recent[1] > 0 else 1.0)

        choice = self._choose(drafts, price)
        while any(budget.run_if_it_pays(drafts, choice.min_probability, price) for budget in self._budgets):
            choice = self._choose(drafts, price)

        probed = [budget.probe_if_due(drafts, plain_seconds) for budget in self._budgets]
        self._steps += 1
        if (resizing := RESIZING[self._steps % len(RESIZING)]) != 1 or any(probed):
            choice = self._choose(drafts, price, resizing)
        return choice

    def _choose(self, drafts: DraftBatch, price: float, resizing: float = 1) -> Choice:
        """The likeliest nodes of the whole batch, as many as gain the most. A parent outranks its child."""
        ranked = _likeliest_nodes(drafts)
        probabilities = np.append(0, drafts.path_probabilities[ranked])
        tokens = np.cumsum(probabilities)
        seconds = self._costs.extra_seconds(self._plain, len(ranked) + ROWS_AHEAD)
        best = int(np.argmax(tokens - price * seconds[: len(tokens)]))
        count = min(max(0, round((best + 2) * resizing) - 2), len(ranked))

        further = seconds[count + 1 : count + 1 + ROWS_AHEAD] - seconds[count]
        min_probability = price * float((further / np.arange(1, 1 + ROWS_AHEAD)).min())
        # A better node can also take the place of the worst.
        min_probability = min(min_probability, probabilities[count]) if count else min_probability
        return Choice(
            ranked[:count], float(tokens[count]), float(seconds[count]), max(min_probability, MIN_PROBABILITY)
        )


def _likeliest_nodes(drafts: DraftBatch) -> Ints:
    """Likeliest first, and of each draft as many as fit in one tree beside its root."""
    nodes = np.flatnonzero(drafts.path_probabilities > MIN_PROBABILITY / 2)[len(drafts.states) :]
    if len(nodes) >= MAX_NODES:
        nodes = nodes[ranks_within(drafts.owners[nodes], drafts.path_probabilities[nodes]) < MAX_NODES - 1]
    return drafts.likeliest_first(nodes)
