"""The interface between models and hardware."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeAlias, TypeVar

from draftline_kernels.draw import Draw, Ranking
from draftline_kernels.host import free_memory
from draftline_kernels.step import Step

if TYPE_CHECKING:
    from torch import Tensor

# A weight in a backend's own layout. Only the backend that made it looks inside.
Matrix: TypeAlias = Any

# Activations, [rows, width]. Models only pass them on, which lets a backend record a forward pass.
Rows = TypeVar("Rows")


class BackendError(Exception):
    """A backend cannot run here. The message is one line, with the cause and the remedy."""


@dataclass(frozen=True, slots=True)
class CacheLayout:
    """What a model keeps for each token."""

    layers: int
    heads: int
    key_width: int
    value_width: int
    group: int = 1  # Query heads for each of the cache's.

    @property
    def values_per_slot(self) -> int:
        return self.layers * self.heads * (self.key_width + self.value_width)


@dataclass(frozen=True, slots=True)
class Precision:
    """How one model is held."""

    bits: int = 16  # Of a weight: 16, or 8 or 4 as `draftline_kernels.quantization` rounds them.
    prefers_fp16: bool = False  # Its checkpoint is fp16. A backend that has only bf16 rounds it.

    @property
    def weight_bytes(self) -> float:
        """With its share of a scale."""
        return 2 if self.bits == 16 else self.bits / 8 + 2 / 32

    @property
    def name(self) -> str:
        return "16-bit" if self.bits == 16 else f"int{self.bits}"


class Cache(Protocol):
    """A pool of slots. Slot `s` lies in block `s // block_size`."""

    def copy_slots(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        """Copy in every layer, reading all sources before writing any destination."""


class Ops(Protocol[Rows]):
    """The operations of a forward pass, bound to one step and one cache."""

    def embed(self, table: Matrix) -> Rows:
        """The table's row for each of the step's tokens."""

    def linear(self, x: Rows, weight: Matrix, bias: Tensor | None = None) -> Rows:
        """`x @ weight.T + bias`."""

    def logits(self, x: Rows, weight: Matrix) -> Rows:
        """`x @ weight.T`, not rounded below fp32."""
        return self.linear(x, weight)

    def rms_norm(self, x: Rows, weight: Tensor, epsilon: float) -> Rows:
        """`x / sqrt(mean(x * x) + epsilon) * weight`."""

    def add_rms_norm(self, x: Rows, residual: Rows, weight: Tensor, epsilon: float) -> Rows:
        """Add `x` to `residual` in place, and return the norm of the sum."""

    def gated_silu(self, x: Rows) -> Rows:
        """`silu(gate) * up`, where `x` is the two side by side."""

    def rotate_and_store(self, qkv: Rows, layer: int, rotary: Tensor) -> Rows:
        """Rotate queries and keys, write keys and values to their slots, and return the queries.

        `rotary` is [positions, 2, n]: cosines, then sines. Element `i < n` of a head turns with
        element `n + i`, and the rest of the head stays as it is.
        """

    def attend(self, queries: Rows, layer: int, scale: float) -> Rows:
        """Attention over the slots that each row may see. Neighbouring heads share a cache head."""

    def outputs(self, x: Rows) -> Rows:
        """Only the step's output rows."""


class Backend(ABC):
    """Holds weights and caches, runs forward passes, and samples."""

    name: str
    precision = Precision()

    # Defaults that suit a CPU.
    max_default_blocks = 4096
    default_prompt_budget = 192
    default_draft_bits = 8
    working_bytes = 512 * 2**20  # Activations, logits, and one weight as it is being loaded.

    def with_precision(self, precision: Precision) -> Self:
        backend = copy.copy(self)
        backend.precision = precision
        return backend

    @property
    def for_tables(self) -> Self:
        """For embeddings and the output matrix, whose errors reach the logits directly."""
        return self.with_precision(replace(self.precision, bits=max(8, self.precision.bits)))

    @property
    def description(self) -> str:
        """What, besides the release and the weights, decides the last bits of the logits."""
        return f"{self.name} ({self.precision.name})"

    def free_memory(self) -> int:
        """Bytes left for weights and caches."""
        return free_memory()

    @property
    def weight_bytes(self) -> float:
        """Bytes that one weight takes once loaded."""
        return self.precision.weight_bytes

    @property
    @abstractmethod
    def cache_value_bytes(self) -> int:
        """Bytes that one element of a key or a value takes."""

    @abstractmethod
    def matrix(self, weight: Tensor) -> Matrix:
        """A copy of an [outputs, inputs] weight, for `linear` and `embed`."""

    @abstractmethod
    def constant(self, values: Tensor) -> Tensor:
        """An fp32 copy of a bias, a norm's weight or a rotary table."""

    @abstractmethod
    def cache(self, layout: CacheLayout, blocks: int, block_size: int) -> Cache:
        """A pool whose slots hold nothing in particular."""

    @abstractmethod
    def compile(self, forward: Callable[[Ops[Any]], Any], cache: Any) -> Callable[[Step], Tensor]:
        """Turn a forward pass into a function from a step to fp32 logits, [outputs, vocabulary].

        `forward` must make the same calls every time. The logits last until the next step.
        """

    @abstractmethod
    def sample(self, logits: Tensor, draws: Sequence[Draw], ranks: int) -> Ranking:
        """The `ranks` best tokens of each row, as `draftline_kernels.draw` defines them."""
