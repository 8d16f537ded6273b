"""Tracks how much of the drafters' trees the target accepts, for the ladder and the metrics."""

from collections import Counter, deque
from collections.abc import Sequence

WINDOW_TREES = 32


class AcceptanceTracker:
    def __init__(self, drafters: Sequence[str] = ()) -> None:
        self._offered_depths: Counter[int] = Counter()
        self._accepted_depths: Counter[int] = Counter()
        self.accepted_by_drafter = Counter(dict.fromkeys(drafters, 0))
        self._offered: deque[int] = deque(maxlen=WINDOW_TREES)
        self._accepted: deque[int] = deque(maxlen=WINDOW_TREES)

    @property
    def rate(self) -> float:
        """Accepted tokens over the depth offered, in recent trees. So branches do not lower it."""
        return sum(self._accepted) / max(1, sum(self._offered))

    @property
    def offered_by_depth(self) -> Counter[int]:
        return _reaching(self._offered_depths)

    @property
    def accepted_by_depth(self) -> Counter[int]:
        return _reaching(self._accepted_depths)

    def record(self, offered: int, sources: Sequence[str]) -> None:
        """A tree of that depth was checked. `sources` has the drafter of each accepted node."""
        accepted = len(sources)
        for source in sources:
            self.accepted_by_drafter[source] += 1
        self._offered.append(offered)
        self._accepted.append(accepted)
        self._offered_depths[offered] += 1
        self._accepted_depths[accepted] += 1


def _reaching(trees: Counter[int]) -> Counter[int]:
    """From how many trees had each depth, how many had at least that."""
    counts: Counter[int] = Counter()
    for depth in range(max(trees, default=0), 0, -1):
        counts[depth] = trees[depth] + counts[depth + 1]
    return counts
