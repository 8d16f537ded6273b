"""The prefix cache's index: finds blocks by the tokens that they hold."""

import hashlib
from array import array
from bisect import bisect_left, insort
from collections.abc import Sequence
from typing import NamedTuple

Tokens = tuple[int, ...]


class FullBlock(NamedTuple):
    """A block by what it holds, wherever that lies."""

    parent: bytes
    tokens: Tokens
    hash: bytes


def first_hash(salt: str, position_offset: int) -> bytes:
    # The tags keep any salt from hashing like a run of tokens.
    return hashlib.sha256(b"salt%d;" % position_offset + salt.encode()).digest()


def next_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(b"next" + parent + array("i", tokens).tobytes()).digest()


class PrefixIndex:
    """Blocks, full or not, filed under the hash of everything before them.

    Siblings are sorted by their tokens, so the longest match is next to where a newcomer would go.
    """

    def __init__(self) -> None:
        self._children: dict[bytes, list[tuple[Tokens, int]]] = {}
        self._filed: dict[int, tuple[bytes, Tokens]] = {}
        self._unsorted: dict[int, tuple[bytes, Tokens]] = {}

    def __contains__(self, block: int) -> bool:
        return block in self._filed or block in self._unsorted

    def file(self, block: int, parent: bytes, tokens: Tokens) -> None:
        """Offer a block whose first slots hold `tokens`, computed and in place."""
        self._unsorted[block] = parent, tokens

    def sort(self) -> None:
        """A search does this first. Every step files each request's last block, so it can be done ahead."""
        while self._unsorted:
            block, (parent, tokens) = self._unsorted.popitem()
            self.forget(block)
            self._filed[block] = parent, tokens
            insort(self._children.setdefault(parent, []), (tokens, block))

    def forget(self, block: int) -> None:
        self._unsorted.pop(block, None)
        if block not in self._filed:
            return
        parent, tokens = self._filed.pop(block)
        siblings = self._children[parent]
        del siblings[bisect_left(siblings, (tokens, block))]
        if not siblings:
            del self._children[parent]

    def longest_match(self, parent: bytes, tokens: Tokens) -> tuple[int, int]:
        """How many of `tokens` one block starts with, and that block."""
        self.sort()
        siblings = self._children.get(parent, [])
        place = bisect_left(siblings, (tokens, -1))
        neighbours = siblings[max(place - 1, 0) : place + 1]
        return max(((common_length(tokens, held), block) for held, block in neighbours), default=(0, -1))

    def is_redundant(self, block: int) -> bool:
        """Whether another block starts with all that this one holds."""
        self.sort()
        parent, tokens = self._filed[block]
        siblings = self._children[parent]
        place = bisect_left(siblings, (tokens, block))
        neighbours = siblings[max(place - 1, 0) : place + 2]
        return any(other != block and held[: len(tokens)] == tokens for held, other in neighbours)


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """By bisection, since comparing slices is far quicker than a loop over a long prompt."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return (
        len(first) if first == second else bisect_left(lengths, True, key=lambda n: first[:n] != second[:n])
    )
