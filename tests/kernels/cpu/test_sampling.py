import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from draftline_kernels import Adjustment, Draw, create_backend
from draftline_kernels.draw import NO_TOKEN, noise_of, philox
from draftline_kernels.reference.sampling import gumbel_noise
from support.backends import every_backend, every_isa
from support.draws import varied_draws


@pytest.mark.parametrize(
    ("key", "counter", "words"),
    [
        (0, [0] * 4, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (-1, [0xFFFFFFFF] * 4, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            0x299F31D0_A4093822,
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_gives_the_known_answers_of_random123(key, counter, words):
    assert philox(key, np.array(counter, np.uint64)[:, None])[:, 0].tolist() == words


@every_isa
@pytest.mark.parametrize("vocabulary", [2, 61, 5003])
def test_cpu_ranks_as_the_reference_does(isa, vocabulary):
    logits, draws = varied_draws(300, vocabulary)
    expected = create_backend("reference").sample(logits, draws, 3)
    actual = create_backend("cpu", isa=isa).sample(logits, draws, 3)
    assert actual.token_ids == expected.token_ids
    torch.testing.assert_close(
        torch.tensor(actual.confidences), torch.tensor(expected.confidences), atol=0.01, rtol=0
    )
    best = create_backend("cpu", isa=isa).sample(logits, draws, 1).token_ids
    assert best == [tokens[:1] for tokens in expected.token_ids]


@pytest.mark.parametrize("backend_name", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("filters", "warpers"),
    [
        ({}, []),
        ({"top_k": 5}, [TopKLogitsWarper(5)]),
        ({"top_p": 0.8}, [TopPLogitsWarper(0.8)]),
        ({"min_p": 0.1}, [MinPLogitsWarper(0.1)]),
        (
            {"top_k": 9, "top_p": 0.9, "min_p": 0.02},
            [TopKLogitsWarper(9), TopPLogitsWarper(0.9), MinPLogitsWarper(0.02)],
        ),
    ],
)
def test_samples_follow_the_distribution_that_transformers_gives(backend_name, filters, warpers):
    count, seen = 3000, [1, 4, 7, 11]
    logits = torch.randn(1, 20, generator=torch.Generator().manual_seed(0))
    scores = logits
    for warper in [RepetitionPenaltyLogitsProcessor(1.5), TemperatureLogitsWarper(0.8), *warpers]:
        scores = warper(torch.tensor([seen]), scores)
    expected = scores[0].double().softmax(0).numpy() * count

    penalty = Adjustment(np.array(seen, np.int32), np.full(4, 1.5, np.float32), np.zeros(4, np.float32))
    draws = [
        Draw(seed=i // 50, position=i % 50, temperature=0.8, adjustment=penalty, **filters)
        for i in range(count)
    ]
    ranking = create_backend(backend_name).sample(logits.repeat(count, 1), draws, 1)
    observed = np.bincount(np.ravel(ranking.token_ids), minlength=20)
    assert not observed[expected == 0].any()
    assert chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 0.001


@every_backend
def test_broken_logits_give_no_token_and_leave_other_rows_alone(backend_name, isa):
    logits = torch.arange(40.0).repeat(4, 1)
    logits[0, 3], logits[1, 37], logits[2] = torch.nan, torch.inf, -torch.inf
    ranking = create_backend(backend_name, isa=isa).sample(logits, [Draw()] * 4, 1)
    assert ranking.token_ids == [[NO_TOKEN], [NO_TOKEN], [NO_TOKEN], [39]]


@every_isa
@pytest.mark.parametrize("vocabulary", [8, 61, 5003])
def test_the_top_logits_are_pytorchs(isa, vocabulary):
    logits = torch.randn(37, vocabulary + 5, generator=torch.Generator().manual_seed(0))[:, :vocabulary]
    tokens, values = create_backend("cpu", isa=isa).top_logits(logits, 8)()
    expected = logits.topk(8)
    assert (tokens.tolist(), values.tolist()) == (expected.indices.tolist(), expected.values.tolist())


def test_the_noise_of_single_tokens_is_that_of_the_whole_row():
    seeds, positions, tokens = np.array([0, -7, 2**62]), np.array([0, 5, 9000]), np.array([3, 0, 98])
    rows = [gumbel_noise(int(seed), int(at), 99) for seed, at in zip(seeds, positions, strict=True)]
    expected = [float(row[token]) for row, token in zip(rows, tokens, strict=True)]
    assert noise_of(seeds, positions, tokens).tolist() == pytest.approx(expected)
