"""What the models will take on each device, from their configs alone."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from draftline_engine.checkpoint.eagle3_config import EAGLE3
from draftline_engine.checkpoint.formats import open_checkpoint
from draftline_engine.errors import LoadError
from draftline_engine.kv_cache.state_pool import ENTRIES_PER_STATE, SPARE_ENTRIES
from draftline_engine.models.model import FINAL
from draftline_engine.models.weights import UNSHARDED, Indivisible, Shard
from draftline_engine.runner import hidden_states
from draftline_engine.settings import MTP, SELF, SELF_DRAFT_BITS, WEIGHT_BITS, EngineSettings
from draftline_engine.speculation.partial_vocabulary import frequent_count
from draftline_engine.startup.cache_sizing import WINDOW_DIVISOR, CacheSizing
from draftline_engine.startup.eagle3_source import Eagle3Source
from draftline_engine.startup.model_source import ModelSource
from draftline_kernels import Backend

CACHE_SHARE = 0.8  # Of the memory left beside the weights, when the number of blocks is not set.


class Footprint(NamedTuple):
    """In bytes."""

    weights: int
    working: int
    block: int  # One block of the target's layers with full attention, and one of the draft model's.
    window_block: int  # One of the target's layers with a sliding window.
    draft_window_block: int
    draft_window: int  # In positions.
    state: int  # One of the target's recurrent states, with its share of log entries.
    draft_state: int
    draft_blocks_per_state: int


class MemoryClaim(NamedTuple):
    """What one rank needs of its device's memory."""

    device: int
    free: int
    footprint: Footprint


