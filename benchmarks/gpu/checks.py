"""What only whole models on a real device can show. Each check raises `AssertionError` if it fails."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from draftline_engine import Engine, Request, SamplingParams, Token
from draftline_engine.runner.forward_batch import Span
from gpu.models import Scale, random_engine
from gpu.spans import binary_tree, random_tokens, span_after


def graphs_equal_eager_launches(scale: Scale) -> None:
    for deterministic in (False, True):
        replayed, eager = (
            _logits(random_engine(scale, graphs, deterministic=deterministic), scale)
            for graphs in (True, False)
        )
        error = ((replayed - eager).norm(dim=1) / eager.norm(dim=1)).max().item()
        print(f"deterministic={deterministic}: the worst row differs by {error:.2g} of its length")
        # Outside deterministic mode the two round differently. A wrong input would differ by about 1.
        assert error <= (0 if deterministic else 0.1)


def a_row_is_the_same_in_a_graph_and_out(scale: Scale) -> None:
    """Only to the bit, since any other rounding may choose other experts."""
    replayed, eager = (
        _logits(random_engine(scale, graphs, deterministic=True), scale) for graphs in (True, False)
    )
    assert replayed.isfinite().all()
    assert torch.equal(replayed, eager)


def _logits(engine: Engine, scale: Scale) -> torch.Tensor:
    """Steps that shrink and grow, so that each graph finds what another has left in the buffers."""
    model, results = engine.target, []
    prompts = [span_after(model.pool, 0, 1 + 7 * index, 1) for index in range(scale.requests)]
    for prompt in prompts:
        results.append(model.forward([prompt]).clone())
        prompt.table.num_computed_tokens = len(prompt.tokens)
        prompt.table.reserve(prompt.table.num_computed_tokens + 16)
    for requests, nodes in [(scale.requests, 7), (1, 1), (scale.requests, 1), (1, 13), (2, 3), (1, 1)]:
        spans = [Span(prompt.table, [], binary_tree(nodes)) for prompt in prompts[-requests:]]
        results.append(model.forward(spans).clone())
    return torch.cat(results)


def deterministic_tokens_never_change(scale: Scale) -> None:
    # Random models agree on nothing, so a bias leaves them three tokens to agree on.
    sampling = SamplingParams(seed=1, logprobs=2, logit_bias=dict.fromkeys([3, 4, 5], 100), ignore_eos=True)
    requests = [
        Request(
            random_tokens(scale.context // share, seed=share),
            max_output_tokens=scale.output_tokens,
            sampling=replace(sampling, temperature=temperature),
        )
        for share, temperature in [(2, 0), (3, 1), (16, 0.7), (32, 2)][: scale.requests]
    ]
    plain = random_engine(scale, deterministic=True)
    expected = [_answers(plain, [request])[0] for request in requests]
    del plain

    engine = random_engine(scale, deterministic=True, speculation="fixed:3")
    assert _answers(engine, requests) == expected, "speculation or batching changed an answer"
    assert _answers(engine, requests[::-1]) == expected[::-1], "a warm cache changed an answer"
    usage = engine.stats().usage
    assert usage.accepted_tokens, "nothing was accepted, so nothing was checked"
    del engine

    # Room for the first two prompts, and not for their outputs.
    slots = sum(len(request.prompt_tokens) + 2 for request in requests[:2])
    cramped = random_engine(
        scale, deterministic=True, kv_blocks=slots // 2, block_size=2, prompt_budget=scale.context // 3
    )
    _answers(cramped, [replace(requests[0], max_output_tokens=1)])  # Admission then expects short answers.
    assert _answers(cramped, requests[:2]) == expected[:2], "preemption or small chunks changed an answer"
    assert cramped.stats().preemptions, "nothing was preempted, so nothing was checked"
    print(f"{usage.accepted_tokens} of {usage.output_tokens} tokens were drafted, and none changed")


def _answers(engine: Engine, requests: Sequence[Request]) -> list[list[Token]]:
    answers: list[list[Token]] = [[] for _ in requests]
    for index, request in enumerate(requests):
        engine.add(index, request)
    while engine.has_work:
        for update in engine.step():
            answers[update.request_id] += (token._replace(accepted=False) for token in update.tokens)
    assert [len(answer) for answer in answers] == [request.max_output_tokens for request in requests]
    return answers
