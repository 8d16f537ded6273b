"""The figures of whole steps."""

import copy
from dataclasses import replace

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from draftline_engine import Engine, Request, SamplingParams
from draftline_engine.models.shape import ModelShape
from draftline_engine.runner.forward_batch import Span
from draftline_engine.speculation.policy.fixed import BRANCHES
from draftline_kernels import Adjustment, Draw
from gpu.models import FP8, Scale, random_engine
from gpu.spans import random_tokens, span_after
from gpu.timing import bandwidth, seconds_of, show

DEPTH = 5
BATCH_AIMS = (0.9, 0.85, 0.8)  # For one request, a crowd, and four crowds.
PLAIN = Draw()
# Random models agree on nothing, so under speculation a bias leaves them two tokens to agree on.
BIAS = {3: 100, 4: 100}
BIASED = Draw(adjustment=Adjustment(np.int32([*BIAS]), np.float32([1, 1]), np.float32([*BIAS.values()])))


def report_steps(scale: Scale) -> None:
    cached = scale.context // 16
    shapes = {
        "1 row": (1, cached, 0, 1),
        "16 nodes": (1, cached, 0, 16),
        "a crowd": (scale.requests, cached, 0, 1),
        "a prompt": (1, cached, scale.context // 2 - 1, 1),
    }
    seconds = {}
    for deterministic in (True, False):
        engine = random_engine(scale, deterministic=deterministic)
        seconds[deterministic] = {
            name: _pass_seconds(engine, scale, *shape) for name, shape in shapes.items()
        }
        if deterministic:
            del engine
    backend, fast, step = engine.target.backend, seconds[False], _step_seconds(engine, scale)
    del engine
    # Of the embedding table a step reads one row.
    weights = ModelShape(scale.target).parameters - scale.target.vocab_size * scale.target.hidden_size
    share = weights * backend.weight_bytes / step / bandwidth(backend.device, scale)
    show("whole step, 1 row: share of bandwidth", step, share, least=0.75)
    show("step, 16 nodes: time over 1 row's", fast["16 nodes"], fast["16 nodes"] / fast["1 row"], most=1.15)
    for name, slower in seconds[True].items():
        show(f"deterministic, {name}: time over the default's", slower, slower / fast[name], most=1.15)
    theirs = _transformers_step_seconds(scale, backend.device)
    show("whole step, 1 row: speed over transformers'", step, theirs / step, least=2.5)


def report_precisions(scale: Scale) -> None:
    in_fp8 = replace(scale, target=copy.deepcopy(scale.target))
    in_fp8.target.quantization_config = FP8
    wide = _step_seconds(random_engine(scale), scale)
    for model, settings, aim in [
        (scale, {"weights": "int8"}, 0.65),
        (scale, {"weights": "int4"}, 0.45),
        (in_fp8, {}, 0.65),
    ]:
        engine = random_engine(model, **settings)
        name, narrow = engine.target.backend.precision.name, _step_seconds(engine, scale)
        del engine
        show(f"whole step, 1 row, {name}: time over 16 bits'", narrow, narrow / wide, most=aim)


def report_batches(scale: Scale) -> None:
    """The engine's steps beside their forward passes alone, which the host launches without waiting."""
    crowds, prompt = (1, scale.requests, 4 * scale.requests), scale.context // 4
    settings = {"kv_blocks": crowds[-1] * (_max_output(scale) + prompt + 32) // 16, "max_running": crowds[-1]}
    drafter = random_engine(replace(scale, target=scale.drafter), **settings)
    for depth, speculation in [(0, "off"), (DEPTH, f"fixed:{DEPTH}")]:
        engine = random_engine(scale, speculation=speculation, **settings)
        for requests, aim in zip(crowds, BATCH_AIMS, strict=True):
            step, context = _time_crowd(engine, scale, requests, prompt)
            if depth:
                device = _pass_seconds(engine, scale, requests, context, 0, 1 + depth + BRANCHES, BIASED)
                device += depth * _pass_seconds(drafter, scale, requests, context, 0, 1, BIASED)
            else:
                device = _pass_seconds(engine, scale, requests, context, 0, 1)
            name = f"{requests} at once, speculation {speculation}: share of the device's speed"
            show(name, step, device / step, least=aim)
        del engine


def _step_seconds(engine: Engine, scale: Scale) -> float:
    return _time_crowd(engine, scale, 1, scale.context // 16)[0]


def _time_crowd(engine: Engine, scale: Scale, requests: int, prompt: int) -> tuple[float, int]:
    """A step of the whole engine once every prompt has been read, and the mean context at that time."""
    is_drafting = bool(engine.speculator.drafters)
    sampling = SamplingParams(temperature=0, logit_bias=BIAS if is_drafting else {}, ignore_eos=True)
    prompts = [random_tokens(prompt, seed=index) for index in range(requests)]
    for tokens in prompts:  # From a warm cache they start together.
        list(engine.generate(Request(tokens, max_output_tokens=3, sampling=sampling)))
    before = engine.stats().usage.output_tokens
    for index, tokens in enumerate(prompts):
        engine.add(index, Request(tokens, max_output_tokens=_max_output(scale), sampling=sampling))
    ready = set()
    while len(ready) < requests and engine.has_work:
        ready |= {each.request_id for each in engine.step() if each.usage.drafted_tokens or not is_drafting}
    context = prompt + (engine.stats().usage.output_tokens - before) // requests
    seconds = seconds_of(engine.step, scale)
    assert engine.stats().running == requests, "some requests did not run throughout"
    for index in range(requests):
        engine.cancel(index)
    engine.step()
    return seconds, context


def _max_output(scale: Scale) -> int:
    """Enough to last through the timing, even if every draft is right."""
    return (1 + DEPTH) * (2 * scale.requests + scale.repeats)


def _pass_seconds(
    engine: Engine, scale: Scale, requests: int, cached: int, new: int, nodes: int, draw: Draw = PLAIN
) -> float:
    """The target's pass with its sampling. The host launches each without waiting for the one before."""
    model, draws = engine.target, [draw] * (requests * nodes)
    spans = [span_after(model.pool, cached, new, nodes) for _ in range(requests)]
    for span in spans:
        span.table.num_computed_tokens = 0
        model.forward([Span(span.table, random_tokens(cached))])
        span.table.num_computed_tokens = cached
    seconds = seconds_of(lambda: model.backend.start_sampling(model.forward(spans), draws, 1), scale)
    for span in spans:
        span.table.release()
    return seconds


def _transformers_step_seconds(scale: Scale, device: torch.device) -> float:
    with device:
        model = AutoModelForCausalLM.from_config(scale.target, dtype=torch.bfloat16).eval()
        prompt = torch.tensor([random_tokens(scale.context // 16)])

    def generate(count: int) -> float:
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        return seconds_of(lambda: model.generate(prompt, **options), replace(scale, repeats=2))

    return (generate(1 + scale.output_tokens) - generate(1)) / scale.output_tokens
