"""What a caller asks for. `inference.proto` describes each field."""

import secrets
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

TOOL_NAME = r"[A-Za-z0-9_.-]{1,128}"
NO_PARAMETERS = '{"type": "object", "properties": {}, "additionalProperties": false}'


def random_seed() -> int:
    """Short enough to survive a JSON client that reads numbers as doubles."""
    return secrets.randbits(53)


class Extended:
    """For a released NamedTuple, which must keep its length. Newer data is in attributes beside its items."""

    def _replace(self, **changes: Any) -> Any:
        extras = {name: changes.pop(name, value) for name, value in vars(self).items()}
        return type(self)(*super()._replace(**changes), **extras)  # type: ignore[misc]  # The tuple has it.


class _Tool(NamedTuple):
    name: str
    description: str = ""
    parameters: str = ""


class Tool(Extended, _Tool):
    lenient: bool

    def __new__(
        cls, name: str, description: str = "", parameters: str = "", *, lenient: bool = False
    ) -> Self:
        tool = super().__new__(cls, name, description, parameters)
        tool.lenient = lenient
        return tool

    @property
    def schema(self) -> str:
        return self.parameters or NO_PARAMETERS


class ToolChoice(NamedTuple):
    mode: Literal["auto", "none", "required"] = "auto"
    name: str = ""
    single_call: bool = False

    @property
    def is_required(self) -> bool:
        return self.mode == "required" or bool(self.name)


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str


class _Message(NamedTuple):
    role: str
    content: str
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""


class Message(Extended, _Message):
    reasoning_text: str

    def __new__(
        cls,
        role: str,
        content: str,
        tool_calls: Sequence[ToolCall] = (),
        tool_call_id: str = "",
        *,
        reasoning_text: str = "",
    ) -> Self:
        message = super().__new__(cls, role, content, tool_calls, tool_call_id)
        message.reasoning_text = reasoning_text
        return message


@dataclass(frozen=True, slots=True)
class Reasoning:
    """Asks for the reasoning apart from the answer. `None` leaves a setting to the model."""

    enabled: bool | None = None
    max_tokens: int | None = None

    @property
    def budget(self) -> int:
        return (
            0 if self.enabled is False else sys.maxsize if self.max_tokens is None else int(self.max_tokens)
        )


@dataclass(frozen=True, slots=True)
class ChatOptions:
    """What the chat template needs beside the messages and the tools."""

    reasoning: Reasoning | None = None
    template_arguments: str = ""
    continue_final_message: bool = False
    reasoning_effort: str = ""  # One of OpenAI's levels, for a template that reads it.


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """`None` takes the model's default, and for `seed` a random one."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    json_schema: str | None = None
    regex: str | None = None
    grammar: str | None = None
    lenient_schema: bool = False

    @property
    def constraints(self) -> dict[str, str]:
        """Those that are set, by name."""
        given = {"json_schema": self.json_schema, "regex": self.regex, "grammar": self.grammar}
        return {name: text for name, text in given.items() if text is not None}


@dataclass(frozen=True, slots=True)
class Tenant:
    """Tenants that have work get tokens in proportion to their weights."""

    name: str = ""
    weight: float = 1.0
    max_priority: int = 0  # Up to this, a request's priority also counts against other tenants.


@dataclass(frozen=True, slots=True)
class Request:
    prompt_tokens: Sequence[int]
    generated_tokens: Sequence[int] = ()
    max_output_tokens: int | None = None
    sampling: SamplingParams = field(default_factory=SamplingParams)
    cache_salt: str = ""
    max_lookahead_k: int | None = None
    tools: Sequence[Tool] = ()  # As the prompt presents them.
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    reasoning: Reasoning | None = None
    shows_calls: bool = False  # The prompt holds earlier calls, which the model may be tempted to copy.
    repeats_prompt: bool = False  # It is a further choice, so its prompt does not count in the usage.
    scored_tokens: int = 0  # If set, that many of the prompt's last tokens are scored, and none is generated.
    predicted_tokens: Sequence[int] = ()  # The caller's guess at the output. It only serves as a draft.
    priority: int = 0  # Higher is sooner.
    tenant: Tenant = Tenant()

    @property
    def may_call(self) -> bool:
        return bool(self.tools) and self.tool_choice.mode != "none"

    @property
    def is_constrained(self) -> bool:
        return self.may_call or bool(self.sampling.constraints)

    @property
    def forbids_calls(self) -> bool:
        return (self.shows_calls or bool(self.tools)) and not self.may_call

    @property
    def is_guided(self) -> bool:
        return self.is_constrained or self.forbids_calls or self.reasoning is not None


@dataclass(frozen=True, slots=True)
class GenerationDefaults:
    """What a model's `generation_config.json` says about the fields that a request leaves unset."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    eos_token_ids: frozenset[int] = frozenset()
