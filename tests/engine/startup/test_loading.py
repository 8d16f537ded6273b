import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from draftline_engine import Ending, LoadError, Message
from draftline_kernels import Backend
from support.architectures import LONGROPE
from support.checkpoints import edit, write_model
from support.running import engine_for, request_for, run_alone, run_plain, run_together


def refusal(model, **settings):
    with pytest.raises(LoadError) as caught:
        engine_for(str(model), **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba"}, "'mamba'"),
        ({"model_type": "gemma2"}, "the nearest is gemma"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "'dynamic'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"intermediate_size": 128}, "calls for"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers may be at most"),
        ({"head_dim": 2**30}, "head_dim may be at most"),
        ({"hidden_size": "wide"}, "config.json"),
    ],
)
def test_a_config_that_we_cannot_honour_is_named(folder, changes, named):
    edit(folder / "config.json", **changes)
    assert named in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(file.read_bytes()[:-50])])
def test_a_missing_or_truncated_file_is_named(folder, name, damage):
    damage(folder / name)
    assert name in refusal(folder)


@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_truncated_side_file_is_named_with_the_remedy(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-5])
    assert f"delete {folder / name} and download" in refusal(folder)


def test_a_download_that_was_cut_short_in_other_ways(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9000] + bytes(9000))
    assert "all zeros" in refusal(folder)
    (folder / "tokenizer.json").unlink()
    edit(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert "no vocabulary" in refusal(folder)


def test_a_byte_order_mark_is_dropped_or_named(folder):
    def mark(name):
        (folder / name).write_text((folder / name).read_text(), "utf-8-sig")

    mark("chat_template.jinja")
    assert engine_for(str(folder)).tokenizer.render([Message("user", "a")]).startswith("<|im_start|>")
    for name in ("tokenizer_config.json", "config.json"):
        mark(name)
        assert f"/{name} starts with a byte-order mark" in refusal(folder)


def test_an_end_of_sequence_that_is_no_id_is_named(folder):
    edit(folder / "generation_config.json", eos_token_id=[2, "<|im_end|>"])
    assert "eos_token_id" in refusal(folder)


def test_a_missing_shard_is_named(tmp_path):
    write_model(tmp_path, shard_size="60KB")
    shard = sorted(tmp_path.glob("model-*.safetensors"))[1]
    shard.unlink()
    assert shard.name in refusal(tmp_path)


def test_a_models_code_is_never_run_and_its_pickles_are_never_loaded(folder, tmp_path):
    witness = tmp_path / "ran"

    class Touch:
        def __reduce__(self):
            return witness.touch, ()

    (folder / "custom.py").write_text(f"open({str(witness)!r}, 'w')")
    edit(folder / "config.json", auto_map={"AutoConfig": "custom.C", "AutoModelForCausalLM": "custom.M"})
    edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "custom.T"]})
    assert len(run_alone(engine_for(str(folder)), request_for([5], 2, ignore_eos=True)).ids) == 2

    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Touch()))
    with pytest.raises(LoadError, match="only safetensors"):
        engine_for(str(folder))
    edit(folder / "config.json", model_type="custom")
    with pytest.raises(LoadError, match="custom"):
        engine_for(str(folder))
    assert not witness.exists()


