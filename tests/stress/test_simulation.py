"""The block manager, the scheduler and the drafters together. `make simulate` runs a million steps."""

import random

import pytest

from draftline_engine.scheduling.fair_share import FairShare
from support.fairness import UNFAIR_POLICIES, assert_nobody_starves
from support.fake_model import Parts
from support.planted_faults import FAULTS
from support.simulation import simulate

SEEDS = 8


class RandomPolicy(FairShare):
    def __init__(self):
        super().__init__()
        self._random = random.Random(0)

    def order(self, states):
        return self._random.sample(states, len(states))

    def next_to_preempt(self, running):
        return self._random.choice(running)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_traffic_gets_the_answers_that_it_would_get_alone(seed, full_size, report):
    tally = simulate(seed, (1_000_000 if full_size else 12_000) // SEEDS)
    report(tally)
    assert all(tally[event] for event in ("cached_tokens", "accepted_tokens"))
    assert tally["copies"] or tally["tokens_from_saved_states"]


def test_nobody_starves_under_endless_floods(full_size):
    for seed in range(40 if full_size else 3):
        assert_nobody_starves(seed)


@pytest.mark.parametrize("policy", UNFAIR_POLICIES)
def test_a_planted_unfair_policy_is_caught(policy):
    with pytest.raises(AssertionError, match="starves"):
        assert_nobody_starves(0, Parts(queue_policy=policy))


def test_no_queue_policy_changes_an_answer(full_size):
    assert simulate(0, 100_000 if full_size else 4000, Parts(queue_policy=RandomPolicy))["preemptions"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, engine_errors):
    with pytest.raises(AssertionError):
        simulate(0, 50_000, FAULTS[fault])
    engine_errors.take()  # A drafter may meet the fault first.
