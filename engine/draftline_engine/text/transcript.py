"""The stop rules, and the text that they let through."""

from collections.abc import Collection, Sequence

from draftline_engine.text.detokenizer import Detokenizer
from draftline_engine.update import Ending


class Transcript:
    """Takes a request's output one token at a time, so that an accepted run cannot overshoot an end."""

    def __init__(
        self, detokenizer: Detokenizer, stop_strings: Sequence[str], stop_tokens: Collection[int], limit: int
    ) -> None:
        self.ending: Ending | None = None
        self.remaining = limit
        self._detokenizer = detokenizer
        self._stop_strings = stop_strings
        self._stop_tokens = stop_tokens
        self._held = ""  # What may yet turn out to start a stop string.

    def push(self, token: int) -> str:
        """The text that is now safe to send. Sets `ending` if this token is the last."""
        self.remaining -= 1
        text = self._held
        if token in self._stop_tokens:
            self.ending = Ending.STOP
        else:
            text += self._detokenizer.push(token)
            self.ending = None if self.remaining else Ending.LENGTH
        if self.ending:
            text += self._detokenizer.flush()

        if starts := [start for stop in self._stop_strings if (start := text.find(stop)) >= 0]:
            self.ending = Ending.STOP
            return text[: min(starts)]
        safe = len(text) if self.ending else self._safe_length(text)
        self._held = text[safe:]
        return text[:safe]

    def _safe_length(self, text: str) -> int:
        for start in range(len(text) if self._stop_strings else 0):
            tail = text[start:]
            if any(stop.startswith(tail) for stop in self._stop_strings):
                return start
        return len(text)
