"""What a caller asks for. `inference.proto` describes each field."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

TOOL_NAME = r"[A-Za-z0-9_.-]{1,128}"
NO_PARAMETERS = '{"type": "object", "properties": {}, "additionalProperties": false}'


class Tool(NamedTuple):
    name: str
    description: str = ""
    parameters: str = ""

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


class Message(NamedTuple):
    role: str
    content: str
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""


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

    @property
    def constraints(self) -> dict[str, str]:
        """Those that are set, by name."""
        given = {"json_schema": self.json_schema, "regex": self.regex, "grammar": self.grammar}
        return {name: text for name, text in given.items() if text is not None}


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

    @property
    def may_call(self) -> bool:
        return bool(self.tools) and self.tool_choice.mode != "none"

    @property
    def is_constrained(self) -> bool:
        return self.may_call or bool(self.sampling.constraints)


@dataclass(frozen=True, slots=True)
class GenerationDefaults:
    """What a model's `generation_config.json` says about the fields that a request leaves unset."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    eos_token_ids: frozenset[int] = frozenset()