@dataclass(frozen=True)
class ModelSet:
    """The models of one engine, and their precisions. The draft model is whole, and on the first rank."""

    settings: EngineSettings
    backend: Backend
    target: ModelSource
    draft: ModelSource | None

    @classmethod
    def read(cls, settings: EngineSettings, backend: Backend, rank: int = 0) -> "ModelSet":
        target, name = ModelSource(settings.model), None if rank else settings.draft_model_in_use
        return cls(settings, backend, target, _draft_source(name, target) if name else None)

    @property
    def uses_mtp(self) -> bool:
        return self.settings.draft_model_in_use == MTP

    @property
    def tapped_layers(self) -> Sequence[int]:
        """The target's layers that the drafters read. They cost memory, so they are known before loading."""
        if isinstance(self.draft, Eagle3Source):
            return self.draft.tapped_layers
        return [FINAL] if self.uses_mtp else []

    @property
    def shares_cache(self) -> bool:
        """Whether the draft model reads the target's KV cache, which it can if one rank holds all of it."""
        return self.draft is self.target and self.settings.tensor_parallel == 1

    @property
    def frequent_tokens(self) -> int:
        """How many the draft model's second head scores, or 0 if it has none."""
        if not self.draft or self.tapped_layers or self.settings.speculation != "auto":
            return 0
        return frequent_count(self.draft.shape.embedding_rows)

    @property
    def prefill_budget(self) -> int:
        return self.settings.prompt_budget or self.backend.default_prompt_budget

    @property
    def max_default_blocks(self) -> int:
        blocks = self.backend.max_default_blocks * 16 // self.settings.kv_cache_bits
        # In a hybrid too, about a quarter of the layers have blocks.
        return (
            blocks * WINDOW_DIVISOR if self.target.shape.window or self.target.shape.state_layout else blocks
        )

    @property
    def cache_sizing(self) -> CacheSizing:
        return CacheSizing(self.settings.block_size, self.prefill_budget, self.settings.recurrent_states)

    @property
    def target_backend(self) -> Backend:
        return self._backend_for(self.target, WEIGHT_BITS.get(self.settings.weights))

    def draft_backend(self, draft: ModelSource) -> Backend:
        quantization = draft.shape.quantization
        default = (
            None if quantization.name and not quantization.fp8_group else self.backend.default_draft_bits
        )
        default = SELF_DRAFT_BITS if draft is self.target else default
        return self._backend_for(draft, WEIGHT_BITS.get(self.settings.draft_weights, default))

    def _backend_for(self, model: ModelSource, weight_bits: int | None) -> Backend:
        precision = model.shape.precision(weight_bits)
        return self.backend.with_precision(replace(precision, kv_cache_bits=self.settings.kv_cache_bits))

    def footprint(self, rank: int) -> Footprint:
        held = [(self.target, self.target_backend, Shard(rank, self.settings.tensor_parallel))]
        weights, working, slot, window_slots, draft_window = 0, self.backend.working_bytes, 0, [0, 0], 0
        states, draft_blocks_per_state = [0, 0], 0
        if self.draft and rank == 0:
            held.append((self.draft, holder := self.draft_backend(self.draft), UNSHARDED))
            head = self.frequent_tokens * self.draft.shape.config.hidden_size
            weights += int(head * holder.for_tables.weight_bytes)
            draft_window, draft_blocks_per_state = self.draft.shape.window, self._blocks_per_state(self.draft)
            hidden_size = self.target.shape.config.hidden_size
            slot += len(self.tapped_layers) * hidden_size * hidden_states.DTYPE.itemsize
        for is_draft, (source, holder, shard) in enumerate(held):
            try:
                part = source.shape.for_shard(shard)
            except Indivisible as error:
                raise LoadError(
                    f"{source.name} cannot be shared among {shard.world_size} ranks, since its {error}: "
                    "choose a --tensor-parallel that divides it"
                ) from None
            weights += part.counter.bytes_on(holder, source.shape.quantization)
            working += max(map(holder.working_bytes_for, part.cache_layouts))
            if not (is_draft and self.shares_cache):
                full, *windowed = map(holder.slot_bytes, part.cache_layouts)
                slot, window_slots[is_draft] = slot + full, sum(windowed)
                if layout := part.state_layout:
                    states[is_draft] = layout.state_bytes + ENTRIES_PER_STATE * layout.entry_bytes
                    working += SPARE_ENTRIES * layout.entry_bytes
        block, window_block, draft_block = (each * self.settings.block_size for each in (slot, *window_slots))
        sizes = weights, working, block, window_block, draft_block, draft_window
        return Footprint(*sizes, states[0], states[1], draft_blocks_per_state)

    def cache_bytes(self, needs: Footprint, blocks: int) -> int:
        """What the KV caches and any recurrent states take with that `--kv-blocks`."""
        return self.block_bytes(needs, blocks) + self.state_bytes(needs, blocks)

    def state_counts(self, needs: Footprint, blocks: int) -> list[int]:
        """The target's recurrent states, and the draft model's."""
        pairs = (
            (needs.state, self._blocks_per_state(self.target)),
            (needs.draft_state, needs.draft_blocks_per_state),
        )
        return [self.cache_sizing.states(blocks, each) if size else 0 for size, each in pairs]

    def state_bytes(self, needs: Footprint, blocks: int) -> int:
        own, drafts = self.state_counts(needs, blocks)
        return own * needs.state + drafts * needs.draft_state

    def _blocks_per_state(self, source: ModelSource) -> int:
        shape = source.shape.for_shard(
            Shard(0, self.settings.tensor_parallel if source is self.target else 1)
        )
        return (
            self.cache_sizing.blocks_per_state(shape.state_layout, shape.cache_layouts[0])
            if shape.state_layout
            else 0
        )

    def block_bytes(self, needs: Footprint, blocks: int) -> int:
        windows = (
            (self.target.shape.window, needs.window_block),
            (needs.draft_window, needs.draft_window_block),
        )
        return blocks * needs.block + sum(
            self.cache_sizing.window_blocks(blocks, w) * size for w, size in windows
        )

    def count_blocks(self, claims: Iterable[MemoryClaim]) -> int:
        """How many blocks each pool gets."""
        sharing: defaultdict[int, list[MemoryClaim]] = defaultdict(list)
        for claim in claims:
            sharing[claim.device].append(claim)
        devices = [
            (Footprint(*map(sum, zip(*(claim.footprint for claim in group), strict=True))), group[0].free)
            for group in sharing.values()
        ]

        def blocks_within(needs: Footprint, size: float) -> int:
            return bisect_right(range(2**40), size, key=partial(self.cache_bytes, needs)) - 1

        fitting, needs, free = min(
            (blocks_within(n, free - n.weights - n.working), n, free) for n, free in devices
        )
        wanted = self.settings.kv_blocks
        spare = free - needs.weights - needs.working
        if 0 <= spare < (least := self.state_bytes(needs, 0)):
            raise LoadError(
                f"{sum(self.state_counts(needs, 0))} recurrent states take {gib(least)}, and {gib(spare)} "
                "is free beside the weights: lower --recurrent-states, or give the server more memory"
            )
        if fitting < 0:
            raise LoadError(
                f"the weights and their working space take {gib(needs.weights + needs.working)}, and "
                f"{gib(free)} is free on {self.target_backend.description}: choose a smaller model or "
                "narrower --weights, or give the server more memory or more GPUs with --tensor-parallel"
            )
        if fitting < 2:
            raise LoadError(
                f"two cache blocks take {gib(self.cache_bytes(needs, 2))}, which is more than is free "
                "beside the weights: lower --block-size, or give the server more memory"
            )
        if wanted is None:
            share = least + CACHE_SHARE * (self.cache_bytes(needs, fitting) - least)
            return max(2, min(blocks_within(needs, share), self.max_default_blocks))
        if wanted > fitting:
            raise LoadError(
                f"{wanted} cache blocks take {gib(self.cache_bytes(needs, wanted))}, and "
                f"{gib(self.cache_bytes(needs, fitting))} is free beside the weights: "
                f"set --kv-blocks to at most {fitting}"
            )
        return wanted


def _draft_source(name: str, target: ModelSource) -> ModelSource:
    if name in (SELF, MTP):
        return target if name == SELF else target.mtp_layer()
    checkpoint = open_checkpoint(name)
    if checkpoint.model_type == EAGLE3:
        return Eagle3Source(name, checkpoint, target)
    return ModelSource(name, checkpoint)


def gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
