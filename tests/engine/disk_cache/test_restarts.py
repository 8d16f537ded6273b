"""A new engine reads what an earlier one saved, if and only if that changes no bit."""

import shutil
from dataclasses import replace

import pytest

from support.backends import INSTRUCTION_SETS
from support.checkpoints import write_model
from support.disk_cache import block_files, engine_on, run_and_save
from support.eagle3 import FAVOURITES, RandomHead
from support.running import (
    engine_for,
    expect_short_answers,
    random_tokens,
    request_for,
    run_alone,
    run_plain,
    run_together,
)

REQUEST = request_for(random_tokens(100), 20, "salt", ignore_eos=True, logprobs=3)


def cold_and_restarted(folder, model, request=REQUEST, **settings):
    return [run_and_save(engine_on(folder, model, **settings), request) for _ in range(2)]


@pytest.mark.parametrize("kv_cache_bits", [16, 8])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", ["Llama 3", "DeepSeek-V3", "Mistral", "Gemma 4 E2B", "Phi-4", "Qwen3.5"])
def test_a_restart_reads_the_prefix_and_gives_the_same_logprobs(
    small, tmp_path, name, backend, kv_cache_bits
):
    settings = {"backend": backend, "kv_cache_bits": kv_cache_bits, "speculation": "off"}
    request = replace(REQUEST, prompt_tokens=REQUEST.prompt_tokens[:97])
    cold, restarted = cold_and_restarted(tmp_path, small(name), request, prompt_budget=32, **settings)
    assert (cold.usage.cached_prompt_tokens, restarted.usage.cached_prompt_tokens) == (0, 96)
    assert restarted.answer == cold.answer


def test_on_triton_a_block_from_disk_equals_the_one_in_memory(tiny, tmp_path):
    request = request_for(random_tokens(17), 1, ignore_eos=True, logprobs=3)
    settings = {"backend": "triton", "kv_cache_bits": 8, "deterministic": True, "speculation": "off"}
    run_and_save(first := engine_on(tmp_path, tiny, **settings), request)
    warm, restarted = (run_alone(each, request) for each in (first, engine_on(tmp_path, tiny, **settings)))
    assert (restarted.usage.cached_prompt_tokens, restarted.answer) == (16, warm.answer)


def test_the_next_turn_reads_an_answer_that_trees_made(tiny, tiny_drafter, tmp_path):
    first = run_and_save(
        engine_on(tmp_path, tiny, draft_model=tiny_drafter), replace(REQUEST, max_output_tokens=61)
    )
    assert first.usage.accepted_tokens > 0
    turn = replace(REQUEST, prompt_tokens=[*REQUEST.prompt_tokens, *first.ids, 7])
    engine = engine_on(tmp_path, tiny, draft_model=tiny_drafter)
    output = run_alone(engine, turn)
    assert output.usage.cached_prompt_tokens == engine.stats().disk.hit_tokens == 160
    assert output.answer == run_plain(engine, turn).answer


def test_a_drafter_that_reads_hidden_states_drafts_the_same(tmp_path):
    model = write_model(tmp_path / "model", num_hidden_layers=8, initializer_range=0.08)
    (tmp_path / "head").mkdir()
    head = RandomHead(tmp_path / "head", model)
    request = request_for(random_tokens(70), 60, logit_bias=dict.fromkeys(FAVOURITES, 30), logprobs=1)
    cold, restarted = cold_and_restarted(
        tmp_path, model, request, draft_model=head.folder, speculation="fixed:3"
    )
    assert (restarted.answer, restarted.usage.cached_prompt_tokens) == (cold.answer, 64)
    assert restarted.usage.accepted_tokens == cold.usage.accepted_tokens > 0


def test_a_block_serves_only_its_own_salt_weights_and_arithmetic(tiny, tmp_path):
    def cached(model=tiny, request=REQUEST, **settings):
        return run_alone(engine_on(tmp_path, model, **settings), request).usage.cached_prompt_tokens

    run_and_save(engine_on(tmp_path, tiny), REQUEST)
    assert cached(str(shutil.copytree(tiny, tmp_path / "copy")), threads=1, kv_blocks=30) == 96
    assert cached(request=replace(REQUEST, cache_salt="another")) == 0
    assert cached(write_model(tmp_path / "tuned", noise=0.01)) == 0
    assert cached(write_model(tmp_path / "stretched", rope_parameters={"rope_theta": 5e3})) == 0
    others = {"weights": "int8", "kv_cache_bits": 8, "block_size": 32, "backend": "reference"}
    for name, value in [*others.items(), *(("cpu_isa", isa) for isa in INSTRUCTION_SETS[1:])]:
        assert cached(**{name: value}) == 0, name


def test_a_score_reads_no_block_that_it_needs_logits_of(tiny, tmp_path):
    run_and_save(engine_on(tmp_path, tiny), replace(REQUEST, cache_salt=""))
    prompt, continuation = REQUEST.prompt_tokens[:48], REQUEST.prompt_tokens[48:]
    engine = engine_on(tmp_path, tiny)
    assert engine.score(prompt, continuation) == engine_for(tiny).score(prompt, continuation)
    assert engine.stats().disk.hit_tokens == 32


@pytest.mark.parametrize("name", ["Llama 3", "Qwen3.5"])
def test_readers_that_share_prefixes_and_are_preempted_get_their_own_answers(small, tmp_path, name):
    requests = [
        request_for(random_tokens(70, index % 3) + random_tokens(20, index), 60, ignore_eos=True, logprobs=1)
        for index in range(9)
    ]
    first = engine_on(tmp_path, small(name))
    expected = [run_and_save(first, request).answer for request in requests]
    engine = expect_short_answers(engine_on(tmp_path, small(name), kv_blocks=20, prompt_budget=24), 20)
    outputs = run_together(engine, requests)
    assert [output.answer for output in outputs] == expected
    assert all(80 <= output.usage.cached_prompt_tokens < 90 for output in outputs)
    assert engine.stats().preemptions > 0


@pytest.mark.parametrize(("lost", "cached"), [("nothing", 96), ("the last state", 48), ("a block", 0)])
def test_a_hybrid_reads_blocks_only_as_far_as_a_state(small, tmp_path, lost, cached):
    first, short = engine_on(tmp_path, small("Qwen3.5")), request_for(REQUEST.prompt_tokens[:50], 1, "salt")
    run_and_save(first, short)
    expected = run_and_save(first, replace(REQUEST, max_output_tokens=2))
    files, block_bytes = block_files(tmp_path), min(file.stat().st_size for file in block_files(tmp_path))
    states = [file for file in files if file.stat().st_size > block_bytes]
    assert (len(files), len(states)) == (8, 2)
    if lost != "nothing":
        (states[0] if lost == "the last state" else [f for f in files if f not in states][-2]).unlink()
    output = run_alone(engine_on(tmp_path, small("Qwen3.5")), replace(REQUEST, max_output_tokens=2))
    assert (output.usage.cached_prompt_tokens, output.answer) == (cached, expected.answer)


def test_a_size_of_zero_keeps_no_block(tiny, tmp_path):
    run_and_save(engine_on(tmp_path, tiny), REQUEST)
    run_and_save(engine_on(tmp_path, tiny, cache_dir_size=0), REQUEST)
    assert block_files(tmp_path) == []
