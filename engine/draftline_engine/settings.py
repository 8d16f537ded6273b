"""What an engine is made from. `docs/configuration.md` describes each setting."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from draftline_engine.errors import LoadError
from draftline_engine.limits import MAX_LOOKAHEAD

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MTP = "mtp"  # As a draft model: the target's own multi-token prediction layer.
SELF, SELF_DRAFT_BITS = "self", 4  # As a draft model: the target with fewer bits.
WEIGHT_BITS = {"16bit": 16, "int8": 8, "int4": 4}
WEIGHTS = ("auto", *WEIGHT_BITS)
KV_CACHE_BITS = (16, 8)


def parse_speculation(text: str) -> tuple[str, int]:
    """The mode's name, and the K of `fixed:K`, which is 0 for the other modes."""
    if text in ("auto", "ladder", "off"):
        return text, 0
    if (match := re.fullmatch(r"fixed:(\d+)", text)) and 1 <= int(match[1]) <= MAX_LOOKAHEAD:
        return "fixed", int(match[1])
    raise ValueError(f"must be auto, off, ladder, or fixed:K with K from 1 to {MAX_LOOKAHEAD}")


@dataclass(frozen=True, slots=True)
class EngineSettings:
    """`None` leaves a setting to be worked out from the model and the machine."""

    model: str = DEFAULT_MODEL
    draft_model: str | None = None
    speculation: str = "auto"
    weights: str = "auto"
    draft_weights: str = "auto"
    backend: str = "auto"
    cpu_isa: str = "auto"
    deterministic: bool = False
    kv_blocks: int | None = None
    block_size: int = 16
    max_running: int = 64
    prompt_budget: int | None = None
    threads: int | None = None
    tensor_parallel: int = 1
    kv_cache_bits: int = 16
    draft_table_seconds: int = 600
    cache_dir: str | None = None
    cache_dir_size: int | None = None  # In bytes.
    recurrent_states: int | None = None

    def __post_init__(self) -> None:
        counts = "kv_blocks", "block_size", "max_running", "prompt_budget", "threads", "tensor_parallel"
        for name in (*counts, "recurrent_states"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise LoadError(f"{name} must be at least 1, but is {value}")
        for name in ("weights", "draft_weights"):
            if (value := getattr(self, name)) not in WEIGHTS:
                raise LoadError(f"{name} must be one of {', '.join(WEIGHTS)}, but is {value!r}")
        if self.kv_cache_bits not in KV_CACHE_BITS:
            raise LoadError(f"kv_cache_bits must be 16 or 8, but is {self.kv_cache_bits!r}")
        for name in ("draft_table_seconds", "cache_dir_size"):
            if (value := getattr(self, name)) is not None and not value >= 0:
                raise LoadError(f"{name} must be at least 0, but is {value}")
        if self.cache_dir_size and not self.cache_dir:
            raise LoadError("cache_dir_size needs a cache_dir")
        draft_bits = WEIGHT_BITS.get(self.draft_weights, SELF_DRAFT_BITS)
        if self.draft_model_in_use == SELF and draft_bits >= WEIGHT_BITS.get(self.weights, 16):
            raise LoadError(
                f"the draft model {SELF!r} needs fewer bits than the target, but has {draft_bits}: "
                "choose wider --weights, narrower --draft-weights, or another --draft-model"
            )
        try:
            parse_speculation(self.speculation)
        except ValueError as error:
            raise LoadError(f"speculation {error}, but is {self.speculation!r}") from None

    @property
    def draft_model_in_use(self) -> str | None:
        if self.speculation == "off" or self.draft_model == "none":
            return None
        return self.draft_model or (DEFAULT_DRAFT_MODEL if self.model == DEFAULT_MODEL else None)

    @property
    def has_draft_table(self) -> bool:
        return self.speculation == "auto" and bool(self.draft_table_seconds or self.cache_dir)

    @property
    def cache_path(self) -> Path:
        return Path(os.path.expanduser(self.cache_dir or ""))  # noqa: PTH111  # `Path` may raise.
