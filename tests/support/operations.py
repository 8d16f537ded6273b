"""Small models that put one operation each to work, the same way on any backend."""

import random
from dataclasses import replace
from types import SimpleNamespace

import torch

from draftline_engine.kv_cache.block_pool import BlockPool, SlidingWindow
from draftline_engine.kv_cache.state_pool import StatePool
from draftline_engine.runner.forward_batch import Span
from draftline_engine.runner.model_runner import ModelRunner
from draftline_engine.tree import Tree
from draftline_kernels import CacheLayout, ExpertOptions, Gating, Routing
from draftline_kernels.fp8 import Fp8
from draftline_kernels.ops import GEGLU
from draftline_kernels.quantization import Quantized
from draftline_kernels.recurrent import TAPS, DeltaWeights, StateLayout

CONTEXT = 4096
TOKENS = 97
NAN_TOKEN = TOKENS

# Bits, the group, and whether there are zero points.
STORED_FORMATS = [
    (4, 32, False),
    (4, 32, True),
    (4, 128, True),
    (8, 32, False),
    (8, 192, True),
    ("fp4", 32, False),
]

# Requests as (cached tokens, new tokens, tree nodes), with lengths around the edges of blocks and tiles.
RAGGED = [(0, 0, 1), (15, 0, 1), (16, 0, 1), (17, 0, 8), (0, 40, 1), (31, 20, 0), (300, 3, 64), (5, 70, 5)]


def weights(*size, seed=0):
    """Values that bf16 and fp16 both hold exactly, so that every backend starts from the same numbers."""
    values = torch.randn(*size, generator=torch.Generator().manual_seed(seed))
    return (values * 32).round().clamp(-127, 127) / 32


def paged(backend, forward, layout=None, blocks=64, block_size=16):
    layout = layout or CacheLayout(1, 1, 16, 16)
    layouts = [replace(layout, layers=0, window=0), layout] if layout.window else [layout]
    model = SimpleNamespace(
        forward=lambda ops, taps: forward(ops),
        cache_layouts=layouts,
        state_layout=None,
        context_length=CONTEXT,
    )
    window = SlidingWindow(layout.window, BlockPool(blocks, block_size), blocks) if layout.window else None
    return ModelRunner(model, backend, 2**30, BlockPool(blocks, block_size, window=window))


def linear(backend, inputs, outputs, has_bias=True):
    table, matrix = (
        backend.matrix(weights(TOKENS, inputs)),
        backend.matrix(weights(outputs, inputs, seed=1) / 3),
    )
    bias = backend.constant(weights(outputs, seed=2)) if has_bias else None
    return lambda ops: ops.linear(ops.outputs(ops.embed(table)), matrix, bias)


def small_operations(backend, width, gain=8):
    table, other = (
        backend.matrix(weights(TOKENS, 2 * width) * gain),
        backend.matrix(weights(TOKENS, width, seed=1)),
    )
    scale = backend.constant(weights(width, seed=2))

    def forward(ops):
        residual = ops.embed(other)
        x = ops.add_rms_norm(ops.gated_silu(ops.embed(table)), residual, scale, 1e-5)
        return ops.outputs(ops.add_rms_norm(ops.rms_norm(x, scale, 0.5), residual, scale, 1e-5))

    return forward


def other_operations(backend, head_width, heads=3):
    """Those that Llama does without."""
    width = heads * head_width
    table, positions = (backend.matrix(weights(TOKENS, width, seed=seed)) for seed in (0, 1))
    scale, bias = (backend.constant(weights(width, seed=seed)) for seed in (2, 3))
    head_scales = backend.constant(weights(2 * head_width, seed=4))
    stack = backend.stack(heads, lambda head: weights(21, 2 * head_width, seed=5 + head) / 8)

    def forward(ops):
        residual = ops.embed(table)
        x = ops.add_layer_norm(ops.embed_positions(positions), residual, scale, bias, 1e-5)
        y = ops.rms_norm_heads(ops.gelu(x), head_scales, head_width, 0.1)
        return ops.outputs(ops.columns(ops.linear_by_head(ops.join(x, y, heads), stack), 2, 21 * heads - 1))

    return forward


def newer_operations(backend, width=70):
    """Those of Gemma, Granite and OLMo, and the reordering of GPTQ's inputs."""
    table, other = (backend.matrix(weights(TOKENS, size, seed=size) * 2) for size in (2 * width, width))
    factors, half = backend.constant(weights(width, seed=2)), backend.constant(torch.tensor([0.5]))
    order = backend.constant(torch.arange(width + 9) * 11 % width)

    def forward(ops):
        x = ops.add(ops.scale(ops.gated(ops.embed(table), GEGLU), factors), ops.embed(other))
        x = ops.add(ops.gated(ops.embed(table), Gating(1.7, limit=2.0, shift=1.0)), ops.scale(x, half))
        return ops.outputs(ops.take_columns(ops.softcap(x, 5.0), order))

    return forward


