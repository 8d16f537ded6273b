"""What a caller asks for. `inference.proto` describes each field."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Message(NamedTuple):
    role: str
    content: str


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


@dataclass(frozen=True, slots=True)
class Request:
    prompt_tokens: Sequence[int]
    generated_tokens: Sequence[int] = ()
    max_output_tokens: int | None = None
    sampling: SamplingParams = field(default_factory=SamplingParams)
    cache_salt: str = ""
    max_lookahead_k: int | None = None


@dataclass(frozen=True, slots=True)
class GenerationDefaults:
    """What a model's `generation_config.json` says about the fields that a request leaves unset."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    eos_token_ids: frozenset[int] = frozenset()
