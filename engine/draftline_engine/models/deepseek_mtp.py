"""DeepSeek's multi-token prediction layer, which its files hold as one more decoder layer."""

from transformers import PreTrainedConfig

from draftline_engine.checkpoint.weight_slice import WeightSlice
from draftline_engine.models.deepseek import deepseek_layer
from draftline_engine.models.layers.mla import mla_cache_layout
from draftline_engine.models.layers.rope import RotaryEmbedding
from draftline_engine.models.model import Taps
from draftline_engine.models.mtp import PredictionLayer
from draftline_engine.models.weights import WeightRole, Weights
from draftline_kernels import Ops, Rows


class DeepseekMTP:
    state_layout = None

    def __init__(self, config: PreTrainedConfig, weights: Weights) -> None:
        index, hidden = config.num_hidden_layers, config.hidden_size
        prefix = f"model.layers.{index}"
        rotary = RotaryEmbedding(config, weights, config.qk_rope_head_dim, may_be_partial=False)
        self.context_length: int = config.max_position_embeddings
        self.cache_layouts = [mla_cache_layout(config, world_size=1)]
        self.rope_switch = rotary.switch
        self.tables = weights.target_tables  # The checkpoint's copies of these are not read.
        self._predict = PredictionLayer(
            self.tables,
            hidden,
            config.rms_norm_eps,
            weights.norm(f"{prefix}.enorm", hidden),
            weights.norm(f"{prefix}.hnorm", hidden),
            weights.matrix(
                WeightSlice(f"{prefix}.eh_proj.weight", (hidden, 2 * hidden)), role=WeightRole.TABLE
            ),
            deepseek_layer(config, weights, index, rotary.table, cache_layer=0),
            weights.norm(f"{prefix}.shared_head.norm", hidden),
        )

    def forward(self, ops: Ops[Rows], taps: Taps) -> Rows:
        return self._predict(ops, taps)
