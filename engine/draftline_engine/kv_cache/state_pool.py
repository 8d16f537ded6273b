"""Recurrent states: allocation, the index of saved ones, and eviction."""

from collections import OrderedDict
from typing import NamedTuple

from draftline_engine.kv_cache.prefix_index import Tokens
from draftline_engine.tree import MAX_NODES
from draftline_kernels.recurrent import NONE

# Log entries for trees' nodes. Each state has one for its root, and brings the others to a common stock.
ENTRIES_PER_STATE, SPARE_ENTRIES = 4, MAX_NODES


class Landmarks(NamedTuple):
    """The tokens near which a chat's next prompt may part from this text."""

    turn_ends: frozenset[int] = frozenset()
    markers: frozenset[int] = frozenset()  # Such as the end of reasoning, or the start of a tool call.


NO_LANDMARKS = Landmarks()


class Filed(NamedTuple):
    parent: bytes
    tokens: Tokens
    spares: int


class StatePool:
    """A state is active (a request's own), cached (saved at the end of a prefix) or free.

    A cached one is filed as the block that it ends in would be: under the hash of all before that block, and
    the tokens that it has of it.

    Every request leaves states that are never used again, and a short prefix's is as large as a long one's.
    So each has a worth: the tokens that it spares, plus the worth of the last that was evicted, which ages
    the others (GreedyDual). The lowest goes first, but never one of the few that were last reused.
    """

    def __init__(self, states: int, interval: int, landmarks: Landmarks = NO_LANDMARKS) -> None:
        self.size = states
        self.max_active = max_running_with(states)
        self.interval = interval  # Tokens between the states that are saved along any text.
        self.landmarks = landmarks
        self.entries = states * ENTRIES_PER_STATE + SPARE_ENTRIES
        self.free_entries = list(reversed(range(states, self.entries)))
        self._free = list(reversed(range(states)))
        self._cached: dict[int, Filed] = {}
        self._worth: dict[int, int] = {}  # Of the cached ones, least recently used first.
        self._evicted_worth = 0
        self._reused: OrderedDict[int, None] = OrderedDict()
        self._children: dict[bytes, dict[Tokens, int]] = {}
        self._updates: list[int] = []

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def active(self) -> int:
        return self.size - self.free - self.cached

    def find(self, parent: bytes, tokens: Tokens) -> int:
        """The state after exactly these tokens, or `NONE`."""
        return self._children.get(parent, {}).get(tokens, NONE)

    def longest_match(self, parent: bytes, tokens: Tokens) -> tuple[int, int]:
        """How many of `tokens` a cached state has taken in, and that state."""
        lengths = range(len(tokens), 0, -1) if parent in self._children else ()
        states = ((length, self.find(parent, tokens[:length])) for length in lengths)
        return next((match for match in states if match[1] != NONE), (0, NONE))

    def allocate(self) -> int:
        """An active state with anything in it, or `NONE` if none can be spared."""
        if not self._free and self.cached > len(self._reused):
            self._evict(
                min(
                    (state for state in self._worth if state not in self._reused), key=self._worth.__getitem__
                )
            )
        return self._free.pop() if self._free else NONE

    def copy_of(self, source: int) -> int:
        """As `allocate`, with the source's content, or cleared for `NONE`. It may reuse the source."""
        if source in self._cached:
            self._note_reuse(source)
        if (state := self.allocate()) != NONE:
            self._updates += source, state, NONE
        return state

    def replay(self, state: int, entry: int) -> None:
        """Have the state take in a node that was accepted."""
        self._updates += state, state, entry

    def take_updates(self) -> list[int]:
        """Those that are due before the next forward pass, as `StateCache.update` takes them."""
        updates, self._updates = self._updates, []
        return updates

    def file(self, state: int, parent: bytes, tokens: Tokens, length: int) -> None:
        """An active state, which has taken in that many tokens, becomes a cached one."""
        if (kept := self._children.setdefault(parent, {}).setdefault(tokens, state)) == state:
            self._cached[state] = Filed(parent, tokens, min(length, self.interval))
        else:
            self.release(state)
        self._renew(kept)

    def release(self, state: int) -> None:
        self._free.append(state)

    def _renew(self, state: int) -> None:
        self._worth.pop(state, None)
        self._worth[state] = self._evicted_worth + self._cached[state].spares

    def _note_reuse(self, state: int) -> None:
        self._renew(state)
        self._reused[state] = None
        self._reused.move_to_end(state)
        if len(self._reused) > (self.size - self.max_active + 1) // 2:
            self._reused.popitem(last=False)

    def _evict(self, state: int) -> None:
        self._evicted_worth = max(self._evicted_worth, self._worth.pop(state))
        parent, tokens, _ = self._cached.pop(state)
        del self._children[parent][tokens]
        if not self._children[parent]:
            del self._children[parent]
        self._free.append(state)


def max_running_with(states: int) -> int:
    """A quarter is left for the prefix cache, or a full batch would push out the prompt that it shares."""
    return states - states // 4
