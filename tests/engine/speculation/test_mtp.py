import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

from support.architectures import HYBRIDS, write_predicting_qwen
from support.running import (
    compare_drafter,
    engine_for,
    expect_short_answers,
    random_tokens,
    request_for,
    run_plain,
    run_together,
)

# A random layer predicts nothing, so a bias leaves it three tokens to choose from.
SAMPLING = {"logit_bias": dict.fromkeys([5, 6, 7], 30), "logprobs": 1}


@pytest.fixture(scope="module", params=["DeepSeek-V3", "Qwen3.5", "Qwen3.5-MoE"])
def family(request, predicting, tmp_path_factory):
    """A model with a prediction layer, and how to state that layer."""
    if request.param not in HYBRIDS:
        return predicting, state_deepseeks
    return write_predicting_qwen(tmp_path_factory.mktemp("predicting"), request.param), state_qwens


def state_deepseeks(folder):
    stored = {key: value.float() for key, value in load_file(f"{folder}/model.safetensors").items()}
    layer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, num_hidden_layers=3).model
    layer.layers = layer.layers[2:]
    names = "enorm", "hnorm", "eh_proj", "shared_head.norm"
    return PlainStatement(folder, layer, *(stored[f"model.layers.2.{name}.weight"] for name in names))


def state_qwens(folder):
    """As in vLLM's `qwen3_5_mtp.py`: the token comes first, and a norm is stored as its distance from 1."""
    stored = {key: value.float() for key, value in load_file(f"{folder}/model.safetensors").items()}
    renamed = {key.replace("mtp.", "model."): value for key, value in stored.items() if "mtp.layers" in key}
    config = AutoConfig.from_pretrained(folder)
    config.update({"num_hidden_layers": 1, "layer_types": ["full_attention"]})
    model_class = type(AutoModelForCausalLM.from_config(config))
    layer = model_class.from_pretrained(None, config=config, state_dict=renamed, dtype=torch.float32).model
    norms = (1 + stored[f"mtp.pre_fc_norm_{name}.weight"] for name in ("embedding", "hidden"))
    return PlainStatement(folder, layer, *norms, stored["mtp.fc.weight"], stored["mtp.norm.weight"])


class PlainStatement:
    """DeepSeek-V3's report, section 2.2, with transformers' own decoder layer and no cache."""

    def __init__(self, folder, layer, token_norm, state_norm, merge, final_norm):
        self.target = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.layer, self.norms, self.merge = layer, (token_norm, state_norm), merge
        layer.norm.weight.data = final_norm

    @torch.no_grad()
    def logits(self, committed, drafted):
        states = self.target.model(torch.tensor([committed[:-1]])).last_hidden_state[0]
        for count in range(len(drafted) + 1):
            tokens = self.target.model.embed_tokens(torch.tensor([*committed[1:], *drafted[:count]]))
            normed = [
                functional.rms_norm(x, [64], norm, 1e-6)
                for x, norm in zip([tokens, states], self.norms, strict=True)
            ]
            merged = torch.cat(normed, dim=1) @ self.merge.T
            last = self.layer(inputs_embeds=merged[None], use_cache=False).last_hidden_state[0, -1:]
            states = torch.cat([states, last])
        return self.target.lm_head(last)[0]


@pytest.mark.parametrize("backend", ["reference", "cpu", "triton"])
def test_its_logits_match_a_plain_statement(family, backend):
    folder, state = family
    settings = {"draft_model": "mtp", "draft_weights": "16bit", "speculation": "fixed:2", "kv_blocks": 16}
    # A set that rounds activations to bf16 puts over a tenth of this random model's rows far off.
    engine = engine_for(folder, backend=backend, cpu_isa="portable", **settings)
    errors = compare_drafter(engine, state(folder).logits)
    prompt, limit = random_tokens(21), 4 if backend == "triton" else 14
    run_together(engine, [request_for(prompt, limit, **SAMPLING)])
    forks = [request_for([*prompt[:19], token], limit, **SAMPLING) for token in (8, 9)[: limit // 4]]
    assert run_together(engine, forks)[0].usage.cached_prompt_tokens == (16 if engine.target.states else 19)
    # Rounding may tip a rare choice of experts. A wrong state would put a row about 1 away.
    assert len(errors) >= limit
    assert sorted(errors)[len(errors) * 9 // 10] < 0.05


@pytest.mark.parametrize("speculation", ["fixed:4", "auto"])
def test_it_changes_no_token(family, speculation):
    predicting, _ = family
    requests = [
        request_for(random_tokens(length), 30, temperature=length % 2, seed=1, **SAMPLING)
        for length in (1, 2, 40, 61)
    ]
    alone = engine_for(predicting, speculation="off")
    scarce = {"kv_blocks": 9, "recurrent_states": 8, "prompt_budget": 13}
    engine = engine_for(predicting, draft_model="mtp", speculation=speculation, **scarce)
    expect_short_answers(engine)
    assert [o.answer for o in run_together(engine, requests)] == [
        run_plain(alone, r).answer for r in requests
    ]
    assert engine.stats().preemptions > 0
    assert engine.stats().usage.accepted_tokens > 0 or speculation == "auto"
    assert engine.speculator.drafters[-1].model.pool.active == 0


def test_a_proposal_comes_from_suffixes_since_the_target_does_not_run(predicting):
    engine = engine_for(predicting, draft_model="mtp")
    engine.propose(0, request_for([5, 6, 7, 8, 5, 6]), 2)
    (update,) = engine.step()
    assert update.proposal.tokens == [7, 8]
