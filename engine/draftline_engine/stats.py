"""The engine's figures, read between steps."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from draftline_engine.update import Usage


class DiskStats(NamedTuple):
    hit_tokens: int = 0  # Since the start.
    stored_bytes: int = 0
    unwritten_blocks: int = 0


class StateStats(NamedTuple):
    """A hybrid model's recurrent states. Each running request has an active one."""

    free: int = 0
    cached: int = 0
    active: int = 0
    max_active: int = 0


@dataclass(frozen=True, slots=True)
class Stats:
    running: int = 0
    waiting: int = 0

    free_blocks: int = 0
    cached_blocks: int = 0
    active_blocks: int = 0
    shared_blocks: int = 0
    fragmentation: float = 0.0  # The share of the active blocks' slots that hold no committed token.

    acceptance_rate: float = 0.0
    lookahead_k: int = 0

    # Totals since the start.
    usage: Usage = field(default_factory=Usage)
    offered_by_depth: Counter[int] = field(default_factory=Counter)
    accepted_by_depth: Counter[int] = field(default_factory=Counter)
    preemptions: int = 0
    copies_on_write: int = 0
    accepted_by_drafter: Counter[str] = field(default_factory=Counter)

    draft_table_progress: float = 1.0  # It is 1 when no work is left.
    block_size: int = 0
    disk: DiskStats = field(default_factory=DiskStats)
    states: StateStats = field(default_factory=StateStats)

    @property
    def blocks(self) -> int:
        return self.free_blocks + self.cached_blocks + self.active_blocks

    @property
    def cache_usage(self) -> float:
        """Of the blocks or of the recurrent states, whichever are nearer to running out."""
        return max(
            self.active_blocks / max(1, self.blocks), self.states.active / max(1, self.states.max_active)
        )
