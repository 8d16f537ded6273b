"""Small versions of the models that users serve, each with what sets it apart."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from support.checkpoints import VOCABULARY, edit, write_model

SWITCH = 64  # Of the small Phi's rotary.
FP8_BLOCK = [32, 64]

LLAMA3_ROTARY = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 256.0, "original_max_position_embeddings": 32}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e3,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.0, 1.1, 1.2, 1.3, 1.5],
    "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
}
DEEPSEEK = {
    "kind": "deepseek_v3",
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "intermediate_size": 128,
    "moe_intermediate_size": 64,
    "n_routed_experts": 12,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "q_lora_rank": 40,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
}
WINDOW = 11
WINDOWED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
GEMMA_4 = WINDOWED | {"kind": "gemma4_text", "global_head_dim": 32, "hidden_size_per_layer_input": 0}
HYBRID = {
    "kind": "qwen3_5_text",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 24,
    "rope_parameters": {"rope_theta": 1e3, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
SHARED_EXPERT = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}
SMALL = {
    "Llama 3": {"rope_parameters": LLAMA3_ROTARY, "eos_token_id": [0, 2]},
    "Qwen2.5": {
        "kind": "qwen2",
        "hidden_size": 112,
        "num_attention_heads": 14,
        "vocab_size": VOCABULARY + 20,
        "tie_word_embeddings": True,
    },
    "Qwen3": {"kind": "qwen3", "head_dim": 24, "rope_parameters": YARN},
    "Phi-4": {
        "kind": "phi3",
        "rope_parameters": LONGROPE,
        "original_max_position_embeddings": SWITCH,
        "sliding_window": 16384,
        "tie_word_embeddings": True,
    },
    "SmolLM3": {"kind": "smollm3", "no_rope_layer_interval": 2, "tie_word_embeddings": True},
    "DeepSeek-V3": DEEPSEEK,
    "GPT-2": {"kind": "gpt2", "scale_attn_by_inverse_layer_idx": True},
    "Mistral": {"kind": "mistral", "sliding_window": WINDOW},
    "Granite": {
        "kind": "granite",
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.1,
        "logits_scaling": 0.6,
    },
    "OLMo 2": {"kind": "olmo2"},
    "Qwen3-MoE": {
        "kind": "qwen3_moe",
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
        "mlp_only_layers": [0],
    },
    "Gemma 3": WINDOWED
    | {
        "kind": "gemma3_text",
        "query_pre_attn_scalar": 24,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "Gemma 4 E2B": GEMMA_4
    | {
        "num_hidden_layers": 4,
        "layer_types": 2 * WINDOWED["layer_types"],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCABULARY,
        "final_logit_softcapping": 3.0,
    },
    "Gemma 4 A4B": GEMMA_4
    | {
        "attention_k_eq_v": True,
        "num_key_value_heads": 4,
        "num_global_key_value_heads": 2,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "gpt-oss": WINDOWED
    | {
        "kind": "gpt_oss",
        "intermediate_size": 64,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.5,
        "rope_parameters": YARN | {"truncate": False},
    },
    "Qwen3.5": HYBRID | {"tie_word_embeddings": True},
    "Qwen3.5-MoE": HYBRID | SHARED_EXPERT | {"kind": "qwen3_5_moe_text", "num_key_value_heads": 1},
    "Qwen3-Next": HYBRID
    | SHARED_EXPERT
    | {
        "kind": "qwen3_next",
        "mlp_only_layers": [0],
        "linear_conv_kernel_dim": 3,
        "rope_parameters": YARN | {"partial_rotary_factor": 0.5},
    },
}
HYBRIDS = ["Qwen3.5", "Qwen3.5-MoE", "Qwen3-Next"]


def write_small(folder, name, **changes):
    return write_model(folder, **SMALL[name] | changes)


def write_predicting_deepseek(folder):
    """transformers writes the prediction layer's attention and experts as a third layer."""
    write_small(folder, "DeepSeek-V3", num_hidden_layers=3)
    tensors = load_file(folder / "model.safetensors")
    for name in ("enorm", "hnorm", "shared_head.norm"):
        tensors[f"model.layers.2.{name}.weight"] = (1 + 0.2 * torch.randn(64)).bfloat16()
    tensors["model.layers.2.eh_proj.weight"] = (0.15 * torch.randn(64, 128)).bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit(folder / "config.json", num_hidden_layers=2, num_nextn_predict_layers=1)
    return str(folder)


def write_predicting_qwen(folder, name):
    """transformers writes no prediction layer, so a second model's attention and MLP stand in for its own."""
    write_small(folder, name, seed=1)
    layer = {
        key.replace("model.layers.1.", "mtp.layers.0."): value
        for key, value in load_file(folder / "model.safetensors").items()
        if ".layers.1." in key
    }
    write_small(folder, name)
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        layer[f"mtp.{norm}.weight"] = (0.2 * torch.randn(64)).bfloat16()
    layer["mtp.fc.weight"] = (0.15 * torch.randn(64, 128)).bfloat16()
    save_file(load_file(folder / "model.safetensors") | layer, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def store_as_fp8(folder):
    """As DeepSeek does. Returns the values that the checkpoint then stands for."""
    file, (rows, columns) = Path(folder, "model.safetensors"), FP8_BLOCK
    tensors = load_file(file)
    meant = {name: tensor.float() for name, tensor in tensors.items()}
    for name in [name for name in tensors if "_proj" in name and "eh_proj" not in name]:
        outputs, inputs = meant[name].shape
        padded = functional.pad(meant[name], (0, -inputs % columns, 0, -outputs % rows))
        scales = padded.view(len(padded) // rows, rows, -1, columns).abs().amax((1, 3)) / 448
        spread = torch.kron(scales, torch.ones(rows, columns))[:outputs, :inputs]
        tensors[name], tensors[f"{name}_scale_inv"] = (meant[name] / spread).to(torch.float8_e4m3fn), scales
        meant[name] = tensors[name].float() * spread
    save_file(tensors, file, {"format": "pt"})
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    edit(Path(folder, "config.json"), quantization_config=quantization | {"weight_block_size": FP8_BLOCK})
    return meant
