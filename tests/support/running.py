"""Runs requests through an engine."""

import random
from dataclasses import dataclass, field, replace

from draftline_engine import Ending, EngineSettings, Request, SamplingParams, Usage, load_engine


@dataclass
class Output:
    tokens: list = field(default_factory=list)
    ending: Ending | None = None
    usage: Usage | None = None
    reasoning_tokens: int = 0
    unenforced: list = field(default_factory=list)
    scores: tuple = ()
    accepted_by_drafter: dict = field(default_factory=dict)

    @property
    def ids(self):
        return [token.id for token in self.tokens]

    @property
    def text(self):
        return "".join(token.text for token in self.tokens)

    @property
    def reasoning(self):
        return "".join(token.reasoning_text for token in self.tokens)

    @property
    def answer(self):
        """All that speculation, batching and caching must leave alone."""
        return [
            (token.id, token.text, token.reasoning_text, token.logprobs) for token in self.tokens
        ], self.ending

    def take(self, update):
        assert self.ending is None, "an update came after the ending"
        self.tokens += update.tokens
        self.ending, self.usage = update.ending, update.usage
        self.reasoning_tokens, self.scores = update.reasoning_tokens, update.scores
        self.accepted_by_drafter = update.accepted_by_drafter
        self.unenforced += update.unenforced_keywords


def engine_for(model, **settings):
    # What `auto` drafts depends on timing, so a test has to ask for it.
    defaults = {"backend": "cpu", "kv_blocks": 512, "speculation": "ladder"}
    return load_engine(EngineSettings(model, **defaults | settings))


def request_for(prompt, limit=24, salt="", **sampling):
    return Request(prompt, max_output_tokens=limit, cache_salt=salt, sampling=SamplingParams(**sampling))


def random_tokens(count, seed=0, vocabulary=300):
    generator = random.Random(seed)
    return [generator.randrange(3, vocabulary) for _ in range(count)]


def run_together(engine, requests):
    outputs = [Output() for _ in requests]
    for index, request in enumerate(requests):
        engine.add(index, request)
    while engine.has_work:
        for update in engine.step():
            outputs[update.request_id].take(update)
    assert engine.stats().active_blocks == 0
    return outputs


def expect_short_answers(engine, count=1):
    """Admission then lets in more than will fit, as it may after any run of short answers."""
    run_together(engine, [request_for([3], 1, salt="short")] * count)
    return engine


def run_alone(engine, request):
    return run_together(engine, [request])[0]


def run_plain(engine, request):
    """Alone, with no speculation and a cold cache."""
    output = run_alone(engine, replace(request, max_lookahead_k=0, cache_salt=f"{random.random()}"))
    assert output.usage.drafted_tokens == output.usage.cached_prompt_tokens == 0
    return output


def compare_drafter(engine, expected_logits):
    """A list that gets the relative error of each row that the draft model computes from now on."""
    drafter, errors = engine.speculator.drafters[-1], []
    forward = drafter._forward

    chains = {}  # The tokens that each request's chain has taken from the device.

    def compare(spans, device_tokens=None):
        logits = forward(spans, device_tokens)
        if device_tokens is None:
            chains.clear()
            nodes = [(state.tokens, s.tree.tokens_to(node)) for state, s in spans.items() for node in s.nodes]
        else:
            for state, token in zip(spans, device_tokens.tolist(), strict=True):
                chains.setdefault(state, []).append(token)
            nodes = [(state.tokens, chains[state]) for state in spans]
        for row, node in zip(logits.cpu(), nodes, strict=True):
            expected = expected_logits(*node)
            scored = expected.isfinite()
            assert row.isfinite().equal(scored)
            errors.append(float((row - expected)[scored].norm() / expected[scored].norm()))
        return logits

    drafter._forward = compare
    return errors
