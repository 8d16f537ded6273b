"""One grammar's reading of the output so far."""

from __future__ import annotations

import json
import re
import time
from dataclasses import dataclass

from llguidance import LLMatcher, LLParserLimits

from draftline_engine.constraints.grammars import Grammar
from draftline_engine.constraints.trial import fault_in
from draftline_engine.constraints.vocabulary import Vocabulary
from draftline_engine.errors import InvalidRequest

# Of processor time. Other requests wait for a mask, which usually takes well under a millisecond.
SLOW_MASK_SECONDS, MOST_MASK_SECONDS = 0.01, 0.25
REASON_END = 150  # Characters kept at each end of a long reason.
EXCERPT_LINE = re.compile(r"\s*(\d+ \||\|?\s*\^+$)")
PLACE_OF_SCHEMA = re.compile(r"at \d+\(\d+\): failed to compile JSON schema: ")


@dataclass(slots=True)
class Compiled:
    """What all parses of one grammar share, beside llguidance's lexer."""

    field: str
    uses: int = 0
    has_failed: bool = False
    is_slow: bool = False


class Parse:
    def __init__(self, matcher: LLMatcher, compiled: Compiled) -> None:
        self.compiled = compiled
        self._matcher = matcher
        self._mask_seconds = 0.0

    @classmethod
    def start(cls, grammar: Grammar, vocabulary: Vocabulary) -> Parse:
        # As a list of one, or a grammar that starts with a brace would be read as JSON.
        listed = json.dumps({"grammars": [{"lark_grammar": grammar.lark}]})
        if not (reason := fault_in(listed)):
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(vocabulary.for_llguidance, listed, log_level=0, limits=limits)
            # A warning names a part that would be ignored.
            reason = matcher.get_error() or next(iter(matcher.get_grammar_warnings()), "")
        if reason:
            raise InvalidRequest(f"{grammar.field} is invalid or not supported: {_one_line(reason)}")
        parse = cls(matcher, Compiled(grammar.field))
        first = parse.copy()
        first.next_tokens()  # Builds much of the lexer, which the copies share.
        if first.fault:
            raise InvalidRequest(first.fault)
        return parse

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped() and not self._matcher.is_error()

    @property
    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def fault(self) -> str | None:
        """Why it cannot go on, once it has met a limit on its work or a dead end."""
        is_too_slow = self._mask_seconds > MOST_MASK_SECONDS
        if not (
            reason := f"a token took over {MOST_MASK_SECONDS} s" if is_too_slow else self._matcher.get_error()
        ):
            return None
        self.compiled.has_failed = True
        return f"{self.compiled.field} is too complex, or cannot be met: {_one_line(reason)}"

    def copy(self) -> Parse:
        return Parse(self._matcher.deep_copy(), self.compiled)

    def take(self, token: int) -> bool:
        """Move past the token, if it fits."""
        return not self._matcher.is_stopped() and self._matcher.try_consume_tokens([token]) == 1

    def next_tokens(self) -> int:
        """As bits. Where text is forced, only the token that the tokenizer would write is set."""
        start = time.thread_time()
        mask = self._matcher.compute_bitmask()
        self._mask_seconds = time.thread_time() - start
        self.compiled.is_slow = self._mask_seconds > SLOW_MASK_SECONDS
        return int.from_bytes(mask, "little")


def _one_line(reason: str) -> str:
    """Without the excerpt of the grammar, which may be ours and not the caller's."""
    lines = (line.strip() for line in reason.splitlines() if not EXCERPT_LINE.match(line))
    text = " ".join(line for line in lines if line and line != "<non-verbose>")
    text = PLACE_OF_SCHEMA.sub("", text)
    return text if len(text) <= 2 * REASON_END else f"{text[:REASON_END]}...{text[-REASON_END:]}"
