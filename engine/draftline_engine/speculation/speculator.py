"""Drafts trees before the target runs, and updates cost and acceptance estimates afterwards.

A request needs no draft to go on, so an exception here only ends its speculation.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from draftline_engine.runner.forward_batch import Span
from draftline_engine.runner.work import Work
from draftline_engine.scheduling.isolation import contained, logged, run_isolated
from draftline_engine.scheduling.request_state import RequestState
from draftline_engine.speculation.acceptance import AcceptanceTracker
from draftline_engine.speculation.calibration import CONSTRAINT, Calibration
from draftline_engine.speculation.draft import DraftBatch
from draftline_engine.speculation.drafter import Drafter
from draftline_engine.speculation.policy.costs import CostModel
from draftline_engine.speculation.policy.fixed import fixed_drafters, grow_to_depth
from draftline_engine.speculation.policy.modes import policy_for
from draftline_engine.tree import Tree

if TYPE_CHECKING:
    from torch import Tensor


class Speculator:
    def __init__(
        self,
        drafters: Sequence[Drafter],
        mode: str,
        clock: Callable[[], float] = time.perf_counter,
        is_asynchronous: bool = False,
    ) -> None:
        """With an asynchronous backend, what can wait is done during the target's next pass."""
        self.drafters = drafters
        names = [drafter.name for drafter in drafters]
        self.acceptance = AcceptanceTracker(names)
        self.target_costs = CostModel(is_on_gpu=is_asynchronous)
        self.policy = policy_for(mode, drafters, self.acceptance, self.target_costs, clock)
        self._calibration = Calibration(names)
        # It never learns, so that a proposal says nothing about other requests.
        self._first_calibration = Calibration(names)
        self._observers = drafters if self.policy.calibrates else fixed_drafters(drafters)
        self._models = [drafter for drafter in drafters if drafter.runs_model]
        self._is_asynchronous = is_asynchronous
        self._lessons: list[Callable[[], None]] = []
        self._clock = clock
        self._batches: list[DraftBatch] = []
        self._drafted_at = 0.0
        self._drafting_seconds = self._observing_seconds = 0.0  # In this step.

    def draft(
        self, streams: Sequence[RequestState], plain: Callable[[], Work]
    ) -> Mapping[RequestState, Tree]:
        """Trees for some of the streams, given the step's work without any."""
        start, self._batches = self._clock(), []
        self.policy.begin_step(plain)
        streams = () if self.policy.is_resting or not self.drafters else streams
        trees = run_isolated("drafting", streams, self._grow, self._give_up, self._forget)
        self._drafted_at = self._clock()
        self._drafting_seconds = self._drafted_at - start
        return trees

    def opening(self, state: RequestState) -> Tree | None:
        """The tree for a first token, which must not wait for a drafter: only what a constraint forces."""
        if state.guide and self.drafters and (depth := self._wanted_depth(state)):
            with contained("drafting", state, self._give_up):
                drafts = DraftBatch({state: depth}, self._first_calibration)
                able = [drafter for drafter in self.drafters if drafter.name == CONSTRAINT]
                return drafts.trees(grow_to_depth(drafts, able)).get(state)
        return None

    def observe(self, spans: Mapping[RequestState, Span], logits: Tensor) -> None:
        """Call it once the target's pass is launched, and before the spans' tokens are committed."""
        start = self._clock()
        self._take_lessons()
        for drafter in () if self.policy.is_resting else self._observers:
            with logged("learning from logits"):
                drafter.observe(spans, logits)
        self._observing_seconds = 0.0 if self._is_asynchronous else self._clock() - start

    def learn(self, work: Work) -> None:
        """Call it once the target has done that work, and its tokens are committed."""
        start = self._clock()
        for drafts in self._batches:
            self._settle(drafts)
        self._batches = []
        self.policy.end_step(self._drafting_seconds + self._observing_seconds + self._clock() - start)
        seconds = start - self._drafted_at - self._observing_seconds
        self._defer(partial(self.target_costs.learn, work, seconds))

    def propose(self, depths: Mapping[RequestState, int]) -> Mapping[RequestState, Tree]:
        """A tree for each request, except those for which the drafter is still catching up."""
        grow = partial(self._grow_proposals, depths)
        trees = run_isolated("proposing", list(depths), grow, self._give_up, self._forget)
        return {**trees, **{state: Tree(state.tokens[-1]) for state in depths if not state.may_speculate}}

    def release(self, state: RequestState) -> None:
        """The request has ended, or was preempted."""
        self._forget(state)
        if state.ending and state.ending.ends_output:
            self.policy.note_ending(state)

    def _grow(self, streams: Sequence[RequestState]) -> dict[RequestState, Tree]:
        depths = {stream: depth for stream in streams if (depth := self._wanted_depth(stream))}
        if not depths:
            return {}
        drafts = DraftBatch(depths, self._calibration)
        trees = drafts.trees(self.policy.grow(drafts))
        self._batches.append(drafts)
        return trees

    def _grow_proposals(
        self, depths: Mapping[RequestState, int], states: Sequence[RequestState]
    ) -> dict[RequestState, Tree]:
        drafts = DraftBatch(
            {state: depths[state] for state in states}, self._first_calibration, is_shown=True
        )
        able = [drafter for drafter in self.drafters if not drafter.follows_target]
        trees = drafts.trees(grow_to_depth(drafts, able))
        ready = (state for state, is_waiting in zip(states, drafts.is_waiting, strict=True) if not is_waiting)
        return {state: trees.get(state) or Tree(state.tokens[-1]) for state in ready}

    def _settle(self, drafts: DraftBatch) -> None:
        if self.policy.calibrates:
            self._defer(lambda: self._calibration.learn(*drafts.outcomes()))
        for state in drafts.states_of_model():
            with contained("settling a draft", state, self._give_up):
                for drafter in self._models:
                    drafter.settle(state)

    def _defer(self, lesson: Callable[[], None]) -> None:
        self._lessons.append(lesson)
        if not self._is_asynchronous:
            self._take_lessons()

    def _take_lessons(self) -> None:
        while self._lessons:
            with logged("learning from a step"):
                self._lessons.pop(0)()

    def _forget(self, state: RequestState) -> None:
        for drafter in self.drafters:
            with contained("releasing a draft", state, RequestState.stop_speculating):
                drafter.release(state)

    def _give_up(self, state: RequestState) -> None:
        state.stop_speculating()
        self._forget(state)

    def _wanted_depth(self, state: RequestState) -> int:
        # The bonus takes the last place in the output.
        return max(0, min(state.lookahead(self.policy.max_depth), state.remaining - 1))
