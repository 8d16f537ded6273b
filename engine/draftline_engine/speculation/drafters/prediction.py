"""Drafts from the caller's guess at the answer, and finds its place in it again after an edit."""

from collections.abc import Iterator
from typing import NamedTuple

from draftline_engine.scheduling.request_state import RequestState
from draftline_engine.speculation.arrays import Ints
from draftline_engine.speculation.contexts import CONTEXT_LENGTH, as_strings
from draftline_engine.speculation.draft import NO_GUESSES, DraftBatch, Guesses
from draftline_engine.speculation.drafter import Drafter
from draftline_engine.text.search import as_characters

EVEN_ODDS_MATCH = 2  # Tokens. The odds grow with the square of a match's length.
SURE_MATCH = 4  # A shorter one may be chance, and does not move the place.
MAX_FOLLOWED = 64  # Of a longer backlog, only the last tokens are read.


class Match(NamedTuple):
    length: int
    end: int  # Where the next token is.


class Prediction:
    """One request's predicted tokens, as characters, and the place that its output has reached in them."""

    def __init__(self, state: RequestState) -> None:
        prompt = state.request.prompt_tokens
        # With the prompt's end in front, the start of the output is a long match like any other.
        self.text = as_characters([*prompt[-CONTEXT_LENGTH:], *state.request.predicted_tokens])
        self._place = min(len(prompt), CONTEXT_LENGTH)
        self._followed = len(prompt)

    def follow(self, tokens: list[int]) -> None:
        for end in range(max(self._followed, len(tokens) - MAX_FOLLOWED) + 1, len(tokens) + 1):
            match = self.find(as_characters(tokens[max(0, end - CONTEXT_LENGTH) : end]))
            if match.length >= SURE_MATCH:
                self._place = match.end
        self._followed = len(tokens)

    def find(self, context: str) -> Match:
        """The longest match of the context's end: the first from the place on, or else the last before it."""
        match, text, stop = Match(0, self._place), self.text, len(self.text) - 1
        for length in range(1, len(context) + 1):
            start = text.find(context[-length:], max(0, self._place - length), stop)
            if start < 0 and (start := text.rfind(context[-length:], 0, min(self._place, stop))) < 0:
                break
            match = Match(length, start + length)
        return match


class PredictionDrafter(Drafter):
    name = "prediction"

    def __init__(self) -> None:
        self._predictions: dict[RequestState, Prediction] = {}

    def applies_to(self, drafts: DraftBatch) -> bool:
        return any(state.request.predicted_tokens for state in drafts.states)

    def guess(self, drafts: DraftBatch, nodes: Ints) -> Guesses:
        return Guesses.of(self._guesses(drafts, nodes)) if self.applies_to(drafts) else NO_GUESSES

    def release(self, state: RequestState) -> None:
        self._predictions.pop(state, None)

    def _guesses(self, drafts: DraftBatch, nodes: Ints) -> Iterator[tuple[int, int, float]]:
        for draft, own in drafts.by_draft(nodes).items():
            if not (state := drafts.states[draft]).request.predicted_tokens:
                continue
            prediction = self._predictions.get(state) or self._predictions.setdefault(
                state, Prediction(state)
            )
            prediction.follow(state.tokens)
            for node, context in zip(own, as_strings(drafts.contexts[own]), strict=True):
                if (match := prediction.find(context)).length:
                    odds = (match.length / EVEN_ODDS_MATCH) ** 2
                    yield node, ord(prediction.text[match.end]), odds / (1 + odds)
