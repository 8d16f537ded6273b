"""Recurrent states: allocation, the index of saved ones, and eviction."""

from collections import OrderedDict

from draftline_engine.kv_cache.prefix_index import Tokens
from draftline_engine.tree import MAX_NODES
from draftline_kernels.recurrent import NONE

# Log entries for trees' nodes. Each state has one for its root, and brings the others to a common stock.
ENTRIES_PER_STATE, SPARE_ENTRIES = 4, MAX_NODES


class StatePool:
    """A state is active (a request's own), cached (saved at the end of a prefix) or free.

    A cached one is filed as the block that it ends in would be: under the hash of all before that block, and
    the tokens that it has of it. Every request leaves some that are never used again, so the few that were
    last reused are not evicted.
    """

    def __init__(self, states: int, interval: int, turn_ends: frozenset[int] = frozenset()) -> None:
        self.size = states
        self.max_active = max_running_with(states)
        self.interval = interval  # Tokens between the states that are saved along any text.
        self.turn_ends = turn_ends  # The tokens that close a chat's message.
        self.entries = states * ENTRIES_PER_STATE + SPARE_ENTRIES
        self.free_entries = list(reversed(range(states, self.entries)))
        self._free = list(reversed(range(states)))
        self._cached: OrderedDict[int, tuple[bytes, Tokens]] = OrderedDict()  # Least recently used first.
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
            self._evict(next(state for state in self._cached if state not in self._reused))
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

    def file(self, state: int, parent: bytes, tokens: Tokens) -> None:
        """An active state becomes a cached one."""
        if (twin := self.find(parent, tokens)) != NONE:
            self._cached.move_to_end(twin)
            self.release(state)
        else:
            self._cached[state] = parent, tokens
            self._children.setdefault(parent, {})[tokens] = state

    def release(self, state: int) -> None:
        self._free.append(state)

    def _note_reuse(self, state: int) -> None:
        self._reused[state] = None
        for order in (self._cached, self._reused):
            order.move_to_end(state)
        if len(self._reused) > (self.size - self.max_active + 1) // 2:
            self._reused.popitem(last=False)

    def _evict(self, state: int) -> None:
        parent, tokens = self._cached.pop(state)
        del self._children[parent][tokens]
        if not self._children[parent]:
            del self._children[parent]
        self._free.append(state)


def max_running_with(states: int) -> int:
    """A quarter is left for the prefix cache, or a full batch would push out the prompt that it shares."""
    return states - states // 4
