"""The stop rules, and the text that they let through."""

import codecs
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType

from draftline_engine.constraints.guide import Guide
from draftline_engine.text.detokenizer import Detokenizer
from draftline_engine.text.search import any_of
from draftline_engine.text.tag_stripper import TagStripper
from draftline_engine.update import Ending

FIRST_STAND_IN = 0xD800  # Lone surrogates, which no decoded text holds.


class StopChecker:
    """Takes a request's output one token at a time, so that an accepted run cannot overshoot an end."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        stop_strings: Sequence[str],
        stop_tokens: Collection[int],
        limit: int,
        silent_tokens: Mapping[str, int] = MappingProxyType({}),
    ) -> None:
        """`silent_tokens` are the special tokens that the stop strings name. They have no text to match."""
        self._stand_ins = {token: chr(FIRST_STAND_IN + i) for i, token in enumerate(silent_tokens.values())}
        if silent_tokens:
            names = any_of(silent_tokens)
            stop_strings = [
                *stop_strings,
                *(names.sub(lambda m: self._stand_ins[silent_tokens[m[0]]], s) for s in stop_strings),
            ]
        self.ending: Ending | None = None
        self.remaining = limit
        self.call_tokens: deque[int] = deque()  # Kept from the text while they may be tool calls.
        self._detokenizer = detokenizer
        self._stop_strings = stop_strings
        self._stop_initials = {stop[0] for stop in stop_strings}
        self._stop_tokens = stop_tokens
        self._is_plain = not stop_strings  # Nothing is ever held back.
        self._reasoning_decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stripper: TagStripper | None = None
        self._held = ""  # Text that is held back, since it may be the start of a stop string.

    def push(self, token: int, guide: Guide | None = None) -> str:
        """The answer's text that is now safe to send. Sets `ending` if this token is the last."""
        if self._is_plain and not guide and self.remaining > 1 and token not in self._stop_tokens:
            self.remaining -= 1
            return self._detokenizer.push(token)
        self._is_plain = self._is_plain and not guide
        text = self._push(token, guide)
        return text.translate(dict.fromkeys(map(ord, self._stand_ins.values()))) if self._stand_ins else text

    def reasoning(self, guide: Guide) -> str:
        """The reasoning that the same token brought. Stop strings do not apply to it."""
        unsent = guide.unsent_reasoning if self.ending else b""
        is_final = bool(self.ending) or guide.is_answer
        return self._reasoning_decoder.decode(guide.reasoning + unsent, is_final)

    def _push(self, token: int, guide: Guide | None) -> str:
        self.remaining -= 1
        if token in self._stop_tokens or (guide and guide.has_ended):
            self.ending = Ending.STOP
        else:
            self.call_tokens.append(token)
            is_complete = guide and guide.is_complete
            self.ending = Ending.STOP if is_complete else None if self.remaining else Ending.LENGTH
        text = ""
        if guide and not guide.is_answer:
            self.call_tokens.clear()
            text = guide.spill.decode(errors="replace")
            if not self._stripper and guide.answer_tags:
                self._stripper = TagStripper(*guide.answer_tags)
        kept = guide.call_length if guide and (guide.is_calling or not self.ending) else 0
        while len(self.call_tokens) > kept:
            sent = self.call_tokens.popleft()
            text += self._detokenizer.push(sent) + self._stand_ins.get(sent, "")
        if self.ending:
            text += self._detokenizer.flush()
            text += guide.lead.decode(errors="replace") if guide and kept else ""
        if self._stripper:
            text = self._stripper.push(text)
            self.ending = Ending.STOP if self._stripper.is_closed else self.ending

        text = self._held + text
        if starts := [start for stop in self._stop_strings if (start := text.find(stop)) >= 0]:
            self.ending = Ending.STOP
            return text[: min(starts)]
        safe = len(text) if self.ending else self._safe_length(text)
        self._held = text[safe:]
        return text[:safe]

    def _safe_length(self, text: str) -> int:
        for start, initial in enumerate(text if self._stop_strings else ""):
            if initial in self._stop_initials and any(s.startswith(text[start:]) for s in self._stop_strings):
                return start
        return len(text)
