"""`auto` against the modes that it replaces, on a simulated clock."""

import random

import numpy as np
import pytest

from draftline_engine.runner.work import Work
from draftline_engine.speculation.calibration import Calibration, Siblings
from draftline_engine.speculation.policy.costs import CostModel
from support.running import request_for, run_alone
from support.simulated_clock import MACHINES, World, truth

WAVES = {1: 16, 4: 4, 32: 2, 100: 1}


def rate(machine, speculation, streams, skill=1.0):
    world = World(machine, skill)
    return world.rate(world.engine(speculation), streams, WAVES[streams])


@pytest.mark.parametrize(
    ("machine", "streams", "skill"),
    [
        *((machine, streams, 1.0) for machine in MACHINES for streams in (1, 4, 32)),
        *(
            (machine, streams, skill)
            for machine in ("wide cpu", "gpu")
            for streams, skill in ((1, 0), (1, 0.5), (32, 0))
        ),
        ("narrow cpu", 1, 0),
        ("gpu", 100, 1.0),
    ],
)
def test_auto_is_within_five_percent_of_the_best_other_mode(machine, streams, skill):
    others = {mode: rate(machine, mode, streams, skill) for mode in ("off", "ladder", "fixed:2", "fixed:5")}
    auto = rate(machine, "auto", streams, skill)
    print(f"auto {auto:.1f}, others {others}")
    assert auto >= 0.95 * max(others.values())


def test_trees_shrink_to_nothing_under_load_and_come_back():
    world = World("narrow cpu")
    engine, depths = world.engine("auto"), []
    for streams in (1, 60, 1):
        before = engine.stats().usage
        world.rate(engine, streams, waves=max(1, 4 // streams))
        after = engine.stats().usage
        depths.append(
            (after.drafted_tokens - before.drafted_tokens) / (after.target_steps - before.target_steps)
        )
    assert min(depths[0], depths[2]) > 3, depths
    assert depths[1] < 0.3, depths


def test_probes_find_a_drafter_that_has_become_useful():
    world = World("gpu", skill=0)
    engine = world.engine("auto")
    useless = world.rate(engine, 1, waves=16)
    assert engine.stats().lookahead_k == 0
    world.skill = 1
    world.rate(engine, 1, waves=24)
    assert world.rate(engine, 1, waves=8) > 1.5 * useless


def test_a_cold_first_pass_does_not_scare_the_drafter_off():
    world = World("wide cpu", cold_start=40)
    engine = world.engine("auto")
    world.rate(engine, 1, waves=1)
    assert engine.stats().usage.accepted_tokens > 32


def test_on_a_gpu_a_slow_host_does_not_keep_the_drafter_from_catching_up_with_a_crowd():
    def drafted_rate(speculation):
        world = World("gpu", host_seconds=6e-4)
        return world.rate(world.engine(speculation), 32, waves=1, length=300, prompt=1000)

    assert drafted_rate("auto") > 1.15 * drafted_rate("off")


def test_a_gpus_wide_pass_seems_cheap_before_it_is_tried():
    costs, by_rows = CostModel(is_on_gpu=True), MACHINES["gpu"][1]
    for rows in (800, 1, 1, 1, 1):
        costs.learn(Work.of([(rows, 1, 800)]), by_rows(rows))
    assert costs.seconds(Work.of([(1, 1, 800)] * 32)) < 1.5 * by_rows(32)


def test_a_long_match_spares_the_draft_model(monkeypatch):
    world = World("wide cpu")
    engine, passes = world.engine("auto"), []
    drafter = engine.speculator.drafters[-1]
    guess = drafter.guess
    monkeypatch.setattr(drafter, "guess", lambda *asked: passes.append(1) or guess(*asked))

    def run():
        passes.clear()
        request = request_for([truth(7, position) for position in range(20)], 200, seed=7)
        return run_alone(engine, request).usage.target_steps, len(passes)

    (first_steps, first_passes), _, (steps, later_passes) = run(), run(), run()
    assert steps < first_steps / 2
    assert later_passes < first_passes / 8


def test_a_prompts_chunks_shrink_while_a_stream_is_running():
    world = World("narrow cpu")
    engine = world.engine("off")
    run_alone(engine, request_for([3] * 900))
    engine.add("stream", request_for([1], 1000))
    engine.step()
    engine.add("long", request_for([2] * 2000, 1))
    gaps = []
    while engine.stats().usage.prompt_tokens < 2900 or engine.stats().running > 1:
        start = world.seconds
        engine.step()
        gaps.append(world.seconds - start)
    assert sorted(gaps)[len(gaps) // 2] < 10 * MACHINES["narrow cpu"][0](1)


@pytest.mark.parametrize("machine", ["wide cpu", "gpu"])
def test_costs_are_learnt_by_rows_and_context_through_noise_and_a_change_of_pace(machine):
    generator, costs, by_rows = random.Random(0), CostModel(), MACHINES[machine][0]

    def seconds(rows, length):
        return by_rows(rows) + by_rows(1) * length / 8000

    for index in range(400):
        rows, length = generator.choice([1, 3, 7, 12, 20, 50, 300]), generator.randrange(4000)
        noise = generator.gauss(1, 0.05) * (10 if index % 97 == 50 else 1)
        costs.learn(Work.of([(rows, 1, length)]), seconds(rows, length) * noise * (1 if index < 300 else 1.4))
    for rows, length in [(1, 100), (1, 4000), (9, 100), (40, 2000), (300, 500)]:
        assert costs.seconds(Work.of([(rows, 1, length)])) == pytest.approx(
            1.4 * seconds(rows, length), rel=0.1
        )


def test_calibration_learns_what_confidence_and_agreement_are_worth():
    generator, calibration = random.Random(0), Calibration(["suffixes", "model"])
    # Each has its guesses' confidences, by drafter, and the true chance of the first.
    cases = [([[0, 0.9]], 0.6), ([[0, 0.3]], 0.1), ([[0.5, 0.9]], 0.9), ([[0.9, 0]], 0.3), ([[0.3, 0]], 0.2)]

    def siblings(confidences):
        zeros = np.zeros(len(confidences))
        return Siblings(zeros.astype(np.int64), np.array(confidences), zeros, zeros)

    for _ in range(600):
        for confidences, chance in cases:
            calibration.learn(siblings(confidences), np.array([generator.random() < chance]))
    for confidences, chance in cases:
        assert calibration.probabilities(siblings(confidences))[0] == pytest.approx(chance, abs=0.06)


def test_a_rare_size_keeps_its_cost_through_a_long_and_noisy_life():
    generator, costs = random.Random(0), CostModel()
    for rows in [192] * 3 + generator.choices([1, 2, 3, 4, 5], k=10_000):
        costs.learn(Work(rows), (0.02 + rows / 1000) * generator.lognormvariate(0, 0.2))
    assert costs.seconds(Work(192)) == pytest.approx(0.212, rel=0.4)
