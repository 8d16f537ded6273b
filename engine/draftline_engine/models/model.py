"""What the runner needs of a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from draftline_kernels import CacheLayout, Matrix, Ops, Rows
from draftline_kernels.recurrent import StateLayout

if TYPE_CHECKING:
    from torch import Tensor

# Functions that are called with hidden states in every forward pass, by layer. As in transformers'
# `hidden_states`, layer `i` is the input of decoder layer `i`, and `FINAL` is the output of the last norm.
Taps = Mapping[int, Callable[["Tensor"], object]]
FINAL = -1


class Tables(NamedTuple):
    """The embedding and the output head, which a draft model may borrow from its target."""

    embedding: Matrix = None
    head: Matrix = None


class Model(Protocol):
    @property
    def cache_layouts(self) -> Sequence[CacheLayout]:
        """That of the layers with full attention, and then that of any with a sliding window."""

    @property
    def state_layout(self) -> StateLayout | None:
        """That of any recurrent layers."""

    @property
    def context_length(self) -> int: ...

    @property
    def rope_switch(self) -> int | None:
        """For LongRoPE: a text that grows past this length is recomputed, with other frequencies."""

    @property
    def tables(self) -> Tables: ...

    def forward(self, ops: Ops[Rows], taps: Taps) -> Rows:
        """The logits of the step's output rows. Only the first rank makes them."""
