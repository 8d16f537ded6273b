"""A draft model with another tokenizer. It runs on its own tokens, and its guesses cross over as bytes."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from draftline_engine.runner.forward_batch import Span
from draftline_engine.runner.model_runner import ModelRunner
from draftline_engine.scheduling.request_state import RequestState
from draftline_engine.speculation.bridge import OPEN_TOKENS, Bridge, BridgedText
from draftline_engine.speculation.draft import DraftBatch
from draftline_engine.speculation.drafters.draft_model import TOP_N, DraftModel, DraftPass
from draftline_engine.tree import ROOT
from draftline_kernels import Draw

OWN_TOP_N = 8  # More than `TOP_N`, since several may map to one of the target's tokens, or to none.
MAX_CONTEXTS = 2  # A text that is this many times the model's context is not worth splitting.
MIN_CHANCE = 1e-9

Chances = defaultdict[int, float]


class BridgedModel(DraftModel):
    def __init__(self, model: ModelRunner, prefill_budget: int, bridge: Bridge) -> None:
        super().__init__(model, prefill_budget)
        self.drafts_chains = False  # Its tokens cross the bridge on the host.
        self._bridge = bridge
        self._texts: dict[RequestState, BridgedText] = {}
        self._chances: defaultdict[RequestState, dict[int, Chances]] = defaultdict(dict)  # After each node.

    def settle(self, state: RequestState) -> None:
        super().settle(state)
        self._chances.pop(state, None)

    def release(self, state: RequestState) -> None:
        super().release(state)
        self._texts.pop(state, None)
        self._chances.pop(state, None)

    def _read(self, state: RequestState) -> Sequence[int]:
        if state not in self._texts:
            if len(state.tokens) > MAX_CONTEXTS * self.model.context_length:
                return []
            self._texts[state] = BridgedText(self._bridge)
        return self._texts[state].follow(state.tokens)

    def _place(self, drafts: DraftBatch, node: int, draft_pass: DraftPass) -> int | None:
        text = self._texts[drafts.state_at(node)].tail + self._bridge.target.spell(drafts.tokens_to(node))
        place: int | None = ROOT
        for token in self._bridge.drafter.split(text):
            place = None if place is None else draft_pass.add(place, token)
        return place

    def _guess_after_rows(self, spans: Mapping[RequestState, Span], logits: Tensor) -> list[dict[int, float]]:
        return self._best_tokens(logits, [Draw()] * len(logits), OWN_TOP_N)

    def _entries(self, drafts: DraftBatch, asked: Sequence[int]) -> Iterator[tuple[int, int, float]]:
        changed = list(dict.fromkeys(each for node in asked for each in self._weigh(drafts, node)))
        for node, guesses in zip(changed, self._rank(drafts, changed), strict=True):
            yield from ((node, *guess) for guess in guesses.items())

    def _weigh(self, drafts: DraftBatch, node: int) -> list[int]:
        """Work out the chances of the target's tokens after a node. Returns the nodes that this changed."""
        state, token, parent = drafts.state_at(node), int(drafts.tokens[node]), int(drafts.parents[node])
        target, known = self._bridge.target, self._chances[state]
        last, siblings = target.spell([token]), known.get(parent)
        chances: Chances = defaultdict(float)
        longer: Chances = defaultdict(float)
        total = 1.0
        for text, chance, is_new_token in self._continuations(self._passes[state], node):
            # The target would have written a longer token in this one's place, and not both parts.
            if last and (whole := target.longest_start(last + text, len(last) + 1)) is not None:
                longer[whole] += chance * is_new_token
                total -= chance
            elif (first := target.longest_start(text)) is not None:
                chances[first] += chance
        total = max(total, sum(chances.values()), MIN_CHANCE)
        known[node] = defaultdict(float, {first: chance / total for first, chance in chances.items()})
        if not (siblings and any(longer.values()) and (held := siblings.get(token))):
            return [node]
        for whole, chance in longer.items():
            moved = held * chance / (total + sum(longer.values()))
            siblings[whole] += moved
            siblings[token] -= moved
        return [parent, node]

    def _continuations(self, draft_pass: DraftPass, node: int) -> list[tuple[bytes, float, bool]]:
        """The bytes that may follow a node, each with its chance and whether it is a whole token.

        The text may end inside one of the model's tokens, so its last few places are asked too.
        """
        spell, tree, path = self._bridge.drafter.spell, draft_pass.tree, [draft_pass.places[node]]
        while path[0] != ROOT and len(path) <= OPEN_TOKENS:
            path.insert(0, tree.parents[path[0]])
        tokens = [tree.tokens[place] for place in path[1:]]
        continuations, path_chance, total = [], 1.0, 0.0
        for index, place in enumerate(path):
            rest, guesses = spell(tokens[index:]), draft_pass.guesses[place]
            for token, confidence in guesses.items():
                if len(text := spell([token])) > len(rest) and text.startswith(rest):
                    continuations.append((text[len(rest) :], path_chance * confidence, not rest))
                    total += path_chance * confidence if rest else 0
            if index < len(tokens):
                path_chance *= guesses.get(tokens[index], min(guesses.values(), default=1) / 2)
        scale = max(total + path_chance, MIN_CHANCE**4)
        return [(text, chance / scale, is_new) for text, chance, is_new in continuations]

    def _rank(self, drafts: DraftBatch, nodes: Sequence[int]) -> list[dict[int, float]]:
        """The likeliest tokens after each node, under the request's own noise, penalties and mask."""
        chances = [self._chances[drafts.state_at(node)][node] for node in nodes]
        chances = [defaultdict(float, {t: c for t, c in row.items() if c > MIN_CHANCE}) for row in chances]
        ranked = [dict(heapq.nlargest(TOP_N, row.items(), key=lambda entry: entry[1])) for row in chances]
        draws = [drafts.draw_at(node) for node in nodes]
        is_plain = [not (draw.temperature or draw.adjustment) and draw.allowed is None for draw in draws]
        if noisy := [index for index, row in enumerate(chances) if row and not is_plain[index]]:
            entries = [(row, *entry) for row, index in enumerate(noisy) for entry in chances[index].items()]
            rows, tokens, values = map(list, zip(*entries, strict=True))
            known = self.model.backend.constant(torch.tensor(values).log())
            logits = known.new_full((len(noisy), self._bridge.target.size), -math.inf)
            logits[rows, tokens] = known
            guesses = self._best_tokens(logits, [draws[index] for index in noisy], TOP_N)
            for index, confidences in zip(noisy, guesses, strict=True):
                ranked[index] = {t: c * sum(chances[index].values()) for t, c in confidences.items()}
        return ranked
