"""Rotary, the cache write and attention, against the reference, over a pool that starts full of NaN."""

import random
from itertools import product

import numpy as np
import pytest
import torch

from draftline_engine.kv_cache.block_pool import BlockPool
from draftline_engine.kv_cache.block_table import BlockTable
from draftline_engine.runner.forward_batch import Span, build_step
from draftline_engine.tree import Candidates, Tree
from draftline_kernels.triton.backend import GRAPH_ROWS
from draftline_kernels.triton.inputs import LaunchSizes
from draftline_kernels.triton.tiling import MAX_SPLITS, Tiling
from gpu.spans import span_after
from support.gpu import HAS_GPU, assert_near_reference, every_mode, triton_backend
from support.operations import (
    NAN_TOKEN,
    RAGGED,
    assert_nodes_equal_prompt_tokens,
    attention_model,
    random_tree,
    run_ragged,
    tokens,
)

SHAPES = [
    {"heads": 2, "group": 1, "key_width": 64, "value_width": 64},
    {"heads": 2, "group": 3, "key_width": 80, "value_width": 80, "block_size": 4},
    {"heads": 1, "group": 7, "key_width": 96, "value_width": 96, "pairs": 36, "block_size": 32},
    {"heads": 1, "group": 4, "key_width": 128, "value_width": 128},
]
# fp16, and deterministic. The interpreter is slow, so there the shapes and tests share these out.
SETTINGS = [(True, True), (False, True), (True, False), (False, False)]
SMALL = {"heads": 1, "group": 3, "key_width": 22, "value_width": 10, "block_size": 7}
SHORTER = [(min(cached, 70), new, nodes) for cached, new, nodes in RAGGED]  # For the interpreter.


def assert_attends(backend, shape, requests):
    assert_near_reference(backend, lambda b: run_ragged(attention_model(b, **shape), requests))


@pytest.mark.parametrize("index", range(len(SHAPES)))
def test_prompts_decodes_and_trees_in_one_batch(index):
    for fp16, deterministic in SETTINGS if HAS_GPU else [SETTINGS[index]]:
        assert_attends(triton_backend(fp16, deterministic), SHAPES[index], RAGGED if HAS_GPU else SHORTER)


@pytest.mark.parametrize(("fp16", "deterministic"), SETTINGS if HAS_GPU else SETTINGS[1:3])
def test_a_long_context_is_split_among_programs_in_a_padded_step(fp16, deterministic):
    backend = triton_backend(fp16, deterministic)
    assert_attends(backend, SMALL | {"slots": 700}, [(575, 0, 9), (63, 0, 2)])


@pytest.mark.parametrize("graph_rows", [[], [32]], ids=["eager", "graph"])
def test_neighbours_read_a_shared_prefix_together(graph_rows):
    def run(backend):
        model, spans = attention_model(backend, **SMALL, has_sinks=True, slots=700), []
        text = tokens(330)
        for length, nodes in [(330, 5), (20, 1), (290, 1), (300, 7), (270, 0)]:
            table = model.new_table("")
            table.start_from(table.find_prefix(text[:length]))
            table.reserve(length + nodes)
            if length == len(text):
                model.forward([Span(table, text[:-1])])
                table.advance(text, length - 1)
            tree = random_tree(random.Random(0), nodes) if nodes else None
            spans.append(Span(table, text[table.num_computed_tokens : length], tree, scored=not nodes))
        steps.append(build_step(spans))
        return model.forward(spans).cpu()

    steps = []
    assert_near_reference(triton_backend(graph_rows=graph_rows), run)
    tiling = Tiling(3, 64, 64, 3, 8, SMALL["block_size"], deterministic=False)
    programs, _ = tiling.divide(
        steps[0], steps[0].visible, steps[0].lengths.repeat(np.diff(steps[0].row_starts))
    )
    assert {(start, stop) for *_, start, stop, _ in programs.tolist()} >= {(0, 266), (266, 291), (0, 335)}


def test_a_long_request_among_short_ones_gets_programs_by_its_length():
    pool, tiling = BlockPool(4200, 16), Tiling(4, 64, 64, 3, 66, 16, deterministic=False)
    step = build_step([span_after(pool, length - 1, 0, 1) for length in [32768, *[512] * 63]])
    programs, _ = tiling.divide(step, step.lengths, step.lengths)
    assert len(programs) <= tiling.max_programs(64)
    assert (programs[:, 6] / programs[:, 4]).max() <= 1.1 * step.lengths.mean()


