"""A model without its weights: all that follows from its config."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from draftline_engine.checkpoint.quantization import UNQUANTIZED, Quantization
from draftline_engine.errors import Unsupported
from draftline_engine.models.deepseek import DeepseekV3
from draftline_engine.models.deepseek_mtp import DeepseekMTP
from draftline_engine.models.gemma3 import Gemma3
from draftline_engine.models.gemma4 import Gemma4
from draftline_engine.models.gpt2 import Gpt2
from draftline_engine.models.gpt_oss import GptOss
from draftline_engine.models.granite import Granite
from draftline_engine.models.llama import Llama
from draftline_engine.models.mistral import Mistral
from draftline_engine.models.model import Model
from draftline_engine.models.olmo2 import Olmo2
from draftline_engine.models.phi import Phi3
from draftline_engine.models.qwen import Qwen2, Qwen3, Qwen3Moe
from draftline_engine.models.qwen3_5 import Qwen35
from draftline_engine.models.qwen3_5_mtp import Qwen35MTP
from draftline_engine.models.smollm3 import SmolLM3
from draftline_engine.models.weight_counter import WeightCounter
from draftline_engine.models.weights import UNSHARDED, Shard, Weights
from draftline_kernels import CacheLayout, Precision
from draftline_kernels.recurrent import StateLayout

Architecture = Callable[[PreTrainedConfig, Weights], Model]

# By the config's `model_type`.
ARCHITECTURES: dict[str, Architecture] = {
    "deepseek_v3": DeepseekV3,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "gpt2": Gpt2,
    "gpt_oss": GptOss,
    "granite": Granite,
    "llama": Llama,
    "ministral": Mistral,
    "mistral": Mistral,
    "olmo2": Olmo2,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_5_moe_text": Qwen35,
    "qwen3_5_text": Qwen35,
    "qwen3_moe": Qwen3Moe,
    "qwen3_next": Qwen35,
    "smollm3": SmolLM3,
}
# An architecture's multi-token prediction layer, and the config's key that may say that it has none.
PREDICTION_LAYERS: dict[Architecture, tuple[Architecture, str]] = {
    DeepseekV3: (DeepseekMTP, "num_nextn_predict_layers"),
    Qwen35: (Qwen35MTP, "mtp_num_hidden_layers"),
}


class ShardShape(NamedTuple):
    """What one rank holds."""

    counter: WeightCounter
    cache_layouts: Sequence[CacheLayout]
    state_layout: StateLayout | None
    context_length: int


class ModelShape:
    """Raises `Unsupported` for a config that we cannot run."""

    def __init__(
        self,
        config: PreTrainedConfig,
        architecture: Architecture | None = None,
        quantization: Quantization = UNQUANTIZED,
    ) -> None:
        self.config = config
        self.quantization = quantization
        self._architecture = architecture or ARCHITECTURES[config.model_type]
        self._shards: dict[tuple[int, int], ShardShape] = {}
        counter, self.cache_layouts, self.state_layout, self.context_length = self.for_shard(UNSHARDED)
        if min(config.num_hidden_layers, self.context_length) < 1:
            raise Unsupported("no layers or no positions")
        for name in config.architectures or ():
            if not name.endswith(("ForCausalLM", "LMHeadModel")):
                raise Unsupported(f"the head of {name}")
        self.parameters = counter.parameters
        self.embedding_rows: int = config.vocab_size

    def for_shard(self, shard: Shard) -> ShardShape:
        """Raises `Indivisible`."""
        key = shard.rank, shard.world_size
        if key not in self._shards:
            model = self._architecture(self.config, counter := WeightCounter(shard))
            self._shards[key] = ShardShape(
                counter, model.cache_layouts, model.state_layout, model.context_length
            )
        return self._shards[key]

    @property
    def window(self) -> int:
        """The positions that its layers with a sliding window attend to, or 0 if it has none."""
        return self.cache_layouts[-1].window

    def build(self, weights: Weights) -> Model:
        return self._architecture(self.config, weights)

    def prediction_layer(self) -> "ModelShape | None":
        if self._architecture not in PREDICTION_LAYERS:
            return None
        layer, key = PREDICTION_LAYERS[self._architecture]
        count: int = getattr(self.config, key, 1)
        return ModelShape(self.config, layer, self.quantization) if count else None

    def with_config(self, **changes: Any) -> "ModelShape":
        config = copy.deepcopy(self.config)
        config.update(changes)
        return ModelShape(config, self._architecture, self.quantization)

    def precision(self, bits: int | None) -> Precision:
        """Without `bits`, a quantized checkpoint stays as it is, and any other is held at 16 bits."""
        kept = UNQUANTIZED if bits else self.quantization
        return Precision(
            bits or 16, str(self.config.dtype).endswith(".float16"), kept.fp8_group, stored=kept.name
        )
