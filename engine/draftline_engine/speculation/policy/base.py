"""The interface of a speculation policy."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from draftline_engine.runner.work import Work
from draftline_engine.scheduling.request_state import RequestState
from draftline_engine.speculation.arrays import Ints
from draftline_engine.speculation.draft import DraftBatch


class SpeculationPolicy(ABC):
    calibrates = False  # Otherwise a request's trees do not depend on other salts' requests at all.

    @property
    @abstractmethod
    def max_depth(self) -> int:
        """How deep a stream's draft may grow in this step."""

    @property
    def proposal_depth(self) -> int:
        """For a proposal that names no depth."""
        return self.max_depth

    @property
    def current_depth(self) -> int:
        """How deep trees are at present, for the metrics."""
        return self.max_depth

    @property
    def is_resting(self) -> bool:
        """In this step no drafter is asked, and none learns."""
        return False

    def begin_step(self, plain: Callable[[], Work]) -> None:  # noqa: B027  # Few policies use these three.
        """`plain` gives the step's work without any tree."""

    @abstractmethod
    def grow(self, drafts: DraftBatch) -> Ints:
        """Run drafters, and choose the nodes to verify, each after its parent. Roots are left out."""

    def end_step(self, seconds: float) -> None:  # noqa: B027
        """Speculation took that long in this step, outside the target's pass."""

    def note_ending(self, state: RequestState) -> None:  # noqa: B027
        """A request's output is complete."""
