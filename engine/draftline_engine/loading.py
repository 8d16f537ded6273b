"""Builds an engine from its settings. All that can be checked is checked before any weight is read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from draftline_engine.engine import Engine
from draftline_engine.errors import LoadError
from draftline_engine.paged_model import PagedModel
from draftline_engine.scheduler import Scheduler
from draftline_engine.settings import WEIGHT_BITS, EngineSettings
from draftline_engine.speculation.draft_model import DraftModel
from draftline_engine.speculation.drafter import Drafter
from draftline_engine.speculation.ngrams import NgramDrafter
from draftline_engine.speculation.speculator import Speculator
from draftline_kernels import Backend, BackendError, Precision, create_backend
from draftline_kernels.host import trim_heap

if TYPE_CHECKING:
    from draftline_engine.models.checkpoint import Checkpoint

CACHE_SHARE = 0.8  # Of the memory left beside the weights, when the number of blocks is not set.
MOST_CATCH_UP_CHUNKS = 8  # A draft model reads as many prompt budgets in a step as it is times smaller.


def load_engine(settings: EngineSettings | None = None) -> Engine:
    """Download the models if need be, and load them. Raises `LoadError`."""
    from draftline_engine.models.checkpoint import Checkpoint

    settings = settings or EngineSettings()
    try:
        backend = create_backend(settings.backend, settings.threads, settings.cpu_isa, settings.deterministic)
        target = Checkpoint(settings.model)
        draft = Checkpoint(name) if (name := settings.draft_model_in_use) else None
        return assemble_engine(settings, backend, target, draft)
    except BackendError as error:
        raise LoadError(str(error)) from error


def assemble_engine(
    settings: EngineSettings, backend: Backend, target: Checkpoint, draft: Checkpoint | None
) -> Engine:
    backends = {
        target: backend.with_precision(Precision(WEIGHT_BITS.get(settings.weights, 16), target.is_fp16))
    }
    if draft:
        _check_pair(target, draft)
        bits = WEIGHT_BITS.get(settings.draft_weights, backend.default_draft_bits)
        backends[draft] = backend.with_precision(Precision(bits, draft.is_fp16))
    blocks = _count_blocks(settings, backend, backends)
    prompt_budget = settings.prompt_budget or backend.default_prompt_budget

    def load(checkpoint: Checkpoint) -> PagedModel:
        model = checkpoint.load(backends[checkpoint])
        trim_heap()
        return PagedModel(model, backends[checkpoint], target.vocabulary_size, blocks, settings.block_size)

    paged_target = load(target)
    drafters: list[Drafter] = [] if settings.speculation == "off" else [NgramDrafter()]
    if draft:
        chunks = min(max(1, target.shape.parameters // draft.shape.parameters), MOST_CATCH_UP_CHUNKS)
        drafters.append(DraftModel(load(draft), chunks * prompt_budget))
    return Engine(
        paged_target,
        target.tokenizer,
        target.generation_defaults,
        Scheduler(paged_target.pool, settings.max_running, prompt_budget),
        Speculator(drafters, settings.speculation),
    )


def _check_pair(target: Checkpoint, draft: Checkpoint) -> None:
    if (
        draft.tokenizer.vocabulary != target.tokenizer.vocabulary
        or draft.vocabulary_size < target.vocabulary_size
    ):
        raise LoadError(
            f"{draft.name} has another vocabulary than {target.name}: "
            "choose a draft model of the same family, or pass --draft-model none"
        )


def _count_blocks(settings: EngineSettings, backend: Backend, models: Mapping[Checkpoint, Backend]) -> int:
    """How many blocks each model's pool gets."""
    free = backend.free_memory()
    weights = block = 0
    for checkpoint, holder in models.items():
        weights += checkpoint.shape.weight_bytes(holder)
        block += (
            holder.cache_value_bytes * checkpoint.shape.cache_layout.values_per_slot * settings.block_size
        )
    fitting = (free - weights - backend.working_bytes) // block
    if fitting < 2:
        raise LoadError(
            f"the weights and their working space take {_gib(weights + backend.working_bytes)}, and "
            f"{_gib(free)} is free on {backend.description}: "
            "choose a smaller model or narrower --weights, or give the server more memory"
        )
    if settings.kv_blocks is None:
        return max(2, min(int(fitting * CACHE_SHARE), backend.max_default_blocks))
    if settings.kv_blocks > fitting:
        raise LoadError(
            f"{settings.kv_blocks} cache blocks take {_gib(settings.kv_blocks * block)}, and "
            f"{_gib(fitting * block)} is free beside the weights: set --kv-blocks to at most {fitting}"
        )
    return settings.kv_blocks


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
