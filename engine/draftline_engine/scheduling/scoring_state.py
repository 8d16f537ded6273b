"""A request that scores the end of its prompt, and generates nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from draftline_engine.scheduling.request_state import BAD_LOGITS, RequestState
from draftline_engine.tree import Candidates
from draftline_engine.update import Ending, Logprobs, Token, Update
from draftline_kernels import Backend

if TYPE_CHECKING:
    from torch import Tensor


class ScoringState(RequestState):
    """It is a prefill whose chunks yield logits, so it never holds more of them than one step computes."""

    @cached_property
    def scores(self) -> list[Logprobs]:
        return []

    @property
    def reusable_tokens(self) -> Sequence[int]:
        return self.tokens[: self._next]

    @property
    def num_uncomputed_tokens(self) -> int:
        return super().num_uncomputed_tokens - 1  # The last token predicts nothing.

    def rows_to_score(self, count: int) -> int:
        """How many of the next `count` rows, from their end, predict a token that is not scored yet."""
        return max(0, self.table.num_computed_tokens + count + 1 - self._next)

    def score(self, logits: Tensor, backend: Backend) -> None:
        if not len(logits):
            return
        tops = dict.fromkeys(range(len(logits)), self.request.sampling.logprobs or 1)
        logprobs = backend.logprobs(logits, tops, backend.indices(self.tokens[self._next :][: len(logits)]))
        for row in tops:
            self.scores.append(Logprobs(*logprobs(row)))
            if math.isnan(self.scores[-1].chosen):
                self.ending, self.reason = Ending.ERROR, BAD_LOGITS
                return
        if self._next == len(self.tokens):
            self.ending = Ending.ANSWERED

    def update(self, tokens: Sequence[Token] = (), proposal: Candidates | None = None) -> Update:
        return replace(super().update(), scores=self.scores)

    @property
    def _next(self) -> int:
        """The offset of the first token that is not scored yet."""
        return len(self.tokens) - self.request.scored_tokens + len(self.scores)