@every_mode
def test_a_group_that_is_larger_than_a_tile(deterministic):
    shape = {"heads": 1, "group": 71, "key_width": 16, "value_width": 16, "slots": 64}
    assert_attends(triton_backend(deterministic=deterministic), shape, [(5, 0, 3), (0, 0, 1)])


@every_mode
def test_latent_attention(deterministic):
    shape = {"heads": 1, "group": 16, "key_width": 576, "value_width": 512, "pairs": 32, "is_latent": True}
    requests = RAGGED if HAS_GPU else [(17, 0, 4), (0, 19, 1)]
    backend = triton_backend(fp16=not deterministic, deterministic=deterministic, graph_rows=[4])
    assert_attends(backend, shape | {"slots": 1024 if HAS_GPU else 64}, requests)


@every_mode
@pytest.mark.parametrize("window", [3, 40])
def test_a_window_and_sinks(deterministic, window):
    backend = triton_backend(fp16=deterministic, deterministic=deterministic, graph_rows=[])
    shape = SMALL | {"window": window, "has_sinks": window > 3, "slots": 1024 if HAS_GPU else 420}
    assert_attends(backend, shape, RAGGED if HAS_GPU else [(290, 0, 12), (0, 45, 1)])
    if deterministic:
        assert_nodes_equal_prompt_tokens(attention_model(backend, **shape, dirty=False), 60, 12, every=6)


@pytest.mark.parametrize("latent", [{}, {"is_latent": True, "pairs": 6}], ids=["GQA", "MLA"])
def test_an_8_bit_cache(latent):
    backend = triton_backend(fp16=not latent, deterministic=True, kv_cache_bits=8)
    shape = SMALL | latent | {"slots": 1024 if HAS_GPU else 140}
    assert_attends(backend, shape, RAGGED if HAS_GPU else [(40, 0, 4), (0, 19, 1)])
    assert_nodes_equal_prompt_tokens(attention_model(backend, **shape), 30, 12, every=1 if HAS_GPU else 7)


def test_offsets_past_two_to_the_31():
    def run(backend):
        # Memory that is never touched costs the interpreter nothing.
        slots = 2**31 // 256 + 1024 if backend.name == "triton" else 1024
        model = attention_model(backend, 1, 2, 128, 128, block_size=256, slots=slots, dirty=False)
        BlockTable(model.pool, "").reserve(slots - 1024)
        model.pool.copy_slots([(slots - 1, slots - 2)])
        return run_ragged(model, [(20, 3, 4), (0, 5, 1)])

    assert_near_reference(triton_backend(fp16=True), run)


@pytest.mark.parametrize(
    ("fp16", "prefix"),
    [*product([False, True], [0, 58, 250, 2040])] if HAS_GPU else [(False, 0), (False, 58), (True, 250)],
)
def test_a_deterministic_node_gets_the_bits_of_the_same_token_in_a_prompt(fp16, prefix):
    shape = SHAPES[-1] | {"slots": 4096} if HAS_GPU else SMALL | {"slots": 350}
    model = attention_model(triton_backend(fp16, deterministic=True), **shape)
    assert_nodes_equal_prompt_tokens(model, prefix, *(64, 1) if HAS_GPU else (20, 7))


def test_a_deterministic_request_gets_the_same_bits_alone_and_in_a_batch():
    backend, requests = triton_backend(deterministic=True), [(270, 0, 6), (3, 30, 1), (0, 0, 1)]
    alone, together = (run_ragged(attention_model(backend, **SMALL), r) for r in (requests[:1], requests))
    assert torch.equal(alone, together[:6])


@every_mode
def test_a_node_that_is_not_a_number_spoils_only_the_rows_that_see_it(deterministic):
    model = attention_model(triton_backend(fp16=True, deterministic=deterministic), **SMALL)
    table = BlockTable(model.pool, "")
    table.reserve(7)
    tree = Tree.from_candidates(1, Candidates([NAN_TOKEN, 2, 3], [-1, -1, 0]))
    assert model.forward([Span(table, [4, 5, 6], tree)]).isnan().any(1).tolist() == [False, True, False, True]


def test_a_long_decode_beside_prefills_keeps_partial_results_within_their_budget():
    pool, tiling = BlockPool(1300, 16), Tiling(4, 128, 64, 3, 66, 16, deterministic=False)
    step = build_step([span_after(pool, 16_000, 0, 1), *(span_after(pool, 0, 128, 0) for _ in range(16))])
    sizes = LaunchSizes.for_step(step, tiling)
    assert sizes.splits > 2
    assert sizes.rows * sizes.splits <= 1.1 * GRAPH_ROWS[-1] * MAX_SPLITS
