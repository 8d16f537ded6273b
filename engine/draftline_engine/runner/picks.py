"""The target's tokens after some rows of logits, which the device may still be sampling."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from draftline_engine.update import Logprobs
from draftline_kernels import Backend, Draw

if TYPE_CHECKING:
    from torch import Tensor


class Picks:
    """Making one only starts the work, so tokens and log probabilities come back after one wait."""

    def __init__(
        self, backend: Backend, logits: Tensor, draws: Sequence[Draw], tops: Mapping[int, int]
    ) -> None:
        """`tops` has the rows that need log probabilities, each with its number of alternatives."""
        self._ranking = backend.start_sampling(logits, draws, 1)
        if tops:
            self._logprobs = backend.logprobs(logits, tops, self._ranking.best)

    @cached_property
    def tokens(self) -> list[int]:
        tokens: list[int] = self._ranking.result()[0][:, 0].tolist()
        return tokens

    def logprobs(self, row: int) -> Logprobs:
        return Logprobs(*self._logprobs(row))
