"""An EAGLE-3 head (arXiv 2503.01840), as a drafter."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from draftline_engine.runner.forward_batch import Span
from draftline_engine.runner.hidden_states import HiddenStateCache, StateBuffers
from draftline_engine.runner.model_runner import ModelRunner
from draftline_engine.scheduling.request_state import RequestState
from draftline_engine.speculation.drafters.hidden_states import HiddenStateDrafter
from draftline_engine.speculation.partial_vocabulary import PartialVocabulary


class Eagle3Drafter(HiddenStateDrafter):
    """An input row has a place for the target's states and one for the head's own. It fills one of them."""

    def __init__(
        self,
        model: ModelRunner,
        prefill_budget: int,
        target_states: HiddenStateCache,
        buffers: StateBuffers,
        vocabulary: PartialVocabulary,
    ) -> None:
        super().__init__(model, prefill_budget, target_states, buffers)
        self._vocabulary = vocabulary

    def _input_from_target(self, states: Tensor) -> Tensor:
        return pad(states, (0, self._buffers.inputs.width - states.shape[1]))

    def _input_from_parent(self, state: Tensor) -> Tensor:
        return pad(state, (self._buffers.inputs.width - state.shape[1], 0))

    def _forward(self, spans: Mapping[RequestState, Span], device_tokens: Any = None) -> Tensor:
        return self._vocabulary.widen(super()._forward(spans, device_tokens))
