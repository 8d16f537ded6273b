"""Promise 1 on real models. Log probabilities are compared too, so the logits must agree to the bit."""

from dataclasses import replace

import pytest

from draftline_engine import Message
from support.checkpoints import SMOL_135M, SMOL_360M
from support.running import engine_for, request_for, run_alone, run_plain, run_together

QUESTIONS = [
    ("Why is the sky blue?", {"temperature": 0}),
    ("Repeat this: la la la la la la la la", {"temperature": 0, "repetition_penalty": 1.2}),
    ("Name three rivers.", {"temperature": 0.8, "seed": 0}),
    (
        "Tell me a story.",
        {"temperature": 1.1, "top_p": 0.9, "top_k": 50, "frequency_penalty": 0.4, "seed": -7},
    ),
]


@pytest.fixture(scope="module")
def plain():
    """The requests, and their answers from an engine with no drafter."""
    engine = engine_for(SMOL_360M, speculation="off", threads=2)
    requests = [
        request_for(
            engine.tokenizer.encode_chat([Message("user", text)]), 28, logprobs=2, ignore_eos=True, **sampling
        )
        for text, sampling in QUESTIONS
    ]
    return requests, [run_plain(engine, request).answer for request in requests]


@pytest.mark.parametrize(("threads", "speculation"), [(1, "fixed:4"), (2, "ladder")])
def test_speculation_batching_and_a_warm_cache_change_nothing(plain, threads, speculation):
    requests, expected = plain
    engine = engine_for(SMOL_360M, draft_model=SMOL_135M, speculation=speculation, threads=threads)

    cold = [run_alone(engine, replace(request, cache_salt=str(i))) for i, request in enumerate(requests)]
    assert [output.answer for output in cold] == expected
    assert all(output.usage.accepted_tokens and not output.usage.cached_prompt_tokens for output in cold)

    assert [output.answer for output in run_together(engine, requests)] == expected

    warm = run_together(engine, [replace(request, max_lookahead_k=0) for request in requests])
    assert [output.answer for output in warm] == expected
    assert all(output.usage.cached_prompt_tokens == output.usage.prompt_tokens - 1 for output in warm)


@pytest.mark.parametrize("threads", [1, 2])
def test_preemption_and_small_chunks_change_nothing(plain, threads):
    requests, expected = plain
    engine = engine_for(SMOL_360M, draft_model=SMOL_135M, kv_blocks=9, prompt_budget=13, threads=threads)
    assert [output.answer for output in run_together(engine, requests)] == expected
    assert engine.stats().preemptions > 0
