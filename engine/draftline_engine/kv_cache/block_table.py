"""A request's block table: which blocks of the KV cache hold its tokens."""

import sys
from array import array
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

from draftline_engine.kv_cache.block_pool import BlockPool
from draftline_engine.kv_cache.prefix_index import FullBlock, Tokens, first_hash, next_hash
from draftline_engine.tree import MAX_NODES
from draftline_kernels.recurrent import NONE


class Prefix(NamedTuple):
    """The cached start of some tokens. It is valid only until the pool next changes."""

    length: int
    full_blocks: list[int]
    last_hash: bytes
    partial_block: int  # Holds the rest, if `length` ends inside a block.
    position_offset: int
    window_blocks: Sequence[int] = ()  # Those that hold the last window, in the window's own pool.
    state: int = NONE  # The recurrent state at its end.
    save_at: Sequence[int] = ()  # The lengths at which a later request may want such a state.


class BlockTable:
    """Maps a request's offsets to slots.

    The first `num_computed_tokens` offsets hold the keys and values of committed tokens. Only blocks
    that are full of those are shared, so every write lands in a private block.
    """

    def __init__(self, pool: BlockPool, salt: str) -> None:
        self.blocks = array("i")  # So that a step copies it as bytes.
        self.num_computed_tokens = 0
        self.pool = pool
        self.position_offset = 0  # Added to each offset, to give its row of the RoPE table.
        self._salt = salt
        self._last_hash = first_hash(salt, self.position_offset)  # Of the full blocks.

    @property
    def max_tokens(self) -> int:
        """The longest text for which the cached keys are valid. LongRoPE recomputes a longer one."""
        return (not self.position_offset and self.pool.rope_switch) or sys.maxsize

    def position_offset_for(self, tokens: Sequence[int]) -> int:
        switch = self.pool.rope_switch
        return switch if switch and len(tokens) > switch else 0

    @property
    def capacity(self) -> int:
        return len(self.blocks) * self.pool.block_size

    @property
    def max_capacity(self) -> int:
        """The capacity that it would have with every available block."""
        return self.capacity + self.pool.available * self.pool.block_size

    def max_nodes(self, root_offset: int) -> int:
        """The largest tree that it could reserve."""
        return min(MAX_NODES, self.max_capacity - root_offset)

    def slot(self, offset: int) -> int:
        block, within = divmod(offset, self.pool.block_size)
        return self.blocks[block] * self.pool.block_size + within

    def blocks_at(self, place: int) -> list[int]:
        """Its block at that place, in each pool."""
        return [self.blocks[place]]

    def full_blocks(self, tokens: Sequence[int]) -> Iterator[FullBlock]:
        """Without end: the tokens may grow, and must fill each block before it is asked for."""
        size, parent = self.pool.block_size, first_hash(self._salt, self.position_offset)
        for start in count(0, size):
            held = tuple(tokens[start : start + size])
            yield (block := FullBlock(parent, held, next_hash(parent, held)))
            parent = block.hash

    def find_prefix(self, tokens: Sequence[int], length: int | None = None) -> Prefix:
        """The longest cached start of the tokens, short of the last one, whose logits are needed.

        With `length`, the logits are needed from the last of that many tokens on.
        """
        end = (length or len(tokens)) - 1
        size, position_offset = self.pool.block_size, self.position_offset_for(tokens)
        blocks: list[int] = []
        for start, parent, wanted in self._walk(tokens, end):  # noqa: B007  # The last ones are returned.
            matched, block = self.pool.index.longest_match(parent, wanted)
            if matched < size:
                break
            blocks.append(block)
        return Prefix(start + matched, blocks, parent, block, position_offset)

    def could_hold(self, prefix: Prefix, slots: int) -> bool:
        """Whether an empty table that starts from the prefix could reserve that many slots."""
        held_by_others = sum(self.pool.references(block) > 0 for block in prefix.full_blocks)
        return self.pool.blocks_for(slots) - held_by_others <= self.pool.available

    def start_from(self, prefix: Prefix) -> None:
        """Share the prefix's full blocks, and copy the block in which the requests part ways."""
        for block in prefix.full_blocks:
            self.pool.share(block)
        self.blocks = array("i", prefix.full_blocks)
        if rest := prefix.length - self.capacity:
            self.blocks.append(self.pool.copy_block(prefix.partial_block, rest))
        self.num_computed_tokens, self._last_hash, self.position_offset = (
            prefix.length,
            prefix.last_hash,
            prefix.position_offset,
        )

    def will_share(self, own: Sequence[int], theirs: Sequence[int], length: int) -> bool:
        """Whether another request gains by waiting for it. Their tokens agree for at least that length."""
        return self.num_computed_tokens < length

    def reserve(self, slots: int) -> bool:
        """Grow to that many slots, or change nothing and return False."""
        if slots <= len(self.blocks) * self.pool.block_size:
            return True
        if slots > self.max_capacity:
            return False
        while self.capacity < slots:
            self.blocks.append(self.pool.allocate())
        return True

    def reserve_tree(self, root_offset: int, nodes: int) -> None:
        """For at most `max_nodes`."""
        self.reserve(root_offset + nodes)

    def keep_path(self, root_offset: int, path: Sequence[int]) -> None:
        """Move a tree's accepted nodes up behind its root."""
        if not path or path[-1] == len(path) - 1:
            return
        self.pool.copy_slots(
            (self.slot(root_offset + node), self.slot(root_offset + depth))
            for depth, node in enumerate(path)
            if node != depth
        )

    def commit(self, tokens: Sequence[int], length: int) -> None:
        """Advance, and release the blocks that only a tree needed."""
        self.advance(tokens, length)
        if len(self.blocks) > (needed := self.pool.blocks_for(length)):
            self._shrink(needed)

    def advance(self, tokens: Sequence[int], length: int) -> None:
        """Note that the first `length` tokens are computed and in place, and offer them for sharing."""
        size = self.pool.block_size
        for start in range(self.num_computed_tokens - self.num_computed_tokens % size, length, size):
            held = tuple(tokens[start : min(start + size, length)])
            self._file(start // size, self._last_hash, held)
            if len(held) == size:
                self._last_hash = next_hash(self._last_hash, held)
        self.num_computed_tokens = length

    def release(self) -> None:
        self._shrink(0)
        self.num_computed_tokens, self._last_hash, self.position_offset = 0, first_hash(self._salt, 0), 0

    def discard(self) -> None:
        """Release it, and keep none of its private blocks in the prefix cache."""
        self.pool.forget_private(self.blocks)
        self.release()

    def _walk(self, tokens: Sequence[int], end: int) -> Iterator[tuple[int, bytes, Tokens]]:
        """Each block's first offset, the hash of all before it, and its tokens. The last is not full."""
        size, parent = self.pool.block_size, first_hash(self._salt, self.position_offset_for(tokens))
        for start in range(0, end + 1, size):
            held = tuple(tokens[start : min(start + size, end)])
            yield start, parent, held
            parent = next_hash(parent, held)

    def _file(self, place: int, parent: bytes, tokens: Tokens) -> None:
        self.pool.index.file(self.blocks[place], parent, tokens)

    def _shrink(self, blocks: int) -> None:
        # From the end, so that a block is evicted before those that lead to it.
        while len(self.blocks) > blocks:
            self.pool.release(self.blocks.pop())
