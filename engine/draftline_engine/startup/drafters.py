"""Builds the drafters that the settings ask for."""

import torch

from draftline_engine.models.decoder import Decoder
from draftline_engine.models.model import Model, Taps
from draftline_engine.models.weights import Shard
from draftline_engine.runner.hidden_states import HiddenStateCache, RowBuffer, StateBuffers
from draftline_engine.runner.model_runner import ModelRunner
from draftline_engine.speculation.bridge import Bridge
from draftline_engine.speculation.drafter import Drafter
from draftline_engine.speculation.drafters.bridged_model import BridgedModel
from draftline_engine.speculation.drafters.constraint import ConstraintDrafter
from draftline_engine.speculation.drafters.draft_model import DraftModel
from draftline_engine.speculation.drafters.eagle3 import Eagle3Drafter
from draftline_engine.speculation.drafters.hidden_states import HiddenStateDrafter
from draftline_engine.speculation.drafters.model_table import ModelTable
from draftline_engine.speculation.drafters.prediction import PredictionDrafter
from draftline_engine.speculation.drafters.recycled import RecycledLogits
from draftline_engine.speculation.drafters.self_draft import SelfDraft
from draftline_engine.speculation.drafters.suffixes import SuffixDrafter
from draftline_engine.speculation.partial_vocabulary import FrequentHead, PartialVocabulary
from draftline_engine.speculation.table_maker import TableMaker
from draftline_engine.startup.eagle3_source import Eagle3Source
from draftline_engine.startup.memory import ModelSet
from draftline_engine.startup.model_source import ModelSource, landmarks_of
from draftline_kernels.backend import STEADY_ROWS

# A draft model that is n times smaller than the target gets n times its prefill budget, up to this.
MAX_BUDGET_FACTOR = 8


def build_lookups(models: ModelSet, table_maker: TableMaker | None) -> list[Drafter]:
    if models.settings.speculation == "off":
        return []
    lookups = [ConstraintDrafter(), PredictionDrafter(), SuffixDrafter(), RecycledLogits(models.backend)]
    return [*lookups, ModelTable(table_maker.table)] if table_maker else lookups


class ModelDrafterBuilder:
    """Makes a drafter of a draft model that has been loaded."""

    def __init__(self, models: ModelSet, source: ModelSource, model: Model, target: ModelRunner) -> None:
        self._models, self._source, self._model, self._target = models, source, model, target
        self._backend = models.draft_backend(source)

    def build(self, target_states: HiddenStateCache) -> Drafter:
        models, source, target = self._models, self._source, self._models.target
        if models.tapped_layers:
            return self._hidden_state_drafter(target_states)
        if models.shares_cache:
            runner = self._target.sibling(self._model, self._backend, target.vocabulary_size)
            return SelfDraft(runner, models.prefill_budget, self._frequent_head(runner))

        target_weights = target.shape.for_shard(Shard(0, models.settings.tensor_parallel)).counter.reads
        factor = min(max(1, target_weights // source.shape.parameters), MAX_BUDGET_FACTOR)
        if _share_a_vocabulary(target, source):
            runner = self._runner(target.vocabulary_size)
            return DraftModel(runner, factor * models.prefill_budget, self._frequent_head(runner))
        bridge = Bridge(target.tokenizer, target.vocabulary_size, source.tokenizer, source.vocabulary_size)
        return BridgedModel(self._runner(source.vocabulary_size), factor * models.prefill_budget, bridge)

    def _runner(self, vocabulary_size: int, taps: Taps | None = None) -> ModelRunner:
        pool = self._models.cache_sizing.pool(self._model, self._target.pool.size, landmarks_of(self._source))
        return ModelRunner(self._model, self._backend, vocabulary_size, pool, taps)

    def _hidden_state_drafter(self, target_states: HiddenStateCache) -> Drafter:
        source, size, hidden = (
            self._source,
            self._target.vocabulary_size,
            self._source.shape.config.hidden_size,
        )
        # It is not sharded, so its rows take more working space than the target's.
        budget = min(self._models.prefill_budget, STEADY_ROWS)
        if not isinstance(source, Eagle3Source):
            buffers = StateBuffers(RowBuffer(self._backend, hidden), RowBuffer(self._backend, hidden))
            return HiddenStateDrafter(self._runner(size, buffers.taps), budget, target_states, buffers)
        tapped, token_ids = (
            len(source.tapped_layers) * source.shape.config.target_hidden_size,
            source.read_token_ids(),
        )
        buffers = StateBuffers(RowBuffer(self._backend, tapped + hidden), RowBuffer(self._backend, hidden))
        runner = self._runner(len(token_ids), buffers.taps)
        return Eagle3Drafter(runner, budget, target_states, buffers, PartialVocabulary(token_ids, size))

    def _frequent_head(self, runner: ModelRunner) -> FrequentHead | None:
        count, size = self._models.frequent_tokens, runner.vocabulary_size
        if not count or not isinstance(self._model, Decoder):
            return None
        # Tokens that were added to a tokenizer come last, however frequent they are.
        tokens = sorted(
            token
            for token in {*range(count), *self._models.target.tokenizer.markers.values()}
            if token < size
        )
        model = self._source.load_head(self._model, self._backend, tokens)
        vocabulary = PartialVocabulary(torch.tensor(tokens), size)
        return FrequentHead(runner.sibling(model, self._backend, len(tokens)), vocabulary, frozenset(tokens))


def _share_a_vocabulary(target: ModelSource, draft: ModelSource) -> bool:
    """They may still differ by padding, or by tokens that were added at the end."""
    theirs, own = target.tokenizer.vocabulary.items(), draft.tokenizer.vocabulary.items()
    return (theirs <= own or own <= theirs) and draft.shape.embedding_rows >= target.vocabulary_size
