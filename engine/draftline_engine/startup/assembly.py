"""Loads the models, and puts an engine together from them."""

import logging
import zlib
from typing import NamedTuple

from draftline_engine.chat.tokenizer import Tokenizer
from draftline_engine.checkpoint.digest import WeightsDigest
from draftline_engine.disk_cache.block_copier import BlockCopier
from draftline_engine.disk_cache.tier import DiskTier
from draftline_engine.errors import LoadError
from draftline_engine.parallel.placement import Placement
from draftline_engine.parallel.ranks import ALONE, Ranks
from draftline_engine.request import GenerationDefaults
from draftline_engine.runner.hidden_states import HiddenStateCache
from draftline_engine.runner.model_runner import ModelRunner
from draftline_engine.scheduling.fair_share import FairShare
from draftline_engine.scheduling.scheduler import Scheduler
from draftline_engine.settings import EngineSettings
from draftline_engine.speculation.speculator import Speculator
from draftline_engine.speculation.table_file import TableFile
from draftline_engine.speculation.table_maker import TableMaker
from draftline_engine.startup.disk_tier import open_block_files
from draftline_engine.startup.drafters import ModelDrafterBuilder, build_lookups
from draftline_engine.startup.memory import Footprint, MemoryClaim, ModelSet
from draftline_engine.startup.model_source import landmarks_of
from draftline_kernels import create_backend
from draftline_kernels.host import trim_heap, usable_cores

logger = logging.getLogger(__name__)


class EngineParts(NamedTuple):
    """The arguments of an engine's constructor."""

    target: ModelRunner
    tokenizer: Tokenizer
    defaults: GenerationDefaults
    scheduler: Scheduler
    speculator: Speculator
    table_maker: TableMaker | None
    disk: DiskTier | None


def read_model_set(settings: EngineSettings, placement: Placement) -> ModelSet:
    """Raises what one rank can find wrong by itself."""
    threads = settings.threads or max(1, usable_cores() // placement.local_world_size)
    choices = settings.backend, threads, settings.cpu_isa, settings.deterministic
    models = ModelSet.read(
        settings, create_backend(*choices, placement.local_rank, placement.local_world_size), placement.rank
    )
    models.footprint(placement.rank)
    if placement.rank == 0:
        _ = models.target.generation_defaults
        if models.draft and not models.tapped_layers:
            _ = models.draft.tokenizer
    return models


def assemble(models: ModelSet, ranks: Ranks = ALONE) -> EngineParts:
    settings, target, draft = models.settings, models.target, models.draft
    blocks = _count_blocks(models, ranks)
    digest = WeightsDigest() if settings.cache_dir else None
    with ranks.loading_together():
        model = target.load(models.target_backend, ranks.shard, digest=digest)
        draft_model = draft.load(models.draft_backend(draft), target_tables=model.tables) if draft else None
    digests = ranks.all_gather(list(bytes(digest))) if digest else []
    trim_heap()

    states = _hidden_state_cache(models, slots=blocks * settings.block_size)
    runner = ModelRunner(
        model,
        models.target_backend,
        target.vocabulary_size,
        models.cache_sizing.pool(model, blocks, landmarks_of(target)),
        states.taps,
        before_forward=ranks.broadcast,
        after_forward=states.store,
    )
    if (pool := runner.pool.states) and pool.max_active < settings.max_running:
        logger.warning(
            "only %d requests run at once: raise --recurrent-states from %d", pool.max_active, pool.size
        )
    table_maker = _table_maker(models, runner, digest) if settings.has_draft_table else None
    drafters = build_lookups(models, table_maker)
    if draft and draft_model:
        drafters.append(ModelDrafterBuilder(models, draft, draft_model, runner).build(states))
    speculator = Speculator(drafters, settings.speculation, is_asynchronous=models.backend.is_asynchronous)
    disk = None
    if settings.cache_dir:
        copier = BlockCopier(runner, states, ranks)
        if files := open_block_files(models, digests, runner, copier):
            disk = DiskTier(*files, copier, runner.pool, speculator.target_costs, models.prefill_budget)
    trim_heap()
    return EngineParts(
        runner,
        target.tokenizer,
        target.generation_defaults,
        Scheduler(runner.pool, settings.max_running, models.prefill_budget, FairShare(), disk),
        speculator,
        table_maker,
        disk,
    )


def load_follower(models: ModelSet, ranks: Ranks) -> ModelRunner:
    """Takes part in the same collective calls as `assemble`, in the same order."""
    blocks = _count_blocks(models, ranks)
    digest = WeightsDigest() if models.settings.cache_dir else None
    with ranks.loading_together():
        model = models.target.load(models.target_backend, ranks.shard, digest=digest)
    if digest:
        ranks.all_gather(list(bytes(digest)))
    trim_heap()
    # A follower keeps no hidden states. It has the last tap too, since that decides which rows the ranks sum.
    taps = _hidden_state_cache(models, slots=0).taps
    return ModelRunner(model, models.target_backend, 0, models.cache_sizing.pool(model, blocks), taps)


def _table_maker(models: ModelSet, runner: ModelRunner, digest: WeightsDigest | None) -> TableMaker:
    settings, target = models.settings, models.target
    file = TableFile(settings.cache_path, str(digest)) if settings.cache_dir else None
    endings = target.generation_defaults.eos_token_ids
    return TableMaker(
        runner, target.tokenizer, endings, models.prefill_budget, settings.draft_table_seconds, file
    )


def _hidden_state_cache(models: ModelSet, slots: int) -> HiddenStateCache:
    hidden_size = models.target.shape.config.hidden_size
    return HiddenStateCache(models.backend, models.tapped_layers, slots, hidden_size)


def _count_blocks(models: ModelSet, ranks: Ranks) -> int:
    """As many as fit on every rank."""
    rank, backend = ranks.shard.rank, models.backend
    device = ranks.first_local_rank if backend.uses_host_memory else rank
    own = [_fingerprint(models), device, backend.free_memory(), *models.footprint(rank)]
    everyone = ranks.all_gather(own)
    if odd := [rank for rank, row in enumerate(everyone) if row[0] != everyone[0][0]]:
        raise LoadError(f"rank {odd[0]} has another model or other flags than rank 0: start all alike")
    return models.count_blocks(MemoryClaim(row[1], row[2], Footprint(*row[3:])) for row in everyone)


def _fingerprint(models: ModelSet) -> int:
    """Of all that the ranks must agree on. A model's folder may differ from machine to machine."""
    settings, backend = models.settings, models.target_backend
    config = models.target.shape.config.to_json_string()
    agreed = config, backend.name, backend.precision, backend.deterministic, models.uses_mtp
    return zlib.crc32(
        repr((agreed, models.cache_sizing, settings.kv_blocks, bool(settings.cache_dir))).encode()
    )
