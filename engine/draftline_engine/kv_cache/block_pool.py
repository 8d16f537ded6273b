"""The KV cache's blocks: allocation, reference counts and eviction."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from draftline_engine.kv_cache.prefix_index import FullBlock, PrefixIndex
from draftline_engine.kv_cache.state_pool import StatePool


class SlidingWindow(NamedTuple):
    """The layers that attend only to a window have a pool of their own, since they hold fewer blocks."""

    size: int  # Positions, with the row's own.
    pool: "BlockPool"
    max_blocks: int  # The most that one request holds at a time, in mid-prefill.


class BlockPool:
    """A block is active (referenced), cached (unreferenced, but worth finding again) or free."""

    def __init__(
        self,
        blocks: int,
        block_size: int,
        rope_switch: int | None = None,
        window: SlidingWindow | None = None,
        states: StatePool | None = None,
    ) -> None:
        self.size = blocks
        self.window = window
        self.states = states  # For a model's recurrent layers.
        self.rope_switch = rope_switch  # Past this length, LongRoPE changes every key of a text.
        self.block_size = block_size
        self.index = PrefixIndex()
        self.shared = 0  # Blocks with several references.
        self.copies_on_write = 0
        self._references = [0] * blocks
        # A stack, so that memory which was touched before is used before memory which was not.
        self._free = list(reversed(range(blocks)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._copies: dict[int, int] = {}  # From each destination slot to its source.

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def available(self) -> int:
        return self.free + self.cached

    @property
    def active(self) -> int:
        return self.size - self.available

    @property
    def with_window_pool(self) -> list["BlockPool"]:
        return [self, self.window.pool] if self.window else [self]

    def references(self, block: int) -> int:
        return self._references[block]

    def blocks_for(self, slots: int) -> int:
        return -(-slots // self.block_size)

    def find(self, block: FullBlock) -> list[int]:
        """Where it lies in each pool, or nothing if one has lost it."""
        matches = [pool.index.longest_match(block.parent, block.tokens) for pool in self.with_window_pool]
        return [place for _, place in matches] if min(matches)[0] == self.block_size else []

    def allocate(self) -> int:
        """A private block. One must be available."""
        block = self._free.pop() if self._free else self._cached.popitem(last=False)[0]
        self.index.forget(block)
        self._references[block] = 1
        return block

    def share(self, block: int) -> None:
        self._cached.pop(block, None)
        self._references[block] += 1
        self.shared += self._references[block] == 2

    def release(self, block: int) -> None:
        self._references[block] -= 1
        self.shared -= self._references[block] == 1
        if self._references[block] > 0:
            return
        if block in self.index and not self.index.is_redundant(block):
            self._cached[block] = None
        else:
            self.index.forget(block)
            self._free.append(block)

    def forget_private(self, blocks: Iterable[int]) -> None:
        """Keep those that only one request holds out of the prefix cache."""
        for block in blocks:
            if self._references[block] == 1:
                self.index.forget(block)

    def copy_block(self, source: int, slots: int) -> int:
        """Copy-on-write: a private block with the source's first slots. It may reuse the source."""
        self.copies_on_write += 1
        if source in self._cached:
            self._cached.move_to_end(source)
        block = self.allocate()
        self.copy_slots((source * self.block_size + i, block * self.block_size + i) for i in range(slots))
        return block

    def copy_slots(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Queue copies from source to destination slots, to happen at once, after those queued before."""
        self._copies |= {destination: self.holder_of(source) for source, destination in pairs}

    def holder_of(self, slot: int) -> int:
        """Where a slot's content lies until the queued copies are made."""
        return self._copies.get(slot, slot)

    def take_copies(self) -> tuple[list[int], list[int]]:
        """The queued sources and destinations, as one copy that is due before the next forward pass."""
        copies, self._copies = self._copies, {}
        return list(copies.values()), list(copies)
