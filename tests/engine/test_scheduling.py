"""The scheduler, the block manager and the drafter together, on a fake model."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from draftline_engine import Candidates, Ending, Usage
from draftline_engine import engine as engine_module
from support.fake_model import VOCABULARY, expected_output, fake_engine
from support.running import Output, request_for, run_alone, run_together


def check_accounting(pool, tables):
    references = Counter(block for table in tables for block in table.blocks)
    assert all(pool.references(block) == references[block] for block in range(pool.size))
    assert pool.active == len(references)
    assert pool.shared == sum(count > 1 for count in references.values())
    for table in tables:
        assert len(table.blocks) == pool.blocks_for(table.length)
        assert all(references[block] == 1 for block in table.blocks[table.length // pool.block_size :])


def random_candidates(generator, truth):
    """A tree that holds a start of the true output among its branches."""
    tokens, parents, tip, depth = [], [], -1, 0
    for _ in range(generator.randrange(20)):
        if depth < len(truth) and generator.random() < 0.4:
            tokens.append(truth[depth])
            parents.append(tip)
            tip, depth = len(tokens) - 1, depth + 1
        else:
            parents.append(generator.randrange(-1, len(tokens)))
            tokens.append(generator.randrange(VOCABULARY))
    return Candidates(tokens, parents)


def expected_verification(candidates, truth):
    spelled = {tuple(candidates.tokens[i] for i in path) for path in candidates.paths()}
    accepted = max(
        length for length in range(len(truth) + 1) if not length or tuple(truth[:length]) in spelled
    )
    return truth[: accepted + 1], accepted


@pytest.mark.parametrize("seed", range(60))
def test_random_traffic_gets_the_answers_that_it_would_get_alone(seed):
    generator = random.Random(seed)
    block_size = generator.choice([1, 3, 4, 16])
    engine = fake_engine(
        blocks=-(-generator.choice([80, 130, 400]) // block_size),
        block_size=block_size,
        max_running=generator.choice([1, 3, 8]),
        prompt_budget=generator.choice([1, 7, 64]),
        speculation=generator.choice(["off", "auto", "auto", "ladder", "fixed:1", "fixed:16"]),
        draft_blocks=-(-generator.choice([30, 400]) // block_size),
    )
    drafter = engine.speculator.drafters[-1]
    stems = [[generator.randrange(1, VOCABULARY) for _ in range(45)] for _ in range(3)]
    outputs, expected, accepted_counts, cancelled = {}, {}, {}, set()

    def arrive(request_id):
        prompt = generator.choice(stems)[: generator.randint(1, 45)] + [1, 2, 3][: generator.randrange(4)]
        request = request_for(
            prompt, generator.randint(1, 30), generator.choice("ab"), seed=generator.randrange(2)
        )
        truth = expected_output(prompt, request.sampling.seed, request.max_output_tokens)
        resumed = generator.choice([0, 0, generator.randint(0, len(truth))])
        request, truth = replace(request, generated_tokens=truth[:resumed]), truth[resumed:]
        outputs[request_id], kind = Output(), generator.random()
        if kind < 0.1:
            engine.propose(request_id, request, generator.randrange(6))
            truth = []
        elif kind < 0.3:
            candidates = random_candidates(generator, truth)
            engine.add(request_id, request, candidates)
            truth, accepted_counts[request_id] = expected_verification(candidates, truth)
        else:
            engine.add(request_id, request)
        expected[request_id] = truth

    for _ in range(20_000):
        if len(outputs) < 50 and generator.random() < 0.4:
            arrive(len(outputs))
        if outputs and generator.random() < 0.05:
            cancelled.add(victim := generator.randrange(len(outputs)))
            engine.cancel(victim)
        for update in engine.step():
            outputs[update.request_id].take(update)
        check_accounting(engine.target.pool, [state.table for state in engine._states.values()])
        check_accounting(drafter.model.pool, drafter._tables.values())
        if len(outputs) == 50 and not engine.has_work:
            break

    assert engine.target.pool.active == drafter.model.pool.active == 0
    total = Usage()
    for request_id, output in outputs.items():
        total = total.plus(output.usage)
        if output.ending is Ending.CANCELLED:
            assert request_id in cancelled
            assert output.ids == expected[request_id][: len(output.ids)]
            continue
        assert output.ending
        assert output.ids == expected[request_id]
        if request_id in accepted_counts:
            assert sum(token.accepted for token in output.tokens) == accepted_counts[request_id]
    assert engine.stats().usage == total


def test_requests_that_arrive_together_compute_their_common_start_once():
    engine = fake_engine(prompt_budget=1000)
    outputs = run_together(engine, [request_for([1, 2] * 20 + [3, last]) for last in range(1, 6)])
    assert [output.usage.cached_prompt_tokens for output in outputs] == [0, 41, 41, 41, 41]


def test_nothing_is_shared_across_salts():
    engine = fake_engine()
    outputs = [run_alone(engine, request_for([1, 2] * 20, salt=salt)) for salt in "aba"]
    assert [output.usage.cached_prompt_tokens for output in outputs] == [0, 0, 39]


def test_the_least_recently_used_prefix_is_evicted_first():
    engine = fake_engine(blocks=6)
    hits = [
        run_alone(engine, request_for([first] * 8, 1)).usage.cached_prompt_tokens
        for first in (1, 2, 3, 1, 4, 1, 2)
    ]
    assert hits == [0, 0, 0, 7, 0, 7, 0]


def test_the_youngest_request_is_the_one_preempted():
    engine = fake_engine(blocks=4, speculation="off")
    for name, token in (("old", 1), ("young", 2)):
        engine.add(name, request_for([token] * 8, 8, seed=0, ignore_eos=True))
    assert [update.request_id for update in engine.step()] == ["old", "young"]
    assert [update.request_id for update in engine.step()] == ["old"]
    assert (engine.stats().preemptions, engine.stats().waiting) == (1, 1)


def test_a_running_stream_gets_a_token_in_every_step_of_a_long_prompt():
    engine = fake_engine(prompt_budget=10)
    engine.add("stream", request_for([1], 100, ignore_eos=True))
    engine.step()
    engine.add("long", request_for([2] * 100))
    for _ in range(9):
        assert [update.request_id for update in engine.step()] == ["stream"]
    assert [update.request_id for update in engine.step()] == ["stream", "long"]


def test_leaving_generate_early_frees_the_blocks():
    engine = fake_engine()
    tokens = engine.generate(request_for([1, 2, 3], 50, ignore_eos=True))
    next(tokens)
    tokens.close()
    assert not engine.has_work
    assert engine.stats().active_blocks == 0


def test_verifications_that_exceed_a_steps_nodes_take_several_steps(monkeypatch):
    monkeypatch.setattr(engine_module, "MOST_STEP_NODES", 10)
    engine, requests = fake_engine(), [request_for([3, 4, 5], 9, seed=i, ignore_eos=True) for i in range(4)]
    truths = [output.ids for output in run_together(engine, requests)]
    for index, request in enumerate(requests):
        engine.add(index, request, Candidates.chain(truths[index][:8]))
    outputs, nodes = [Output() for _ in requests], []
    while engine.has_work:
        before = engine.stats().usage.drafted_tokens
        for update in engine.step():
            outputs[update.request_id].take(update)
        nodes.append(engine.stats().usage.drafted_tokens - before)
    assert max(nodes) == 10
    assert [output.ids for output in outputs] == truths
