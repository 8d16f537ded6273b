"""Facts about the full-size models: their configs, and their counts of parameters on the hub."""

import json


def _config(kind, layers, hidden, inner, heads, kv_heads, vocabulary, context, **others):
    names = (
        "num_hidden_layers",
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_key_value_heads",
    )
    sizes = dict(zip(names, (layers, hidden, inner, heads, kv_heads), strict=True))
    return {
        "model_type": kind,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        **sizes,
        **others,
    }


def _qwen3_5(layers, hidden, heads, kv_heads, value_heads, inner, experts=0, chosen=0, is_tied=False):
    """As published: the text model's config, inside that of a multimodal one."""
    kind = "qwen3_5_moe" if experts else "qwen3_5"
    text = _config(f"{kind}_text", layers, hidden, inner, heads, kv_heads, 248320, 262144)
    text |= {"linear_num_value_heads": value_heads, "attn_output_gate": True, "mtp_num_hidden_layers": 1}
    text["rope_parameters"] = {"rope_theta": 1e7, "mrope_interleaved": True, "mrope_section": [11, 11, 10]}
    if experts:
        text |= dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], inner)
        text |= {"num_experts": experts, "num_experts_per_tok": chosen}
    return {"model_type": kind, "text_config": text, "tie_word_embeddings": is_tied}


