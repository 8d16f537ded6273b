"""The interface between models and hardware."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol, Self

from draftline_kernels.draw import Draw, Ranking
from draftline_kernels.host import free_memory, trim_heap
from draftline_kernels.ops import Matrix, Ops
from draftline_kernels.step import Step

if TYPE_CHECKING:
    from torch import Tensor

    from draftline_kernels.fp8 import Weight

STEADY_ROWS = 512  # A step with at most this many may be replayed, so what it reads must keep its address.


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
    is_latent: bool = False  # A value is the end of its key, and is held once.

    @property
    def head_width(self) -> int:
        return self.key_width + (0 if self.is_latent else self.value_width)

    @property
    def values_per_slot(self) -> int:
        return self.layers * self.heads * self.head_width


@dataclass(frozen=True, slots=True)
class Precision:
    """How one model is held."""

    bits: int = 16  # Of a weight: 16, or 8 or 4 as `draftline_kernels.quantization` rounds them.
    prefers_fp16: bool = False  # Its checkpoint is fp16. A backend that has only bf16 rounds it.
    fp8_group: int = 0  # If set, FP8 weights stay as they are, with a scale for this many inputs.

    @property
    def weight_bytes(self) -> float:
        """With its share of a scale."""
        if self.fp8_group:
            return 1 + 4 / self.fp8_group
        return 2 if self.bits == 16 else self.bits / 8 + 2 / 32

    @property
    def name(self) -> str:
        return "fp8" if self.fp8_group else "16-bit" if self.bits == 16 else f"int{self.bits}"


class Cache(Protocol):
    """A pool of slots. Slot `s` lies in block `s // block_size`."""

    def copy_slots(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        """Copy in every layer, reading all sources before writing any destination."""


class Backend(ABC):
    """Holds weights and caches, runs forward passes, and samples."""

    name: str
    precision = Precision()
    deterministic = True
    uses_host_memory = True

    # Defaults that suit a CPU.
    max_default_blocks = 4096
    default_prompt_budget = 192
    default_draft_bits: int | None = 8  # `None` is as the checkpoint has them.
    working_bytes = 512 * 2**20  # Activations, logits, and one weight as it is being loaded.

    def with_precision(self, precision: Precision) -> Self:
        backend = copy.copy(self)
        backend.precision = precision
        return backend

    @property
    def for_tables(self) -> Self:
        """For embeddings and the output matrix, whose errors reach the logits directly."""
        return self.with_precision(replace(self.precision, bits=max(8, self.precision.bits), fp8_group=0))

    @property
    def unrounded(self) -> Self:
        """For small weights whose errors would be costly, such as a router's."""
        return self.with_precision(replace(self.precision, bits=16, fp8_group=0))

    @property
    def description(self) -> str:
        """What, besides the release and the weights, decides the last bits of the logits."""
        return f"{self.name} ({self.precision.name})"

    def working_bytes_for(self, layout: CacheLayout) -> int:
        """What a model with that cache adds to `working_bytes`."""
        return 0

    def free_memory(self) -> int:
        """Bytes left for weights and caches."""
        return free_memory()

    def release_working_memory(self) -> None:
        """Between steps: give back the host's memory that steps have used. The next one takes it again."""
        trim_heap()

    @property
    def weight_bytes(self) -> float:
        """Bytes that one weight takes once loaded."""
        return self.precision.weight_bytes

    @property
    @abstractmethod
    def cache_value_bytes(self) -> int:
        """Bytes that one element of a key or a value takes."""

    def matrix(self, weight: Weight) -> Matrix:
        """A copy of an [outputs, inputs] weight, for `linear` and `embed`."""
        return self.stack(1, lambda _: weight)

    @abstractmethod
    def stack(self, count: int, weight_at: Callable[[int], Weight]) -> Matrix:
        """Copies of weights of one size and kind. They are asked for one at a time, to spare memory."""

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
