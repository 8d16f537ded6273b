"""The size of a forward pass, in the units that its cost depends on."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Work(NamedTuple):
    rows: int = 0
    outputs: int = 0  # Rows that yield logits.
    requests: int = 0
    slots: int = 0  # Read from the cache.
    pairs: int = 0  # Of a row and a slot that it attends to.

    @classmethod
    def of(cls, requests: Iterable[tuple[int, int, int]]) -> "Work":
        """From each request's rows, outputs and length."""
        parts = [(rows, outputs, 1, length, rows * length) for rows, outputs, length in requests if rows]
        return cls(*map(sum, zip(*parts, strict=True)))

    @classmethod
    def mean(cls, passes: Sequence["Work"]) -> "Work":
        return cls(*(sum(column) // len(passes) for column in zip(*passes, strict=True)))