GEMMA_4 = {"head_dim": 256, "global_head_dim": 512, "final_logit_softcapping": 30.0}
LARGE_GEMMA_4 = GEMMA_4 | {"sliding_window": 1024, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
CONFIGS = {
    "Qwen3.5-0.8B": _qwen3_5(24, 1024, 8, 2, 16, 3584, is_tied=True),
    "Qwen3.5-2B": _qwen3_5(24, 2048, 8, 2, 16, 6144, is_tied=True),
    "Qwen3.5-4B": _qwen3_5(32, 2560, 16, 4, 32, 9216, is_tied=True),
    "Qwen3.5-9B": _qwen3_5(32, 4096, 16, 4, 32, 12288),
    "Qwen3.5-27B": _qwen3_5(64, 5120, 24, 4, 48, 17408),
    "Qwen3.5-35B-A3B": _qwen3_5(40, 2048, 16, 2, 32, 512, 256, 8),
    "Qwen3.5-122B-A10B": _qwen3_5(48, 3072, 32, 2, 64, 1024, 256, 8),
    "Qwen3.5-397B-A17B": _qwen3_5(60, 4096, 32, 2, 64, 1024, 512, 10),
    "Qwen3-Next-80B-A3B": _config("qwen3_next", 48, 2048, 5120, 16, 2, 151936, 262144),
    "Mistral-7B-v0.1": _config("mistral", 32, 4096, 14336, 32, 8, 32000, 32768, sliding_window=4096),
    "granite-3.3-8b": _config("granite", 40, 4096, 12800, 32, 8, 49159, 131072, tie_word_embeddings=True),
    "OLMo-2-7B": _config("olmo2", 32, 4096, 11008, 32, 32, 100352, 4096),
    "Qwen3-30B-A3B": _config(
        "qwen3_moe",
        48,
        2048,
        6144,
        32,
        4,
        151936,
        40960,
        head_dim=128,
        num_experts=128,
        moe_intermediate_size=768,
    ),
    "gpt-oss-20b": _config("gpt_oss", 24, 2880, 2880, 64, 8, 201088, 131072, num_local_experts=32),
    "Gemma-3-27B": {
        "model_type": "gemma3",
        "text_config": _config(
            "gemma3_text", 62, 5376, 21504, 32, 16, 262208, 131072, head_dim=128, sliding_window=1024
        ),
    },
    "Gemma-4-E2B": _config("gemma4_text", 35, 1536, 6144, 8, 1, 262144, 131072, **GEMMA_4)
    | {
        "layer_types": 7 * (4 * ["sliding_attention"] + ["full_attention"]),
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
    },
    "Gemma-4-26B-A4B": _config("gemma4_text", 30, 2816, 2112, 16, 8, 262144, 262144, **LARGE_GEMMA_4)
    | {
        "num_global_key_value_heads": 2,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "Gemma-4-31B": _config("gemma4_text", 60, 5376, 21504, 32, 16, 262144, 262144, **LARGE_GEMMA_4)
    | {"num_global_key_value_heads": 4},
    "Llama-3.3-70B": {
        "model_type": "llama",
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        "eos_token_id": [128001, 128008, 128009],
        "tie_word_embeddings": False,
    },
    "Qwen2.5-Coder-0.5B": {
        "model_type": "qwen2",
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "vocab_size": 151936,
        "max_position_embeddings": 32768,
        "rope_theta": 1000000.0,
        "sliding_window": 32768,
        "use_sliding_window": False,
        "max_window_layers": 24,
        "tie_word_embeddings": True,
    },
    "Phi-4-mini": {
        "model_type": "phi3",
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 32,
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
        "vocab_size": 200064,
        "max_position_embeddings": 131072,
        "original_max_position_embeddings": 4096,
        "partial_rotary_factor": 0.75,
        "rope_theta": 10000.0,
        # The real long factors rise from 1 to 47.77. They decide no size.
        "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [32.0] * 48},
        "sliding_window": 262144,
        "attention_bias": False,
        "mlp_bias": False,
        "lm_head_bias": False,
        "tie_word_embeddings": True,
    },
    "DeepSeek-V3": {
        "model_type": "deepseek_v3",
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "moe_intermediate_size": 2048,
        "num_hidden_layers": 61,
        "num_nextn_predict_layers": 1,
        "first_k_dense_replace": 3,
        "moe_layer_freq": 1,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "n_group": 8,
        "topk_group": 4,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "vocab_size": 129280,
        "max_position_embeddings": 163840,
        "rope_theta": 10000,
        "rope_scaling": {
            "type": "yarn",
            "factor": 40,
            "beta_fast": 32,
            "beta_slow": 1,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 4096,
        },
        "quantization_config": {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
        },
        "tie_word_embeddings": False,
    },
}
# With the prediction layer. Each is the hub's count, less that of any vision tower.
WITH_PREDICTION_LAYER = {
    "Qwen3.5-122B-A10B": 125_086_497_008 - 451_290_864,
    "Qwen3.5-397B-A17B": 403_397_928_944 - 456_010_480,
    "Qwen3-Next-80B-A3B": 81_324_862_720,
}
PARAMETERS = {
    "Qwen3.5-0.8B": 752_393_024,
    "Qwen3.5-2B": 1_881_825_088,
    "Qwen3.5-4B": 4_205_751_296,
    "Qwen3.5-9B": 8_953_803_264,
    "Qwen3.5-27B": 26_895_998_464,
    "Qwen3.5-35B-A3B": 34_660_610_688,
    "Mistral-7B-v0.1": 7_241_732_096,
    "granite-3.3-8b": 8_170_864_640,
    "OLMo-2-7B": 7_298_617_344,
    "Qwen3-30B-A3B": 30_532_122_624,
    "gpt-oss-20b": 20_914_757_184,
    "Llama-3.3-70B": 70_553_706_496,
    "Qwen2.5-Coder-0.5B": 494_032_768,
    "Phi-4-mini": 3_836_021_760,
    "DeepSeek-V3": 671_026_419_200,
}

# All that DeepSeek-V3's files hold: with its prediction layer, that layer's two copies, and FP8 scales.
DEEPSEEK_TENSORS, DEEPSEEK_ELEMENTS = 91_991, 684_531_386_000


def write_config(folder, name):
    (folder / name).mkdir()
    (folder / name / "config.json").write_text(json.dumps(CONFIGS[name] | {"torch_dtype": "bfloat16"}))
    return str(folder / name)


def deepseek_weights():
    """The names and sizes in its files, scales aside."""
    every_layer = {
        "input_layernorm.weight": (7168,),
        "post_attention_layernorm.weight": (7168,),
        "self_attn.kv_a_layernorm.weight": (512,),
        "self_attn.kv_a_proj_with_mqa.weight": (576, 7168),
        "self_attn.kv_b_proj.weight": (32768, 512),
        "self_attn.o_proj.weight": (7168, 16384),
        "self_attn.q_a_layernorm.weight": (1536,),
        "self_attn.q_a_proj.weight": (1536, 7168),
        "self_attn.q_b_proj.weight": (24576, 1536),
    }

    def mlp(prefix, inner):
        sizes = {"gate": (inner, 7168), "up": (inner, 7168), "down": (7168, inner)}
        return {f"{prefix}.{name}_proj.weight": size for name, size in sizes.items()}

    experts = {"mlp.gate.weight": (256, 7168), "mlp.gate.e_score_correction_bias": (256,)}
    for name in ["shared_experts", *(f"experts.{index}" for index in range(256))]:
        experts |= mlp(f"mlp.{name}", 2048)
    table, norm = (129280, 7168), (7168,)
    prediction = {"eh_proj": (7168, 14336), "embed_tokens": table, "shared_head.head": table}
    prediction |= dict.fromkeys(["enorm", "hnorm", "shared_head.norm"], norm)

    weights = {"model.embed_tokens.weight": table, "lm_head.weight": table, "model.norm.weight": norm}
    weights |= {f"model.layers.61.{name}.weight": size for name, size in prediction.items()}
    for index in range(62):
        layer = every_layer | (mlp("mlp", 18432) if index < 3 else experts)
        weights |= {f"model.layers.{index}.{name}": size for name, size in layer.items()}
    return weights
