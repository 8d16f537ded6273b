"""What a step hands back."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from operator import add
from typing import NamedTuple, Self

from draftline_engine.request import Extended, ToolCall
from draftline_engine.tree import Candidates


class Ending(Enum):
    STOP = "stop"
    LENGTH = "length"
    TOOL_CALLS = "tool_calls"
    ANSWERED = "answered"  # A proposal, a verification or a score is done, and the output goes on.
    CANCELLED = "cancelled"
    ERROR = "error"  # The fault is not the request's. The update has the reason.
    INVALID = "invalid"  # A constraint could not be followed. The update has the reason.

    @property
    def ends_output(self) -> bool:
        return self in (Ending.STOP, Ending.LENGTH, Ending.TOOL_CALLS)


class Logprobs(NamedTuple):
    """Of the target's own distribution, before penalties, bias and temperature."""

    chosen: float
    top: Sequence[tuple[int, float]]


class _Token(NamedTuple):
    id: int
    text: str  # May lag, by half a character or by the start of a possible stop string.
    accepted: bool  # A drafter proposed it. Otherwise it is a correction or a bonus.
    logprobs: Logprobs | None = None
    tool_calls: Sequence[ToolCall] = ()  # With the last token.


class Token(Extended, _Token):
    reasoning_text: str  # For a request that sets `reasoning`, or a model whose markers have no text.

    def __new__(
        cls,
        id: int,
        text: str,
        accepted: bool,
        logprobs: Logprobs | None = None,
        tool_calls: Sequence[ToolCall] = (),
        *,
        reasoning_text: str = "",
    ) -> Self:
        token = tuple.__new__(cls, (id, text, accepted, logprobs, tool_calls))
        token.reasoning_text = reasoning_text
        return token


class Usage(NamedTuple):
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    output_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    target_steps: int = 0

    def plus(self, other: "Usage") -> "Usage":
        return Usage._make(map(add, self, other))


@dataclass(slots=True)
class Update:
    """What one step did for one request. The update with an `ending` is its last."""

    request_id: Hashable
    tokens: Sequence[Token]
    ending: Ending | None
    seed: int
    usage: Usage  # So far.
    queue_seconds: float
    proposal: Candidates | None = None
    reason: str = ""
    scheduled_at: float = 0.0  # When it left the queue, by `time.monotonic`, which processes share.
    reasoning_tokens: int = 0  # Of `usage.output_tokens`.
    unenforced_keywords: Sequence[str] = ()  # JSON pointers into lenient schemas. In the first update.
    scores: Sequence[Logprobs] = ()  # One for each of a request's `scored_tokens`.
    accepted_by_drafter: Mapping[str, int] = field(default_factory=dict)  # So far, by the drafter's name.
