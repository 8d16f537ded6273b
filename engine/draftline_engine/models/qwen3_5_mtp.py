"""The multi-token prediction layer of Qwen3.5 and Qwen3-Next: one layer of full attention, under `mtp`."""

import copy

from transformers import PreTrainedConfig

from draftline_engine.checkpoint.weight_slice import WeightSlice
from draftline_engine.models.decoder import FULL
from draftline_engine.models.model import Tables, Taps
from draftline_engine.models.mtp import PredictionLayer
from draftline_engine.models.qwen3_5 import Qwen35
from draftline_engine.models.support import require
from draftline_engine.models.weights import WeightRole, Weights
from draftline_kernels import Ops, Rows


class Qwen35MTP(Qwen35):
    scope = "mtp"

    def __init__(self, config: PreTrainedConfig, weights: Weights) -> None:
        require(config, mtp_use_dedicated_embeddings=False)
        config, hidden = copy.deepcopy(config), config.hidden_size
        config.update({"num_hidden_layers": 1, "layer_types": [FULL]})
        super().__init__(config, weights)
        self._predict = PredictionLayer(
            self.tables,
            hidden,
            config.rms_norm_eps,
            self._norm(weights, "mtp.pre_fc_norm_embedding", hidden),
            self._norm(weights, "mtp.pre_fc_norm_hidden", hidden),
            weights.matrix(WeightSlice("mtp.fc.weight", (hidden, 2 * hidden)), role=WeightRole.TABLE),
            self._layers[0],
            self._final_norm,
        )

    def forward(self, ops: Ops[Rows], taps: Taps) -> Rows:
        return self._predict(ops, taps)

    def _tables(self, weights: Weights) -> Tables:
        return weights.target_tables
