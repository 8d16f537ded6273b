"""Decides what the next step computes, and reserves its slots.

There are no phases. A request has tokens, the KV cache holds some of them, and a step closes the gap:
by one token for a decode, and by a chunk for a prefill. A preempted request is prefilled again.

Every decode runs in every step. Prefills, scores, verifications and proposals share one budget of rows.
"""

from dataclasses import dataclass, field
from itertools import product
from typing import Protocol, cast

from draftline_engine.kv_cache.block_pool import BlockPool
from draftline_engine.kv_cache.block_table import Prefix
from draftline_engine.kv_cache.recurrent_table import RecurrentTable
from draftline_engine.scheduling.lookahead import Lookahead
from draftline_engine.scheduling.queue_policy import QueuePolicy
from draftline_engine.scheduling.request_state import RequestState

MIN_SMOOTH_BUDGET = 32


@dataclass(slots=True)
class Schedule:
    counts: dict[RequestState, int] = field(default_factory=dict)  # Committed tokens to compute.
    proposals: dict[RequestState, int] = field(default_factory=dict)  # With their depths.
    admitted: list[RequestState] = field(default_factory=list)
    preempted: list[RequestState] = field(default_factory=list)


class LowerTier(Protocol):
    """A slower part of the prefix cache. A request that is reading from it runs, but gets no rows."""

    def admit(self, state: RequestState) -> None: ...

    def is_reading(self, state: RequestState) -> bool: ...


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        max_running: int,
        prefill_budget: int,
        policy: QueuePolicy,
        lower_tier: LowerTier | None = None,
    ) -> None:
        self.running: list[RequestState] = []  # Oldest first.
        self.waiting: list[RequestState] = []
        # With the depth wanted. They hold no place and no block.
        self.proposals: dict[RequestState, int] = {}
        self._pool = pool
        self._max_running = max_running
        self._prefill_budget = prefill_budget
        self._policy = policy
        self._lower_tier = lower_tier
        self._lookahead = Lookahead(pool.block_size)
        self._debt = 0  # Rows beyond earlier budgets: verifications and proposals are never split.

    def add(self, state: RequestState) -> None:
        self.waiting.append(state)
        self._note_size(state, _cached_prefix(state).length)
        self._note_forks([state], self.running)

    def note_progress(self, state: RequestState) -> None:
        """A running request's table has grown between steps."""
        self._note_size(state, state.table.num_computed_tokens)

    def add_proposal(self, state: RequestState, depth: int) -> None:
        self.proposals[state] = depth
        self._policy.add(state, depth)

    def remove(self, state: RequestState) -> None:
        state.table.release()
        self.proposals.pop(state, None)
        self._policy.remove(state)
        self._lookahead.note_ending(state)
        for queue in (self.running, self.waiting):
            if state in queue:
                queue.remove(state)

    def schedule(self, smooth_budget: int) -> Schedule:
        """`smooth_budget` lowers the budget while a stream is running, which would otherwise stutter."""
        schedule, budget = Schedule(), self._prefill_budget
        for state in self.running[::-1]:
            if len(state.tokens) > state.table.max_tokens:
                self._preempt(state, schedule)
        for state in filter(_is_decoding, self.running[:]):
            self._reserve(state, 1, schedule)
        if schedule.counts:
            budget = min(budget, max(smooth_budget, MIN_SMOOTH_BUDGET)) - self._debt
        budgeted = self._share(budget, schedule)
        for state in budgeted:
            if schedule.counts.get(state) == state.num_uncomputed_tokens and not state.request.repeats_prompt:
                self._note_repeats_of(state)
        self._debt = max(0, sum(budgeted.values()) - budget)
        # A stream's tokens are charged in the step after they were made, accepted drafts among them.
        decoded = {state: state.take_unbilled_tokens() for state in schedule.counts if state not in budgeted}
        self._policy.charge(decoded | budgeted, budgeted)
        return schedule

    def _note_size(self, state: RequestState, cached: int) -> None:
        self._policy.add(state, len(state.tokens) - cached + _candidate_nodes(state))

    def _note_repeats_of(self, first: RequestState) -> None:
        """The other choices of a call are short work once its prompt is cached."""
        prompt, salt = first.reusable_tokens, first.request.cache_salt
        for state in self.waiting:
            request = state.request
            if request.repeats_prompt and request.cache_salt == salt and state.reusable_tokens == prompt:
                self._note_size(state, len(prompt) - 1)

    def _share(self, budget: int, schedule: Schedule) -> dict[RequestState, int]:
        """Returns the rows that each request got."""
        unfinished, shares = {state for state in self.running if state not in schedule.counts}, {}
        wanting = [*(state for state in self.running if state in unfinished), *self.waiting, *self.proposals]
        may_admit = True
        for state in self._policy.order(wanting):
            if budget <= 0:
                break
            if state in self.proposals:
                rows = schedule.proposals[state] = self.proposals[state]
            elif state not in unfinished and may_admit and self._waits_for_lower_tier(state):
                continue
            elif state in unfinished or (may_admit := may_admit and self._admit(state, schedule)):
                rows = self._take(state, budget, schedule)
            else:
                continue
            shares[state], budget = rows, budget - rows
        return shares

    def _take(self, state: RequestState, budget: int, schedule: Schedule) -> int:
        if self._lower_tier and self._lower_tier.is_reading(state):
            return 0
        if not self._reserve(state, count := min(state.num_uncomputed_tokens, budget), schedule):
            return 0
        return count + (_candidate_nodes(state) if count == state.num_uncomputed_tokens else 0)

    def _reserve(self, state: RequestState, count: int, schedule: Schedule) -> bool:
        """Schedule a request's next tokens, preempting until they fit, unless it is preempted itself."""
        while state not in schedule.preempted:
            if state.table.reserve(state.table.num_computed_tokens + count):
                schedule.counts[state] = count
                return True
            self._preempt(self._policy.next_to_preempt(self.running), schedule)
        return False

    def _admit(self, state: RequestState, schedule: Schedule) -> bool:
        if schedule.preempted or len(self.running) >= self._max_running:
            return False
        prefix = _cached_prefix(state)
        growth = self._lookahead.peak_growth(self.running, state) if self.running else 0
        fits = state.table.could_hold(prefix, len(state.tokens) + growth)
        if not fits or self._is_being_computed(state, prefix.length, self.running):
            return False
        state.table.start_from(prefix)
        self.waiting.remove(state)
        self.running.append(state)
        schedule.admitted.append(state)
        self._note_forks(self.waiting[: self._max_running], [state])
        if self._lower_tier:
            self._lower_tier.admit(state)
        return True

    def _note_forks(self, waiting: list[RequestState], running: list[RequestState]) -> None:
        """A recurrent state must be saved where two prompts part, before the first prefill gets there."""
        for first, later in product(running, waiting) if self._pool.states else ():
            if first.num_uncomputed_tokens > 1 and first.request.cache_salt == later.request.cache_salt:
                cast(RecurrentTable, first.table).note_fork(first.tokens, later.reusable_tokens)

    def _waits_for_lower_tier(self, state: RequestState) -> bool:
        """Whether another request is reading its start. That may take long, so others may pass it."""
        readers = list(filter(self._lower_tier.is_reading, self.running)) if self._lower_tier else []
        return bool(readers) and self._is_being_computed(state, _cached_prefix(state).length, readers)

    def _is_being_computed(self, state: RequestState, cached: int, others: list[RequestState]) -> bool:
        """Whether waiting would find another whole block of the request's start in the cache."""
        end = cached + self._pool.block_size
        return end < len(state.reusable_tokens) and any(
            other.request.cache_salt == state.request.cache_salt
            and other.table.position_offset == state.table.position_offset_for(state.tokens)
            and other.tokens[:end] == state.tokens[:end]
            and other.table.will_share(other.tokens, state.reusable_tokens, end)
            for other in others
        )

    def _preempt(self, state: RequestState, schedule: Schedule) -> None:
        # Its blocks stay cached until they are needed, so it often resumes with little to recompute.
        self.running.remove(state)
        state.table.release()
        self.waiting.insert(0, state)
        schedule.counts.pop(state, None)
        schedule.preempted.append(state)


def _cached_prefix(state: RequestState) -> Prefix:
    return state.table.find_prefix(state.tokens, len(state.reusable_tokens))


def _is_decoding(state: RequestState) -> bool:
    return state.usage.output_tokens > 0 and state.num_uncomputed_tokens == 1 and not state.candidates


def _candidate_nodes(state: RequestState) -> int:
    return len(state.candidates) - 1 if state.candidates else 0