def test_a_folder_that_is_not_there(tmp_path):
    for name in (tmp_path / "absent", tmp_path / ("x" * 300), "~nobody-at-all/model"):
        assert "there is no folder" in refusal(name)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("Llama 3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("Llama 3", {"num_hidden_layers": 0}, "no layers"),
        ("Llama 3", {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ("Phi-4", {"rope_parameters": LONGROPE | {"long_factor": [1.0]}}, "long_factor"),
        ("Llama 3", {"is_causal": False}, "is_causal"),
        ("Llama 3", {"quantization_config": {"quant_method": "fp8"}}, "weight_block_size"),
        ("Llama 3", {"sliding_window": 64}, "sliding_window"),
        ("Mistral", {"sliding_window": -3}, "sliding_window"),
        ("Qwen3", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ("Qwen3-MoE", {"num_experts_per_tok": 7}, "7 of 6 experts"),
        ("Gemma 3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("Gemma 3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("Gemma 4 E2B", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("Phi-4", {"lm_head_bias": True}, "lm_head_bias"),
        ("Phi-4", {"rope_parameters": LONGROPE | {"long_mscale": 1.2}}, "long_mscale"),
        ("DeepSeek-V3", {"scoring_func": "softmax"}, "scoring_func"),
        ("DeepSeek-V3", {"n_group": 5}, "n_group"),
        ("GPT-2", {"activation_function": "relu"}, "'relu'"),
    ],
)
def test_no_key_that_changes_the_output_is_ignored(small, tmp_path, name, changes, named):
    folder = shutil.copytree(small(name), tmp_path / "model")
    edit(folder / "config.json", **changes)
    assert named in refusal(folder)


def test_a_generation_setting_that_we_lack_is_named(folder):
    edit(folder / "generation_config.json", num_beams=1, no_repeat_ngram_size=3)
    assert "no_repeat_ngram_size" in refusal(folder)


def test_a_size_that_the_ranks_cannot_share_is_named(tiny, tmp_path):
    assert "num_attention_heads is 4" in refusal(tiny, tensor_parallel=3)
    six_heads = write_model(tmp_path, hidden_size=48, num_attention_heads=6, intermediate_size=96)
    assert "num_key_value_heads is 2" in refusal(six_heads, tensor_parallel=3)


def test_a_prediction_layer_that_is_not_there(tiny, small):
    assert "no prediction layer" in refusal(tiny, draft_model="mtp")
    assert "lack model.layers.2" in refusal(small("DeepSeek-V3"), draft_model="mtp")


def test_too_little_memory(tiny, monkeypatch):
    assert "--kv-blocks to at most" in refusal(tiny, kv_blocks=2**31 - 1)
    assert "lower --block-size" in refusal(tiny, block_size=2**40)
    monkeypatch.setattr(Backend, "free_memory", lambda _: 2**20)
    assert "more memory" in refusal(tiny)


def test_unset_fields_take_the_generation_config(tiny, folder):
    explicit = {"temperature": 1.5, "top_k": 20, "repetition_penalty": 1.2}
    expected = run_alone(engine_for(tiny), request_for([5, 6], seed=3, ignore_eos=True, **explicit)).ids
    edit(folder / "generation_config.json", do_sample=True, eos_token_id=[299, expected[10]], **explicit)
    engine = engine_for(str(folder))
    output = run_alone(engine, request_for([5, 6], seed=3))
    assert (output.ids, output.ending) == (expected[: expected.index(expected[10]) + 1], Ending.STOP)
    greedy = [run_alone(engine, request_for([5, 6], seed=seed, temperature=0)).ids for seed in (1, 2)]
    assert greedy[0] == greedy[1] != output.ids


def test_logits_that_are_not_numbers_end_one_request_alone(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][7] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    engine = engine_for(str(folder), draft_model=str(folder))
    healthy = request_for([5, 6], logit_bias={7: -100})
    broken, beside = run_together(engine, [request_for([5, 7]), healthy])
    assert (broken.tokens, broken.ending) == ([], Ending.ERROR)
    assert beside.answer == run_plain(engine, healthy).answer


def test_the_engine_needs_neither_the_service_nor_the_native_core(tiny):
    script = f"""
import sys
for name in ("grpc", "prometheus_client", "draftline_kernels.cpu._native"):
    sys.modules[name] = None
from draftline_engine import EngineSettings, Request, load_engine
assert "torch" not in sys.modules
engine = load_engine(EngineSettings({tiny!r}, backend="reference"))
print(len(list(engine.generate(Request([5, 6], max_output_tokens=3)))))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "3\n"
