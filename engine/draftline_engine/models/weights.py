"""How an architecture asks for its weights. The same requests count them, check them and load them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from draftline_engine.checkpoint.weight_slice import WeightSlice
from draftline_engine.models.model import Tables
from draftline_kernels import Backend, Matrix, Ops, Rows


class Indivisible(Exception):
    """Names a size that the number of ranks does not divide."""


class WeightRole(Enum):
    """Decides how far a matrix may be quantized."""

    LAYER = auto()  # As the settings say.
    TABLE = auto()  # An embedding or a head: at least 8 bits.
    UNROUNDED = auto()  # Always 16 bits.

    def holder(self, backend: Backend) -> Backend:
        return {
            WeightRole.LAYER: backend,
            WeightRole.TABLE: backend.for_tables,
            WeightRole.UNROUNDED: backend.unrounded,
        }[self]


class Shard(NamedTuple):
    """One rank's part of a model."""

    rank: int = 0
    world_size: int = 1
    all_reduce: Callable[[Tensor], None] | None = None  # Replaces each rank's rows by the sum of all.

    def split(self, count: int, key: str, unit: int = 1) -> range:
        """This rank's range, when `count` items of `unit` rows each are split evenly.

        `key` is the config's name for `count`.
        """
        if count % self.world_size:
            raise Indivisible(f"{key} is {count}")
        size = count // self.world_size * unit
        return range(self.rank * size, (self.rank + 1) * size)

    def reduced(self, ops: Ops[Rows], own: Rows) -> Rows:
        if self.all_reduce:
            ops.apply(own, self.all_reduce)
        return own


UNSHARDED = Shard()


class Linear(NamedTuple):
    matrix: Matrix
    order: Tensor | None = None  # With GPTQ's act-order: the input that each of the matrix's columns takes.


class Weights(ABC):
    """Slices that are given together are concatenated along their rows."""

    def __init__(self, shard: Shard, target_tables: Tables | None = None) -> None:
        self.shard = shard
        self.target_tables = target_tables or Tables()  # For a draft model that has none of its own.

    @abstractmethod
    def constant(self, *parts: WeightSlice) -> Tensor: ...

    @abstractmethod
    def computed(self, count: int, make: Callable[[], Tensor]) -> Tensor:
        """A constant with that many elements, which is not in the checkpoint."""

    @abstractmethod
    def stack(
        self, matrices: Sequence[Sequence[WeightSlice]], role: WeightRole = WeightRole.LAYER
    ) -> Matrix: ...

    def matrix(self, *parts: WeightSlice, role: WeightRole = WeightRole.LAYER) -> Matrix:
        return self.stack([parts], role)

    def linear(self, parts: Sequence[WeightSlice]) -> Linear:
        """As `matrix`, for a caller that can reorder its inputs."""
        return Linear(self.matrix(*parts))

    def fusible(self, parts: Sequence[WeightSlice]) -> list[Sequence[WeightSlice]]:
        """The runs of slices that are quantized alike, and so can share a matrix."""
        return [parts]

    def filled(self, count: int, value: float) -> Tensor:
        return self.computed(count, lambda: torch.full((count,), float(value)))

    def norm(self, name: str, width: int) -> Tensor:
        return self.constant(WeightSlice(f"{name}.weight", (width,)))

    def centered_norm(self, name: str, width: int) -> Tensor:
        """One that is stored as its distance from 1."""
        return 1 + self.constant(WeightSlice(f"{name}.weight", (width,), may_be_zero=True))