def fp8_weights(outputs, inputs, group=64, seed=0):
    """Every code but NaN."""
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(254, (outputs, inputs), generator=generator)
    scales = (1 + torch.rand(outputs, -(-inputs // group), generator=generator)) / 1000
    return Fp8((codes + codes // 127).to(torch.uint8), scales, group)


def fp8_linear(backend, inputs, outputs):
    table, matrix = backend.matrix(weights(TOKENS, inputs)), backend.matrix(fp8_weights(outputs, inputs))
    bias = backend.constant(weights(outputs, seed=2))
    return lambda ops: ops.linear(ops.outputs(ops.embed(table)), matrix, bias)


def quantized_weights(outputs, inputs, bits, group, has_zero_points):
    """As a GGUF, AWQ or GPTQ file holds them. Some scales are negative, and some subnormal."""
    generator, size = torch.Generator().manual_seed(0), (outputs, -(-inputs // group))
    is_fp4, bits = bits == "fp4", 4 if bits == "fp4" else bits
    levels = torch.randint(2**bits, (outputs, inputs), generator=generator, dtype=torch.uint8)
    scales = torch.randn(size, generator=generator) / 2**bits
    scales[::5] *= 1e-4
    zero_points = (torch.rand(size, generator=generator) * 2**bits).half() if has_zero_points else None
    return Quantized(levels, scales.half(), bits, group, zero_points, is_fp4)


def embedded(backend, weight):
    """The values that a backend holds for a weight."""
    table = backend.matrix(weight)
    return run_rows(backend, lambda ops: ops.outputs(ops.embed(table)), range(weight.shape[0]))


def experts(backend, is_fp8=False, has_options=False, width=70, inner=40, count=12):
    """Scores come from a table, so that no rounding can tip a choice. One token's are not numbers."""
    routing, scores = (
        Routing(3, 3, 2, normalizes=True, scale=2.5, shared=1),
        weights(TOKENS + 1, count, seed=1),
    )
    scores[NAN_TOKEN] = torch.nan
    table, scores = (backend.unrounded.matrix(x) for x in (weights(TOKENS + 1, width), scores))
    bias = backend.constant(torch.arange(count).sin() / 5)

    def stack(*size):
        make = fp8_weights if is_fp8 else lambda *size, seed: weights(*size, seed=seed) / 8
        return backend.stack(count + 1, lambda index: make(*size, seed=index))

    gate_up, down = stack(2 * inner, width), stack(width, inner)
    constants = (
        backend.constant(weights(size, seed=size))
        for size in (count, (count + 1) * 2 * inner, (count + 1) * width)
    )
    options = ExpertOptions(True, GEGLU, *constants) if has_options else ExpertOptions()
    return lambda ops: ops.outputs(
        ops.mix_experts(ops.embed(table), ops.embed(scores), bias, routing, gate_up, down, options)
    )


def tokens(count):
    return [index % TOKENS for index in range(count)]


def run_rows(backend, forward, tokens):
    """A forward pass in which every row is an output."""
    model = paged(backend, forward, blocks=len(tokens))
    spans = []
    for token in tokens:
        table = model.new_table("")
        table.reserve(1)
        spans.append(Span(table, [], Tree(token)))
    return model.forward(spans).to("cpu", copy=True)


def attention_model(
    backend,
    heads,
    group,
    key_width,
    value_width,
    pairs=None,
    block_size=16,
    slots=1024,
    dirty=True,
    is_latent=False,
    window=0,
    has_sinks=False,
):
    """A token's embedding is its query, key and value. The pool starts full of NaN, its blocks shuffled."""
    layout = CacheLayout(2, heads, key_width, value_width, group, is_latent, window)
    table = weights(TOKENS + 1, heads * (group * key_width + layout.head_width))
    table[NAN_TOKEN] = torch.nan
    table = backend.matrix(table)
    angles = 3 * weights(min(slots, CONTEXT), pairs or key_width // 2, seed=1)
    rotary = backend.constant(torch.stack([angles.cos(), angles.sin()], dim=1))
    sinks = backend.constant(weights(heads * group, seed=2)) if has_sinks else None

    def forward(ops):
        queries = ops.rotate_and_store(ops.embed(table), 1, rotary)
        return ops.outputs(ops.attend(queries, 1, key_width**-0.5, sinks))

    model = paged(backend, forward, layout, slots // block_size, block_size)
    if dirty:
        dirty_pool(model)
    return model


def recurrent_model(backend, key_heads, value_heads, key_dim, value_dim):
    """A token's embedding is its inputs and gates. Its result is gated twice more, as attention's can be."""
    layout = StateLayout(2, key_heads, value_heads, key_dim, value_dim)
    values = value_heads * value_dim
    channels = 2 * key_heads * key_dim + values
    widths = channels + values, 2 * value_heads, values, 1
    table, gates, each, one = (
        backend.unrounded.matrix(weights(TOKENS, width, seed=width)) for width in widths
    )
    rates, biases = torch.linspace(-1, 3, value_heads), torch.linspace(-9, 1, value_heads)
    constants = weights(TAPS, channels, seed=2) / 2, rates, biases, weights(value_dim, seed=3)
    layer = DeltaWeights(*map(backend.constant, constants), 1e-6)

    def forward(ops, taps):
        x = ops.delta_rule(ops.embed(table), ops.embed(gates), 1, layer)
        return ops.outputs(ops.sigmoid_gate(ops.sigmoid_gate(x, ops.embed(each)), ops.embed(one)))

    model = SimpleNamespace(
        forward=forward,
        cache_layouts=[CacheLayout(1, 1, 16, 16)],
        state_layout=layout,
        context_length=CONTEXT,
    )
    return ModelRunner(model, backend, 2**30, BlockPool(64, 16, states=StatePool(16, interval=32)))


def assert_a_token_has_one_result(model, prefix, size):
    """In a tree, in a tree that runs in two passes, after a replay, and from a saved state."""
    text, tree, table = tokens(prefix), random_tree(random.Random(1), size), model.new_table("own")
    table.reserve(prefix + size)
    whole = model.forward([Span(table, text, tree)]).clone()
    table.advance(text, prefix)
    model.forward([Span(table, [], tree.cut(size, size // 2))])
    assert torch.equal(model.forward([Span(table, [], tree, size // 2)]), whole[size // 2 :])

    path = [node for node in range(size) if tree.masks[-1] >> node & 1]
    text += [tree.tokens[node] for node in path]
    table.keep_path(prefix, path[:-1])
    table.commit(text, len(text) - 1)
    assert torch.equal(model.forward([Span(table, [], Tree(text[-1]))])[0], whole[-1])

    other = model.new_table("own")
    other.start_from(other.find_prefix(text))
    assert other.num_computed_tokens == 32
    other.reserve(len(text))
    assert torch.equal(model.forward([Span(other, text[32:], scored=1)])[0], whole[-1])


def dirty_pool(model):
    block_size = model.pool.block_size
    fillers = [model.new_table("") for _ in range(model.pool.size)]
    for filler in fillers:
        filler.reserve(block_size)
    model.forward([Span(fillers[0], [NAN_TOKEN] * block_size)])
    pool = model.pool.with_window_pool[-1]
    pool.copy_slots((slot % block_size, slot) for slot in range(pool.size * block_size))
    if model.backend.name == "triton":
        kv_cache = model._kv_caches[-1]  # Its kernel stores only finite values.
        (kv_cache.slots if kv_cache.scales is None else kv_cache.scales).fill_(torch.nan)
    random.Random(0).shuffle(fillers)
    for filler in fillers:
        filler.release()


def random_tree(generator, size, vocabulary=TOKENS):
    tree = Tree(generator.randrange(vocabulary))
    while len(tree) < size:
        # Recent nodes are likelier parents, which makes the tree deep as well as wide.
        tree.add(max(generator.randrange(len(tree)) for _ in range(2)), generator.randrange(vocabulary))
    return tree


def run_ragged(model, shapes, seed=0):
    """One step for requests of the given (cached tokens, new tokens, tree nodes)."""
    generator = random.Random(seed)
    spans = []
    for cached, new, nodes in shapes:
        tokens = [generator.randrange(TOKENS) for _ in range(cached + new)]
        table = model.new_table("")
        assert table.reserve(cached + new + nodes)
        if cached:
            model.forward([Span(table, tokens[:cached])])
            table.advance(tokens, cached)
        spans.append(Span(table, tokens[cached:], random_tree(generator, nodes) if nodes else None))
    return model.forward(spans).to("cpu", copy=True)


def assert_nodes_equal_prompt_tokens(model, prefix, size, every=1):
    tree = random_tree(random.Random(prefix), size)

    def run(committed, tree):
        table = model.new_table("")
        table.reserve(len(committed) + len(tree))
        result = model.forward([Span(table, committed, tree)]).clone()
        table.release()
        return result

    in_the_tree = run(tokens(prefix), tree)
    for node in range(size - 1, -1, -every):
        *before, last = [*tokens(prefix), tree.tokens[0], *tree.tokens_to(node)]
        assert torch.equal(run(before, Tree(last))[0], in_the_tree[node])
