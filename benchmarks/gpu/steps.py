"""The table of GPU figures. A missed aim is printed, and is no failure."""

import time
from collections.abc import Callable
from dataclasses import replace

import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM

from draftline_engine import Engine, Request, SamplingParams
from draftline_engine.kv_cache.block_pool import BlockPool
from draftline_engine.models.shape import ModelShape
from draftline_engine.runner.forward_batch import Span, build_step
from draftline_kernels import Draw, Ops, create_backend
from gpu.models import Scale, random_engine
from gpu.spans import TOKENS, random_tokens, span_after

BLOCK_SIZE = 16
ATTENTION_LAYERS = 8  # Enough to outweigh the rest of the step, and to push each other out of L2.


def attention(scale: Scale) -> None:
    backend = create_backend("triton")
    layout = ModelShape(scale.target).cache_layouts[0]
    layout = replace(layout, layers=min(layout.layers, ATTENTION_LAYERS))
    heads, width = layout.heads * layout.group, layout.key_width
    blocks = scale.requests * scale.context // BLOCK_SIZE
    cache = backend.cache(layout, blocks, BLOCK_SIZE)
    cache.slots.normal_()
    table = backend.matrix(torch.randn(TOKENS, heads * width + cache.slot_width))
    rotary = backend.constant(torch.ones(scale.context, 2, width // 2))

    def forward(ops: Ops[torch.Tensor]) -> torch.Tensor:
        queries = ops.rotate_and_store(ops.embed(table), 0, rotary)
        return ops.outputs([ops.attend(queries, layer, width**-0.5) for layer in range(layout.layers)][-1])

    run = backend.compile(forward, cache)

    def layer_seconds(requests: int, new: int, nodes: int) -> float:
        pool = BlockPool(blocks, BLOCK_SIZE)
        step = build_step(
            [span_after(pool, scale.context - new - nodes, new, nodes) for _ in range(requests)]
        )
        return _seconds(lambda: run(step), scale) / layout.layers

    decode, trees = layer_seconds(scale.requests, 0, 1), layer_seconds(scale.requests, 0, 8)
    prompt = layer_seconds(1, scale.context - 1, 1)
    queries, keys, values = (
        cache.slots.new_empty(1, count, scale.context, width).normal_()
        for count in (heads, layout.heads, layout.heads)
    )
    fused = _seconds(
        lambda: functional.scaled_dot_product_attention(
            queries, keys, values, is_causal=True, enable_gqa=True
        ),
        scale,
    )
    share = cache.slots[0].nbytes / decode / _bandwidth(backend.device, scale)
    _report("attention, decode: share of bandwidth", decode, share, least=0.8)
    _report("attention, 8-node trees: time over the decode's", trees, trees / decode, most=1.25)
    _report("attention, one prompt: speed over PyTorch's fused", prompt, fused / prompt, least=0.8)


def whole_steps(scale: Scale) -> None:
    shapes = {"1 row": (1, 0, 1), "16 nodes": (1, 0, 16), "a crowd": (scale.requests, 0, 1)}
    shapes["a prompt"] = (1, scale.context // 2 - 1, 1)
    seconds = {}
    for deterministic in (True, False):
        engine = random_engine(scale, deterministic=deterministic)
        seconds[deterministic] = {
            name: _pass_seconds(engine, scale, *shape) for name, shape in shapes.items()
        }
        if deterministic:
            del engine
    backend, fast = engine.target.backend, seconds[False]

    engine.add(0, Request(random_tokens(scale.context // 16), sampling=SamplingParams(ignore_eos=True)))
    step = _seconds(engine.step, scale)
    del engine
    # Of the embedding table a step reads one row.
    weights = ModelShape(scale.target).parameters - scale.target.vocab_size * scale.target.hidden_size
    share = weights * backend.weight_bytes / step / _bandwidth(backend.device, scale)
    _report("whole step, 1 row: share of bandwidth", step, share, least=0.75)
    _report(
        "step, 16 nodes: time over 1 row's", fast["16 nodes"], fast["16 nodes"] / fast["1 row"], most=1.15
    )
    for name, slower in seconds[True].items():
        _report(f"deterministic, {name}: time over the default's", slower, slower / fast[name], most=1.15)
    theirs = _transformers_step_seconds(scale, backend.device)
    _report("whole step, 1 row: speed over transformers'", step, theirs / step, least=2.5)


def _pass_seconds(engine: Engine, scale: Scale, requests: int, new: int, nodes: int) -> float:
    """The target's pass with its sampling, after a short prompt."""
    model, spans = engine.target, []
    for _ in range(requests):
        span = span_after(model.pool, scale.context // 16, new, nodes)
        cached, span.table.num_computed_tokens = span.table.num_computed_tokens, 0
        model.forward([Span(span.table, random_tokens(cached))])
        span.table.num_computed_tokens = cached
        spans.append(span)
    draws = [Draw()] * (requests * nodes)
    seconds = _seconds(lambda: model.backend.sample(model.forward(spans), draws, 1), scale)
    for span in spans:
        span.table.release()
    return seconds


def _transformers_step_seconds(scale: Scale, device: torch.device) -> float:
    with device:
        model = AutoModelForCausalLM.from_config(scale.target, dtype=torch.bfloat16).eval()
        prompt = torch.tensor([random_tokens(scale.context // 16)])

    def generate(count: int) -> float:
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        return _seconds(lambda: model.generate(prompt, **options), replace(scale, repeats=2))

    return (generate(1 + scale.output_tokens) - generate(1)) / scale.output_tokens


def _bandwidth(device: torch.device, scale: Scale) -> float:
    values = torch.ones(scale.context**2 * 32, device=device)
    bandwidth = values.nbytes / _seconds(values.sum, scale)
    print(f"  reading memory: {bandwidth / 1e9:.0f} GB/s")
    return bandwidth


def _seconds(work: Callable[[], object], scale: Scale) -> float:
    """The mean of several runs, after one to warm up."""
    for repeats in (1, scale.repeats):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
    return (time.perf_counter() - start) / scale.repeats


def _report(name: str, seconds: float, ratio: float, least: float = 0, most: float = 0) -> None:
    aim, is_met = (f"at least {least}", ratio >= least) if least else (f"at most {most}", ratio <= most)
    print(f"  {name:54}{1000 * seconds:9.3f} ms {ratio:6.2f}  {aim:14}{'met' if is_met else 'missed'}")
