"""Refuses a config whose sizes no model has, before anything of that size is built from it."""

from collections.abc import Mapping
from typing import Any

# Each is many times the largest that has been published.
LIMITS = {
    **dict.fromkeys(["num_hidden_layers", "n_layer"], 1024),
    **dict.fromkeys(["num_attention_heads", "head_dim", "global_head_dim", "qk_rope_head_dim"], 4096),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "n_shared_experts"], 4096),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 4096),
    **dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], 2**19),
    "shared_expert_intermediate_size": 2**19,
}


def check_sizes(config: Mapping[str, Any]) -> None:
    for key, most in LIMITS.items():
        if isinstance(size := config.get(key), int | float) and size > most:
            raise ValueError(f"{key} may be at most {most}, but is {size}")
