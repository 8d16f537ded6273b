"""The block table of a hybrid model, in which some layers have a recurrent state in place of keys."""

from collections.abc import Sequence

from draftline_engine.kv_cache.block_pool import BlockPool
from draftline_engine.kv_cache.block_table import BlockTable, Prefix
from draftline_engine.kv_cache.prefix_index import Tokens, common_length
from draftline_engine.kv_cache.state_pool import StatePool
from draftline_kernels.recurrent import NONE

MAX_GENERATION_PROMPT = 64  # Tokens after a chat's last message.


class RecurrentTable(BlockTable):
    """It also holds one state, which has taken in the committed tokens, and a log entry for each tree node.

    A state cannot go back, so a prefix is reusable only up to a copy that was saved on the way:

    |  system prompt    |  a long question        |  assistant:     |  reasoning </think> the answer |
                       ^             ^           ^                 ^                     ^           ^
              where another     every so    before the        before the           after a      where it
              prompt parts      often       generation prompt last token           marker       ends

    The first four lie at a block's edge.
    """

    def __init__(self, pool: BlockPool, states: StatePool, salt: str, is_scratch: bool = False) -> None:
        """A scratch table saves no state on its way, so that it evicts little."""
        super().__init__(pool, salt)
        self.state = NONE
        self._states = states
        self._is_scratch = is_scratch
        self._state_length = 0  # Ahead of `num_computed_tokens` between a forward pass and its commit.
        self._entries: list[int] = []  # For the nodes below the root.
        self._save_at: set[int] = set()
        self._unfiled: dict[int, int] = {}  # Saved states, by their lengths.
        self._last_block: tuple[bytes, Tokens] | None = None

    @property
    def max_capacity(self) -> int:
        return super().max_capacity if self.state != NONE or self._may_start else 0

    def max_nodes(self, root_offset: int) -> int:
        return min(super().max_nodes(root_offset), 1 + len(self._entries) + len(self._states.free_entries))

    def find_prefix(self, tokens: Sequence[int], length: int | None = None) -> Prefix:
        matched, usable, state = super().find_prefix(tokens, length).length, 0, NONE
        for start, parent, wanted in self._walk(tokens, matched):
            if (match := self._states.longest_match(parent, wanted))[0]:
                usable, state = start + match[0], match[1]
        end = (length or len(tokens)) - 1
        save_at = [self._edge_before(each) for each in (matched, self._last_turn_end(tokens, end), end)]
        return super().find_prefix(tokens, usable + 1)._replace(state=state, save_at=save_at)

    def could_hold(self, prefix: Prefix, slots: int) -> bool:
        return self._may_start and super().could_hold(prefix, slots)

    def start_from(self, prefix: Prefix) -> None:
        super().start_from(prefix)
        self.state, self._state_length = self._states.copy_of(prefix.state), prefix.length
        self._save_at = set(prefix.save_at)

    def note_fork(self, own: Sequence[int], theirs: Sequence[int]) -> None:
        """Save the state where another request parts from this one, unless it is too late."""
        self._save_at.add(self._fork(own, theirs))

    def will_share(self, own: Sequence[int], theirs: Sequence[int], length: int) -> bool:
        return self.num_computed_tokens < (fork := self._fork(own, theirs)) and fork in self._save_at

    def reserve(self, slots: int) -> bool:
        fits = super().reserve(slots)
        if self.blocks and self.state == NONE:
            self.state = self._states.copy_of(NONE)
        return fits

    def reserve_tree(self, root_offset: int, nodes: int) -> None:
        super().reserve_tree(root_offset, nodes)
        self.node_entries(nodes)

    def node_entries(self, nodes: int) -> list[int]:
        """A log entry for each, taken from the pool if need be. The root's goes with the state."""
        while 1 + len(self._entries) < nodes:
            self._entries.append(self._states.free_entries.pop())
        return [self.state, *self._entries][:nodes]

    def take_in(self, count: int) -> list[int]:
        """A forward pass will run the next committed tokens. Returns the state to save after each, if any."""
        start, self._state_length = self.num_computed_tokens, self.num_computed_tokens + count
        for length in filter(self._saves_at, range(start + 1, self._state_length + 1)):
            self._unfiled[length] = self._states.allocate()
        return [self._unfiled.get(start + taken, NONE) for taken in range(1, count + 1)]

    def restore(self, tokens: Sequence[int], length: int) -> None:
        """Its blocks and its state have been filled for that many tokens, without a forward pass."""
        self._state_length, self._unfiled[length] = length, self._states.copy_of(self.state)
        self.advance(tokens, length)

    def keep_path(self, root_offset: int, path: Sequence[int]) -> None:
        super().keep_path(root_offset, path)
        kept = [self._entries[node - 1] for node in path[1:]]
        self._entries = kept + [entry for entry in self._entries if entry not in kept]

    def advance(self, tokens: Sequence[int], length: int) -> None:
        for entry in self.node_entries(length - self._state_length):
            self._states.replay(self.state, entry)
            if tokens[self._state_length] in self._states.landmarks.markers:
                self._save_at.add(self._state_length + 1)
            self._state_length += 1
            if self._saves_at(self._state_length):
                self._unfiled[self._state_length] = self._states.copy_of(self.state)
        super().advance(tokens, length)

    def commit(self, tokens: Sequence[int], length: int) -> None:
        super().commit(tokens, length)
        self._release_entries()

    def release(self) -> None:
        if self._last_block and self._state_length == self.num_computed_tokens:
            self._states.file(self.state, *self._last_block, self._state_length)
            self.state = NONE
        for state in {self.state, *self._unfiled.values()} - {NONE}:
            self._states.release(state)
        self.state, self._state_length, self._last_block = NONE, 0, None
        self._save_at, self._unfiled = set(), {}
        self._release_entries()
        super().release()

    def discard(self) -> None:
        self._last_block = None
        super().discard()

    @property
    def _may_start(self) -> bool:
        return self._states.active < self._states.max_active

    def _saves_at(self, length: int) -> bool:
        return not self._is_scratch and (length in self._save_at or length % self._states.interval == 0)

    def _fork(self, own: Sequence[int], theirs: Sequence[int]) -> int:
        return self._edge_before(min(common_length(own, theirs), len(theirs) - 1))

    def _edge_before(self, length: int) -> int:
        return length - length % self.pool.block_size

    def _last_turn_end(self, tokens: Sequence[int], end: int) -> int:
        """The length of a chat without its generation prompt, which the next turn may write otherwise."""
        lengths = range(end, max(0, end - MAX_GENERATION_PROMPT), -1)
        return next(
            (length for length in lengths if tokens[length - 1] in self._states.landmarks.turn_ends), 0
        )

    def _file(self, place: int, parent: bytes, tokens: Tokens) -> None:
        super()._file(place, parent, tokens)
        self._last_block = parent, tokens
        start = place * self.pool.block_size
        for length in [length for length in self._unfiled if length <= start + len(tokens)]:
            if (saved := self._unfiled.pop(length)) != NONE:
                self._states.file(saved, parent, tokens[: length - start], length)

    def _release_entries(self) -> None:
        self._states.free_entries += self._entries
        self._entries = []
