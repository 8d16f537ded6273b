"""An EAGLE-3 head: one decoder layer that predicts token i + 2 from token i + 1 and hidden states at i."""

from transformers import PreTrainedConfig

from draftline_engine.checkpoint.weight_slice import WeightSlice
from draftline_engine.errors import Unsupported
from draftline_engine.models.layers.attention import GQA
from draftline_engine.models.layers.linear import ColumnParallelLinear, RowParallelLinear
from draftline_engine.models.layers.mlp import GatedMlp, mlp_slices
from draftline_engine.models.layers.rope import RotaryEmbedding
from draftline_engine.models.model import FINAL, Tables, Taps
from draftline_engine.models.support import positive_int, require
from draftline_engine.models.weights import WeightRole, Weights
from draftline_kernels import CacheLayout, Ops, Rows

EMBEDDING = "embed_tokens.weight"
LAYER_TYPES = ("llama", "qwen3")


class Eagle3:
    """It needs two taps. `FINAL` takes the output rows' own states, and 0 fills in each row's input.

    An input is the target's states at the tapped layers, and then one of the head's own. One part is zero.
    """

    def __init__(self, config: PreTrainedConfig, weights: Weights) -> None:
        _check(config)
        prefix, hidden, inner = config.layer_prefix, config.hidden_size, config.intermediate_size
        taps, tap_width = len(config.eagle_aux_hidden_state_layer_ids), config.target_hidden_size
        self.config = config
        self.context_length: int = config.max_position_embeddings
        self._tapped_width = taps * tap_width

        embedding = weights.target_tables.embedding
        if config.has_embedding:
            embedding = weights.matrix(
                WeightSlice(EMBEDDING, (config.vocab_size, hidden)), role=WeightRole.TABLE
            )
        head = WeightSlice(
            "lm_head.weight", (positive_int("draft_vocab_size", config.draft_vocab_size), hidden)
        )
        self.tables = Tables(embedding, weights.matrix(head, role=WeightRole.TABLE))

        self._input_norm = weights.norm("input_norm", self._tapped_width) if config.norm_before_fc else None
        tap_norms = [WeightSlice(f"fc_norm.{index}.weight", (tap_width,)) for index in range(taps)]
        self._tap_norms = weights.constant(*tap_norms) if config.fc_norm else None
        self._fc = weights.matrix(
            WeightSlice("fc.weight", (hidden, self._tapped_width)), role=WeightRole.TABLE
        )

        self._token_norm = weights.norm(f"{prefix}.input_layernorm", hidden)
        self._state_norm = weights.norm(f"{prefix}.hidden_norm", hidden)
        head_dim, kv_heads = positive_int("head_dim", config.head_dim), config.num_key_value_heads
        rotary = RotaryEmbedding(config, weights, head_dim, may_be_partial=True)
        self.rope_switch = rotary.switch
        self.state_layout = None
        self.cache_layouts = [
            CacheLayout(1, kv_heads, head_dim, head_dim, config.num_attention_heads // kv_heads)
        ]
        self._attention = _attention(config, weights, f"{prefix}.self_attn", rotary)
        self._mlp_norm = weights.norm(f"{prefix}.post_attention_layernorm", hidden)
        self._mlp = GatedMlp(weights, *mlp_slices(f"{prefix}.mlp", hidden, inner, range(inner)))
        self._norm = weights.norm("norm", hidden)

    def forward(self, ops: Ops[Rows], taps: Taps) -> Rows:
        config, epsilon, split = self.config, self.config.rms_norm_eps, self._tapped_width
        inputs = ops.blank(split + config.hidden_size)
        ops.apply(inputs, taps[0])
        tapped, own = ops.columns(inputs, 0, split), ops.columns(inputs, split, split + config.hidden_size)
        if self._input_norm is not None:
            tapped = ops.rms_norm(tapped, self._input_norm, epsilon)
        if self._tap_norms is not None:
            tapped = ops.rms_norm_heads(tapped, self._tap_norms, config.target_hidden_size, epsilon)
        residual = ops.logits(tapped, self._fc)  # A residual is held in fp32, as logits are.
        state = ops.add_rms_norm(own, residual, self._state_norm, epsilon)
        if config.norm_before_residual:
            residual = state

        tokens = ops.rms_norm(ops.embed(self.tables.embedding), self._token_norm, epsilon)
        x = self._attention(ops, ops.join(tokens, state))
        x, residual = ops.outputs(x), ops.outputs(residual)
        x = ops.add_rms_norm(self._attention.output(ops, x), residual, self._mlp_norm, epsilon)
        x = ops.add_rms_norm(self._mlp(ops, x), residual, self._norm, epsilon)
        ops.apply(x if config.norm_output else residual, taps[FINAL])
        return ops.logits(x, self.tables.head)


def _check(config: PreTrainedConfig) -> None:
    if config.model_type not in LAYER_TYPES:
        raise Unsupported(f"a layer with the model_type {config.model_type!r}")
    require(config, num_hidden_layers=1, hidden_act="silu", mlp_bias=False, sliding_window=None)
    if config.num_attention_heads % config.num_key_value_heads:
        raise Unsupported("a num_key_value_heads that does not divide num_attention_heads")


def _attention(config: PreTrainedConfig, weights: Weights, prefix: str, rotary: RotaryEmbedding) -> GQA:
    hidden, head_dim, head_norms = config.hidden_size, config.head_dim, None
    heads = {
        "q": config.num_attention_heads,
        "k": config.num_key_value_heads,
        "v": config.num_key_value_heads,
    }
    qkv = [
        WeightSlice(f"{prefix}.{name}_proj.weight", (heads[name] * head_dim, 2 * hidden)) for name in heads
    ]
    output = WeightSlice(f"{prefix}.o_proj.weight", (hidden, heads["q"] * head_dim))
    if config.model_type == "qwen3":
        norms = (
            WeightSlice(f"{prefix}.{name}_norm.weight", (head_dim,))
            for name in "qk"
            for _ in range(heads[name])
        )
        head_norms = weights.constant(*norms)
    return GQA(
        ColumnParallelLinear(weights, qkv, config.attention_bias),
        RowParallelLinear(weights, output, config.attention_bias),
        head_norms,
        rotary.table,
        head_dim,
        config.rms_norm_eps,
    )
