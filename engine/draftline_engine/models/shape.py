"""What an architecture provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from draftline_engine.paged_model import Model
from draftline_kernels import Backend, CacheLayout

# Reads one tensor by its name in the checkpoint.
Weights = Callable[[str], Tensor]


class Unsupported(Exception):
    """Names a part of a config that would change the output, and that we do not implement."""


class Shape(ABC):
    """A model without its weights, made from a config. Its constructor raises `Unsupported`."""

    cache_layout: CacheLayout
    context_length: int
    embedding_rows: int

    @abstractmethod
    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The name and size of every tensor that `build` reads."""

    @abstractmethod
    def build(self, weights: Weights, backend: Backend) -> Model: ...

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.tensors().values()))

    def weight_bytes(self, backend: Backend) -> int:
        tables = sum(math.prod(size) for size in self.tensors().values() if size[0] == self.embedding_rows)
        return int(
            backend.weight_bytes * (self.parameters - tables) + backend.for_tables.weight_bytes * tables
        )
