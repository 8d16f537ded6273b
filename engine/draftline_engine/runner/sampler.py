"""A request's sampling settings, turned into one draw for each node of a tree."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from draftline_engine.request import GenerationDefaults, SamplingParams, random_seed
from draftline_engine.tree import Tree
from draftline_kernels import Adjustment, Draw

Value = TypeVar("Value")


class Sampler:
    """A draw depends only on the text before its token, whether that text is committed or drafted."""

    def __init__(self, params: SamplingParams, defaults: GenerationDefaults, prompt: Sequence[int]) -> None:
        self.seed = _or_default(params.seed, random_seed())
        self.temperature = _or_default(params.temperature, defaults.temperature)
        self._filters = (
            self.temperature,
            _or_default(params.top_k, defaults.top_k),
            _or_default(params.top_p, defaults.top_p),
            _or_default(params.min_p, defaults.min_p),
        )
        self._length = len(prompt)
        repetition = _or_default(params.repetition_penalty, defaults.repetition_penalty)
        adjusts = repetition != 1 or params.presence_penalty or params.frequency_penalty or params.logit_bias
        self._penalties = Penalties(params, repetition, prompt) if adjusts else None

    def commit(self, token: int) -> None:
        self._length += 1
        if self._penalties:
            self._penalties.commit(token)

    def draw(self, tree: Tree, node: int, allowed: NDArray[np.uint8] | None) -> Draw:
        """How to pick the token that follows a node."""
        adjustment = self._penalties.after(tree.tokens_to(node)) if self._penalties else None
        return Draw(self.seed, self._length + tree.depths[node], *self._filters, adjustment, allowed)


class Penalties:
    """The repetition penalty covers prompt and output. Presence and frequency count the output."""

    def __init__(self, params: SamplingParams, repetition: float, prompt: Sequence[int]) -> None:
        self._params = params
        self._repetition = repetition
        self._counts: Counter[int] = Counter()
        repeated = set(prompt) if repetition != 1 else set()
        self._token_ids = array("i", repeated | set(params.logit_bias))
        self._penalties = array("f", (repetition if token in repeated else 1 for token in self._token_ids))
        self._offsets = array("f", (params.logit_bias.get(token, 0) for token in self._token_ids))
        self._places = {token: place for place, token in enumerate(self._token_ids)}

    def commit(self, token: int) -> None:
        self._token_ids, self._penalties, self._offsets = self._with([token])
        self._places.setdefault(token, len(self._places))
        self._counts[token] += 1

    def after(self, drafted: Sequence[int]) -> Adjustment:
        token_ids, penalties, offsets = self._with(drafted)
        return Adjustment(
            np.frombuffer(token_ids, np.int32),
            np.frombuffer(penalties, np.float32),
            np.frombuffer(offsets, np.float32),
        )

    def _with(self, tokens: Sequence[int]) -> tuple[array[int], array[float], array[float]]:
        token_ids, penalties, offsets = self._token_ids[:], self._penalties[:], self._offsets[:]
        params = self._params
        for token, count in Counter(tokens).items():
            frequency = params.frequency_penalty * (self._counts[token] + count)
            offset = params.logit_bias.get(token, 0) - params.presence_penalty - frequency
            if (place := self._places.get(token)) is not None:
                penalties[place], offsets[place] = self._repetition, offset
            else:
                token_ids.append(token)
                penalties.append(self._repetition)
                offsets.append(offset)
        return token_ids, penalties, offsets


def _or_default(value: Value | None, default: Value) -> Value:
    return default if value is None else value
