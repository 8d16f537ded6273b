"""The part of a stored tensor that a model asks for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class WeightSlice:
    """A checkpoint's tensor, or some of its rows and columns. A matrix is [outputs, inputs]."""

    name: str
    size: tuple[int, ...]
    rows: Sequence[int] | None = None  # In any order.
    columns: range | None = None
    is_transposed: bool = False  # The checkpoint stores it as [inputs, outputs].
    expert: tuple[int, int] | None = None  # Its index and their number, where one tensor holds all experts.
    may_be_zero: bool = False  # For a norm that is stored as its distance from 1.

    @property
    def stored_size(self) -> tuple[int, ...]:
        size = self.size[::-1] if self.is_transposed else self.size
        return (self.expert[1], *size) if self.expert else size

    @property
    def kept_rows(self) -> Sequence[int]:
        return range(self.size[0]) if self.rows is None else self.rows

    @property
    def kept_columns(self) -> range:
        return range(self.size[1]) if self.columns is None else self.columns

    @property
    def kept_size(self) -> tuple[int, ...]:
        cuts = zip((self.rows, self.columns), self.size, strict=False)
        return *(size if cut is None else len(cut) for cut, size in cuts), *self.size[2:]

    @property
    def bias(self) -> "WeightSlice":
        return WeightSlice(self.name.removesuffix("weight") + "bias", self.size[:1], self.rows)

    def cut(self, rows: Sequence[int]) -> "WeightSlice":
        return replace(self, rows=rows)


def shifted(span: range, distance: int) -> range:
    return range(span.start + distance, span.stop + distance)
