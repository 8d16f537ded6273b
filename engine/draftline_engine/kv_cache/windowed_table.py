"""The block table of a model in which some layers have a sliding window."""

from array import array
from collections.abc import Sequence

from draftline_engine.kv_cache.block_pool import BlockPool, SlidingWindow
from draftline_engine.kv_cache.block_table import BlockTable, Prefix
from draftline_engine.kv_cache.prefix_index import Tokens


class WindowedTable(BlockTable):
    """Those layers have a second list of blocks, of which only the last are held.

        blocks          7  3  9  4  8     full attention
        window_blocks   .  .  5  2  6     `first_held` is 2

    A block that falls behind the window stays in the prefix cache until its memory is needed. A prefix can be
    reused only at a length where the window before it is still there.
    """

    def __init__(self, pool: BlockPool, window: SlidingWindow, salt: str, is_scratch: bool = False) -> None:
        """A scratch table caches nothing behind its window, so that it evicts little."""
        super().__init__(pool, salt)
        self.window_blocks = array("i")
        self.first_held = 0
        self._window, self._window_pool = window, window.pool
        self._is_scratch = is_scratch

    @property
    def max_capacity(self) -> int:
        return min(super().max_capacity, self.capacity + self._window_pool.available * self.pool.block_size)

    def window_slot(self, offset: int) -> int:
        block, within = divmod(offset, self.pool.block_size)
        return self.window_blocks[block] * self.pool.block_size + within

    def blocks_at(self, place: int) -> list[int]:
        return [self.blocks[place], self.window_blocks[place]]

    def find_prefix(self, tokens: Sequence[int], length: int | None = None) -> Prefix:
        blocks: list[int] = []
        usable, unbroken_from = 0, 0  # A length, and the block from which on none is missing.
        for start, parent, wanted in self._walk(tokens, super().find_prefix(tokens, length).length):
            matched, block = self._window_pool.index.longest_match(parent, wanted)
            blocks.append(block)
            if self._first_needed(start + matched) >= unbroken_from:
                usable = start + matched
            if matched < self.pool.block_size:
                unbroken_from = len(blocks)
        needed = blocks[self._first_needed(usable) : self.pool.blocks_for(usable)]
        return super().find_prefix(tokens, usable + 1)._replace(window_blocks=needed)

    def could_hold(self, prefix: Prefix, slots: int) -> bool:
        """A prefill may have to go in chunks, as the window slides."""
        first, pool = self._first_needed(prefix.length), self._window_pool
        shared = prefix.window_blocks[: len(prefix.full_blocks) - first]
        needed = min(pool.blocks_for(slots) - first, self._window.max_blocks)
        held_by_others = sum(pool.references(block) > 0 for block in shared)
        return super().could_hold(prefix, slots) and needed - held_by_others <= pool.available

    def start_from(self, prefix: Prefix) -> None:
        super().start_from(prefix)
        self.first_held = self._first_needed(prefix.length)
        shared = prefix.window_blocks[: len(prefix.full_blocks) - self.first_held]
        for block in shared:
            self._window_pool.share(block)
        self.window_blocks = array("i", [*[0] * self.first_held, *shared])
        if rest := prefix.length % self.pool.block_size:
            self.window_blocks.append(self._window_pool.copy_block(prefix.window_blocks[-1], rest))

    def reserve(self, slots: int) -> bool:
        fits = super().reserve(slots)
        while len(self.window_blocks) < len(self.blocks):
            self.window_blocks.append(self._window_pool.allocate())
        return fits

    def keep_path(self, root_offset: int, path: Sequence[int]) -> None:
        super().keep_path(root_offset, path)
        self._window_pool.copy_slots(
            (self.window_slot(root_offset + node), self.window_slot(root_offset + depth))
            for depth, node in enumerate(path)
            if node != depth
        )

    def advance(self, tokens: Sequence[int], length: int) -> None:
        super().advance(tokens, length)
        behind = self.window_blocks[self.first_held : self._first_needed(length)]
        if self._is_scratch:
            self._window_pool.forget_private(behind)
        for block in behind:
            self._window_pool.release(block)
        self.first_held += len(behind)

    def release(self) -> None:
        super().release()
        self.window_blocks, self.first_held = array("i"), 0

    def discard(self) -> None:
        self._window_pool.forget_private(self.window_blocks[self.first_held :])
        super().discard()

    def _first_needed(self, length: int) -> int:
        """The block in which the window of the token after that many starts."""
        return max(0, length + 1 - self._window.size) // self.pool.block_size

    def _file(self, place: int, parent: bytes, tokens: Tokens) -> None:
        super()._file(place, parent, tokens)
        self._window_pool.index.file(self.window_blocks[place], parent, tokens)

    def _shrink(self, blocks: int) -> None:
        super()._shrink(blocks)
        while len(self.window_blocks) > max(blocks, self.first_held):
            self._window_pool.release(self.window_blocks.pop())
