"""What each architecture adds to promise 1. Their logits are in `test_logits`."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from draftline_engine import LoadError
from support.architectures import SMALL, SWITCH, store_as_fp8, write_small
from support.backends import every_backend
from support.operations import run_ragged
from support.oracle import assert_as_close_as_bf16, their_logits
from support.running import (
    engine_for,
    expect_short_answers,
    random_tokens,
    request_for,
    run_alone,
    run_plain,
    run_together,
)
from support.shards import on_two_ranks_and_one

ONE_KV_HEAD = ["Qwen3", "Phi-4", "OLMo 2", "Gemma 4 E2B", "gpt-oss"]  # Both ranks then hold it.


def varied_requests(lengths=(1, 20, 50, 70)):
    prompt = random_tokens(max(lengths))
    return [
        request_for(prompt[:length], 24, temperature=index % 2, seed=index, logprobs=2, ignore_eos=True)
        for index, length in enumerate(lengths)
    ]


@pytest.mark.parametrize("weights", ["auto", "int4"])
@pytest.mark.parametrize("name", SMALL)
def test_trees_batches_preemption_and_a_warm_cache_change_nothing(small, name, weights):
    alone, requests = engine_for(small(name), weights=weights, threads=1), varied_requests()
    expected = [run_plain(alone, request).answer for request in requests]
    for blocks in (64, 6):
        settings = {"weights": weights, "kv_blocks": blocks, "prompt_budget": 13, "threads": 2}
        engine = engine_for(small(name), draft_model=small(name), **settings)
        expect_short_answers(engine)
        for _ in range(2):
            assert [output.answer for output in run_together(engine, requests)] == expected
        assert engine.stats().usage.accepted_tokens > 0
    assert engine.stats().preemptions > 0


def test_longrope_switches_where_transformers_does_whatever_the_cache_holds(small):
    model = small("Phi-4")
    engine = engine_for(model, draft_model=model, speculation="fixed:5", backend="reference")
    for request in varied_requests([SWITCH + 9, SWITCH - 7, SWITCH, SWITCH + 1]):
        output = run_alone(engine, replace(request, max_output_tokens=12))
        text = list(request.prompt_tokens)
        for token in output.tokens:
            expected = their_logits(model, torch.float32, (tuple(text),))[0].log_softmax(0)[token.id]
            assert token.logprobs.chosen == pytest.approx(expected.item(), abs=1e-3)
            text.append(token.id)
    assert output.usage.cached_prompt_tokens == SWITCH


@pytest.fixture(scope="module")
def fp8(tmp_path_factory):
    """A checkpoint in FP8, and one in fp32 with the values that it stands for."""
    narrow, wide = tmp_path_factory.mktemp("fp8"), tmp_path_factory.mktemp("fp32")
    write_small(narrow, "DeepSeek-V3")
    shutil.copytree(narrow, wide, dirs_exist_ok=True)
    save_file(store_as_fp8(narrow), wide / "model.safetensors", {"format": "pt"})
    return str(narrow), str(wide)


@every_backend
def test_fp8_gives_the_logits_of_the_values_that_it_stands_for(fp8, backend_name, isa):
    engine = engine_for(fp8[0], backend=backend_name, cpu_isa=isa)
    assert "fp8" in engine.target.backend.description
    assert_as_close_as_bf16(fp8[1], engine.target, random_tokens(50))


def test_fp8_keeps_promise_1_and_can_be_rounded_further(fp8):
    engine, requests = engine_for(fp8[0], draft_model=fp8[0], threads=2), varied_requests()
    assert [o.answer for o in run_together(engine, requests)] == [
        run_plain(engine, r).answer for r in requests
    ]
    narrow, wide = (run_plain(engine_for(model, weights="int8"), requests[1]).answer for model in fp8)
    assert narrow == wide


def test_a_nan_in_fp8_is_named(fp8, tmp_path):
    file = shutil.copytree(fp8[0], tmp_path / "model") / "model.safetensors"
    tensors, name = load_file(file), "model.layers.1.mlp.experts.3.up_proj.weight"
    tensors[name].view(torch.uint8)[5, 6] = 255
    save_file(tensors, file)
    with pytest.raises(LoadError, match=name):
        engine_for(str(file.parent))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in [*SMALL, "FP8"]),
        *((name, {"num_key_value_heads": 1}) for name in ONE_KV_HEAD),
    ],
)
def test_two_shards_add_up_to_the_whole(small, fp8, name, changes):
    model = fp8[0] if name == "FP8" else small(name, **changes)
    shared, whole = on_two_ranks_and_one(model, lambda runner: run_ragged(runner, [(20, 3, 5), (0, 9, 1)]))
    torch.testing.assert_close(shared, whole, atol=0.1, rtol=0)
