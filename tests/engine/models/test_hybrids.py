"""Qwen3.5's files, configs and drafters. Its logits and promise 1 are tested with the other families'."""

import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from draftline_engine import LoadError
from support.architectures import store_as_fp8
from support.checkpoints import OTHER_CORPUS, edit, write_tokenizer
from support.oracle import assert_as_close_as_bf16
from support.running import engine_for, random_tokens, request_for, run_plain, run_together

REQUEST = request_for(random_tokens(40), 12, ignore_eos=True, logprobs=2)
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}


@pytest.mark.parametrize("is_stacked", [False, True], ids=["experts apart", "experts stacked"])
@pytest.mark.parametrize("name", ["Qwen3.5", "Qwen3.5-MoE"])
def test_the_multimodal_checkpoint_answers_as_its_text_model(small, tmp_path, name, is_stacked):
    text = AutoModelForCausalLM.from_pretrained(small(name))
    config = AutoConfig.for_model(
        text.config.model_type.removesuffix("_text"),
        text_config=text.config.to_dict() | {"architectures": None},
        vision_config=VISION,
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    whole = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path, save_original_format=not is_stacked)
    write_tokenizer(tmp_path)
    assert (
        run_plain(engine_for(str(tmp_path)), REQUEST).answer
        == run_plain(engine_for(small(name)), REQUEST).answer
    )


def test_fp8_is_near_the_values_that_it_stands_for(small, tmp_path):
    narrow, wide = (shutil.copytree(small("Qwen3.5-MoE"), tmp_path / name) for name in ("fp8", "fp32"))
    save_file(store_as_fp8(narrow), wide / "model.safetensors", {"format": "pt"})
    engine = engine_for(str(narrow), cpu_isa="portable")
    assert "fp8" in engine.target.backend.description
    assert_as_close_as_bf16(str(wide), engine.target, random_tokens(50))


@pytest.mark.parametrize(
    ("target", "drafter"),
    [("Qwen3.5", "self"), ("Qwen3.5", "Llama 3"), ("Llama 3", "Qwen3.5"), ("Qwen3.5", "another tokenizer")],
)
@pytest.mark.parametrize("speculation", ["fixed:4", "auto"])
def test_a_hybrid_may_be_the_target_or_the_draft_model(small, target, drafter, speculation):
    others = {"self": "self", "another tokenizer": small("Qwen3.5", corpus=OTHER_CORPUS)}
    engine = engine_for(
        small(target), draft_model=others.get(drafter) or small(drafter), speculation=speculation
    )
    sampling = {"logit_bias": dict.fromkeys([70, 71, 72], 30), "logprobs": 1}  # So that guesses come true.
    requests = [request_for(random_tokens(length), 30, seed=1, **sampling) for length in (1, 17, 40)]
    outputs = run_together(engine, requests)
    assert [output.answer for output in outputs] == [
        run_plain(engine, request).answer for request in requests
    ]
    assert engine.stats().accepted_by_drafter["model"] > 0 or speculation == "auto"


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"linear_conv_kernel_dim": 5}, "linear_conv_kernel_dim = 5"),
        ({"linear_key_head_dim": 2**20}, "linear_key_head_dim = 1048576"),
        ({"linear_value_head_dim": 0}, "linear_value_head_dim = 0"),
        ({"linear_num_key_heads": 3}, "does not divide linear_num_value_heads"),
        ({"linear_num_value_heads": 2**40}, "linear_num_value_heads may be at most"),
        ({"linear_num_value_heads": 2}, "linear_attn.A_log"),
        ({"attn_output_gate": False}, "attn_output_gate = False"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type = 'sigmoid'"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"layer_types": ["linear_attention"] * 3}, "no layer of full attention"),
        ({"layer_types": ["linear_attention", "full_attention", "sliding_attention"]}, "sliding_attention"),
    ],
)
def test_a_config_that_asks_for_what_we_lack_is_refused_by_name(small, tmp_path, changes, complaint):
    edit(shutil.copytree(small("Qwen3.5"), tmp_path / "model") / "config.json", **changes)
    with pytest.raises(LoadError, match=complaint):
        engine_for(str(tmp_path / "model"))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"mtp_num_hidden_layers": 0}, "has no prediction layer"),
        ({"mtp_use_dedicated_embeddings": True}, "mtp_use_dedicated_embeddings"),
        ({}, "lack mtp.fc.weight"),
    ],
)
def test_a_prediction_layer_that_cannot_draft_is_refused(small, tmp_path, changes, complaint):
    edit(shutil.copytree(small("Qwen3.5"), tmp_path / "model") / "config.json", **changes)
    with pytest.raises(LoadError, match=complaint):
        engine_for(str(tmp_path / "model"), draft_model="mtp")
