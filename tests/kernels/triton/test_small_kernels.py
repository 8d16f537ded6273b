"""Norms, the activation, the matrix product, slot copies and sampling, each against the reference."""

import math

import pytest
import torch

from draftline_kernels import CacheLayout, Draw, create_backend
from draftline_kernels.draw import NO_TOKEN
from support.draws import varied_draws
from support.gpu import HAS_GPU, assert_near_reference, every_mode, every_type, triton_backend
from support.operations import (
    NAN_TOKEN,
    STORED_FORMATS,
    TOKENS,
    experts,
    fp8_linear,
    linear,
    newer_operations,
    other_operations,
    quantized_weights,
    run_rows,
    small_operations,
    tokens,
    weights,
)


@every_type
@pytest.mark.parametrize("width", [15, 1100])
def test_norms_and_activation(fp16, width):
    backend = triton_backend(fp16, graph_rows=[8])
    assert_near_reference(backend, lambda b: run_rows(b, small_operations(b, width, gain=2), tokens(7)))


@every_type
def test_layer_norm_head_norms_and_products_by_head(fp16):
    assert_near_reference(
        triton_backend(fp16, graph_rows=[8]), lambda b: run_rows(b, other_operations(b, 19), tokens(7))
    )


@every_type
@pytest.mark.parametrize("rows", [3, 140])
def test_fp8_linear(fp16, rows):
    assert_near_reference(triton_backend(fp16), lambda b: run_rows(b, fp8_linear(b, 150, 70), tokens(rows)))


@pytest.mark.parametrize(
    ("fp16", "bits", "is_fp8", "rows"), [(False, 16, False, 70), (True, 16, True, 3), (True, 4, False, 3)]
)
def test_experts(fp16, bits, is_fp8, rows):
    backend = triton_backend(fp16, graph_rows=[4], bits=bits)
    assert_near_reference(backend, lambda b: run_rows(b, experts(b, is_fp8), tokens(rows)))


def test_experts_with_a_softmax_biases_and_scales():
    assert_near_reference(
        triton_backend(graph_rows=[4]), lambda b: run_rows(b, experts(b, has_options=True), tokens(3))
    )


@every_type
def test_other_gates_sums_factors_and_caps(fp16):
    assert_near_reference(
        triton_backend(fp16, graph_rows=[4]), lambda b: run_rows(b, newer_operations(b), tokens(3))
    )


def test_a_rows_experts_give_it_the_same_bits_beside_any_others():
    backend = triton_backend(fp16=True, deterministic=True, graph_rows=[4])
    forward = experts(backend)
    alone, together = (run_rows(backend, forward, rows) for rows in ([7], [1, NAN_TOKEN, 3, 4, 7]))
    assert torch.equal(alone[0], together[4])
    assert together.isnan().any(1).tolist() == [False, True, False, False, False]


@every_type
@every_mode
@pytest.mark.parametrize("rows", [3, 140])
def test_linear(fp16, deterministic, rows):
    backend = triton_backend(fp16, deterministic)
    assert_near_reference(backend, lambda b: run_rows(b, linear(b, 150, 70), tokens(rows)))


@every_type
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("rows", [3, 140])
def test_quantized_linear_and_embedding(fp16, bits, rows):
    assert_near_reference(
        triton_backend(fp16, bits=bits), lambda b: run_rows(b, linear(b, 150, 70), tokens(rows))
    )


@pytest.mark.parametrize("stored", STORED_FORMATS, ids=str)
def test_a_weight_that_is_quantized_already_keeps_its_values(stored):
    backend, weight = triton_backend(), quantized_weights(20, 270, *stored)
    assert torch.equal(
        backend.matrix(weight).rows(torch.arange(20, device=backend.device)).cpu(), weight.widened()
    )

    def run(backend):
        table, stack = backend.matrix(weights(TOKENS, 540)), backend.stack(2, lambda _: weight)
        return run_rows(
            backend, lambda ops: ops.outputs(ops.linear_by_head(ops.embed(table), stack)), tokens(3)
        )

    assert_near_reference(backend, run)


@every_type
@pytest.mark.parametrize("bits", [16, 8, 4])
def test_a_deterministic_product_gives_a_row_the_same_bits_among_any_others(fp16, bits):
    backend = triton_backend(fp16, deterministic=True, bits=bits)
    forward = linear(backend, *(4096, 1000) if HAS_GPU else (250, 40))
    whole = run_rows(backend, forward, tokens(300))
    for rows in (1, 17, 65, 129):
        assert torch.equal(run_rows(backend, forward, tokens(rows)), whole[:rows])


@every_type
def test_a_copy_reads_every_source_before_it_writes(fp16):
    cache = triton_backend(fp16).cache(CacheLayout(3, 7, 80, 80), 4, 16)
    expected = cache.slots.normal_().clone()
    sources, destinations = [*range(16), 40, 41, 42, 50], [*range(16, 32), 41, 42, 40, 50]
    expected[:, destinations] = expected[:, sources]
    cache.copy_slots(sources, destinations)
    assert torch.equal(cache.slots, expected)


@pytest.mark.parametrize(
    ("rows", "vocabulary"), [(40, 2), (60, 61), (300, 128_256) if HAS_GPU else (40, 9001)]
)
def test_sampling_ranks_as_the_reference_does(rows, vocabulary):
    backend = triton_backend()
    logits, draws = varied_draws(rows, vocabulary)
    expected = create_backend("reference").sample(logits, draws, 3)
    # Rows lie further apart than the vocabulary is long, as they do when a checkpoint pads it.
    padded = torch.nn.functional.pad(logits, (0, 5), value=99).to(backend.device)
    actual = backend.sample(padded[:, :vocabulary], draws, 3)

    assert actual.token_ids == expected.token_ids
    torch.testing.assert_close(
        torch.tensor(actual.confidences), torch.tensor(expected.confidences), atol=1e-3, rtol=0
    )
    assert torch.equal(padded[:, :vocabulary].cpu(), logits)


@pytest.mark.parametrize(
    "draw", [Draw(), Draw(temperature=0.01, top_k=30, top_p=0.9)], ids=["greedy", "filtered"]
)
def test_broken_logits_give_no_token_and_leave_other_rows_alone(draw):
    backend = triton_backend()
    logits = torch.arange(40.0, device=backend.device).repeat(4, 1)
    logits[0, 3], logits[1, 37], logits[2], logits[3, :35] = torch.nan, torch.inf, -torch.inf, -torch.inf
    assert backend.sample(logits, [draw] * 4, 1).token_ids == [[NO_TOKEN], [NO_TOKEN], [NO_TOKEN], [39]]


def test_logprobs_match_the_reference_and_do_not_depend_on_the_batch():
    logits, chosen, tops = (
        weights(4, 9001) * 3 + torch.arange(9001) / 1e6,
        [7, 8, 9000, 0],
        {0: 3, 2: 0, 3: 1},
    )
    logits[3, 5] = torch.nan
    backend, reference = triton_backend(), create_backend("reference")
    ours, theirs = (
        each.logprobs(each.constant(logits), tops, each.indices(chosen)) for each in (backend, reference)
    )
    for row in (0, 2):
        assert ours(row)[0] == pytest.approx(theirs(row)[0], abs=1e-5)
        assert dict(ours(row)[1]) == pytest.approx(dict(theirs(row)[1]), abs=1e-5)
    assert (math.isnan(ours(3)[0]), ours(3)[1]) == (True, [])
    assert backend.logprobs(backend.constant(logits[2:3]), {0: 0}, backend.indices([9000]))(0) == ours(2)
