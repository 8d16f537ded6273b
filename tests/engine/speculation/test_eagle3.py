import pytest
import torch
from safetensors.torch import save_file

from draftline_engine import LoadError
from support.checkpoints import edit, write_model
from support.eagle3 import FAVOURITES, RandomHead
from support.running import (
    compare_drafter,
    engine_for,
    expect_short_answers,
    random_tokens,
    request_for,
    run_plain,
    run_together,
)

# A random head predicts nothing, so a bias leaves it three tokens to choose from.
SAMPLING = {"logit_bias": dict.fromkeys(FAVOURITES, 30), "logprobs": 1}
TAPS = "eagle_aux_hidden_state_layer_ids"
HEADS = {
    "original": {},
    "narrower": {"width": 32, "embeds": True},
    "speculators": {"layout": "speculators", "norm_before_residual": True, "embeds": True, TAPS: [0, 3, 7]},
    "qwen3": {"layout": "speculators", "kind": "qwen3", "fc_norm": True, "norm_output": True},
    "four taps": {"layout": "speculators", "norm_before_fc": True, TAPS: [1, 2, 5, 6]},
}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=8, initializer_range=0.08)


@pytest.mark.parametrize(
    ("name", "backend", "weights"),
    [
        *((name, "cpu", "16bit") for name in HEADS),
        ("original", "cpu", "int8"),
        ("speculators", "reference", "16bit"),
        ("speculators", "triton", "16bit"),
        ("qwen3", "triton", "16bit"),
    ],
)
def test_its_logits_match_a_plain_statement(deep, tmp_path, name, backend, weights):
    head = RandomHead(tmp_path, deep, **HEADS[name])
    settings = {"draft_weights": weights, "speculation": "fixed:3", "kv_blocks": 16}
    engine = engine_for(deep, draft_model=head.folder, backend=backend, **settings)
    errors = compare_drafter(engine, head.logits)
    prompt, limit = random_tokens(21), 4 if backend == "triton" else 14
    run_together(engine, [request_for(prompt, limit, **SAMPLING)])
    if backend != "triton":
        forks = [request_for([*prompt[:19], token], limit, **SAMPLING) for token in (8, 9)]
        assert run_together(engine, forks)[0].usage.cached_prompt_tokens == 19
    assert len(errors) >= (2 if backend == "triton" else limit - 1)
    assert max(errors) < 0.06


@pytest.mark.parametrize("speculation", ["fixed:4", "auto"])
def test_it_changes_no_token(deep, tmp_path, speculation):
    requests = [
        request_for(random_tokens(length), 30, temperature=length % 2, seed=1, **SAMPLING)
        for length in (1, 2, 40, 61)
    ]
    alone, head = engine_for(deep, speculation="off"), RandomHead(tmp_path, deep)
    engine = engine_for(deep, draft_model=head.folder, speculation=speculation, kv_blocks=9, prompt_budget=13)
    expect_short_answers(engine)
    assert [o.answer for o in run_together(engine, requests)] == [
        run_plain(alone, r).answer for r in requests
    ]
    assert engine.stats().preemptions > 0
    assert engine.stats().accepted_by_drafter["model"] > 0 or speculation == "auto"
    assert engine.speculator.drafters[-1].model.pool.active == 0


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": 128}, "has hidden_size = 128, and .* has a hidden_size of 64"),
        ({"target_hidden_size": 96}, "has target_hidden_size = 96"),
        ({"vocab_size": 500}, "has vocab_size = 500, and .* has a vocab_size of 300"),
        ({TAPS: [1, 4, 8]}, rf"has {TAPS} = \[1, 4, 8\], and .* has 8 layers"),
        ({TAPS: [1, 4]}, r"fc.weight .* is \[64, 192\], and config.json calls for \[64, 128\]"),
        ({"num_hidden_layers": 2}, "num_hidden_layers = 2"),
        ({"draft_vocab_size": 50}, "lm_head.weight"),
        ({"speculators_model_type": "medusa"}, "the architecture 'medusa'"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_by_the_field_that_differs(deep, tmp_path, changes, cause):
    head = RandomHead(tmp_path, deep)
    edit(tmp_path / "config.json", **changes)
    with pytest.raises(LoadError, match=cause):
        engine_for(deep, draft_model=head.folder)


def test_a_d2t_that_holds_tokens_in_place_of_offsets_is_refused(deep, tmp_path):
    head = RandomHead(tmp_path, deep)
    save_file(head.tensors | {"d2t": head.token_ids}, tmp_path / "model.safetensors")
    with pytest.raises(LoadError, match="each row's token less the row's number"):
        engine_for(deep, draft_model=head.folder)


def test_a_pickled_head_and_a_head_without_its_target_are_refused(deep, tmp_path):
    head = RandomHead(tmp_path, deep)
    with pytest.raises(LoadError, match="pass it as --draft-model"):
        engine_for(head.folder)
    (tmp_path / "model.safetensors").unlink()
    torch.save(head.tensors, tmp_path / "pytorch_model.bin")
    with pytest.raises(LoadError, match="convert the weights"):
        engine_for(deep, draft_model=head.folder)
