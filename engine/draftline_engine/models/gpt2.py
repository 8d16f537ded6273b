"""GPT-2: learnt positions, layer norms, GELU, and matrices that are stored transposed."""

from torch import Tensor
from transformers import PreTrainedConfig

from draftline_engine.checkpoint.weight_slice import WeightSlice, shifted
from draftline_engine.errors import Unsupported
from draftline_engine.models.layers.linear import ColumnParallelLinear, RowParallelLinear
from draftline_engine.models.layers.rope import identity_table
from draftline_engine.models.model import FINAL, Tables, Taps
from draftline_engine.models.support import require
from draftline_engine.models.weights import WeightRole, Weights
from draftline_kernels import CacheLayout, Ops, Rows

ACTIVATIONS = ("gelu_new", "gelu_pytorch_tanh")


class Block:
    def __init__(self, config: PreTrainedConfig, weights: Weights, index: int) -> None:
        hidden, inner = config.n_embd, config.n_inner or 4 * config.n_embd
        own_heads = weights.shard.split(config.n_head, "n_head", hidden // config.n_head)
        own_inner = weights.shard.split(inner, "n_inner")

        def part(name: str, size: tuple[int, int], columns: range | None = None) -> WeightSlice:
            return WeightSlice(f"h.{index}.{name}.weight", size, columns=columns, is_transposed=True)

        qkv = part("attn.c_attn", (3 * hidden, hidden))
        self.attention_norm = _norm(weights, f"h.{index}.ln_1", hidden)
        self.qkv = ColumnParallelLinear(
            weights, [qkv.cut(shifted(own_heads, i * hidden)) for i in range(3)], True
        )
        self.output = RowParallelLinear(weights, part("attn.c_proj", (hidden, hidden), own_heads), True)
        self.mlp_norm = _norm(weights, f"h.{index}.ln_2", hidden)
        self.up = ColumnParallelLinear(weights, [part("mlp.c_fc", (inner, hidden)).cut(own_inner)], True)
        self.down = RowParallelLinear(weights, part("mlp.c_proj", (hidden, inner), own_inner), True)
        self.scale = (hidden // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
        self.scale /= index + 1 if config.scale_attn_by_inverse_layer_idx else 1


class Gpt2:
    rope_switch = None

    def __init__(self, config: PreTrainedConfig, weights: Weights) -> None:
        require(config, add_cross_attention=False, is_causal=True)
        if config.activation_function not in ACTIVATIONS:
            raise Unsupported(f"activation_function = {config.activation_function!r}")
        hidden, context, head_dim = config.n_embd, config.n_positions, config.n_embd // config.n_head
        self.context_length: int = context
        self.state_layout = None
        self.cache_layouts = [
            CacheLayout(config.n_layer, config.n_head // weights.shard.world_size, head_dim, head_dim)
        ]
        self._epsilon, self._has_head = config.layer_norm_epsilon, weights.shard.rank == 0
        tokens = weights.matrix(WeightSlice("wte.weight", (config.vocab_size, hidden)), role=WeightRole.TABLE)
        head = tokens
        if self._has_head and not config.tie_word_embeddings:
            head = weights.matrix(
                WeightSlice("lm_head.weight", (config.vocab_size, hidden)), role=WeightRole.TABLE
            )
        self.tables = Tables(tokens, head)
        self._positions = weights.matrix(
            WeightSlice("wpe.weight", (context, hidden)), role=WeightRole.UNROUNDED
        )
        self._identity_rope = identity_table(weights, context)
        self._blocks = [Block(config, weights, index) for index in range(config.n_layer)]
        self._norm = _norm(weights, "ln_f", hidden)

    def forward(self, ops: Ops[Rows], taps: Taps) -> Rows:
        residual, x = ops.embed(self.tables.embedding), ops.embed_positions(self._positions)
        for index, block in enumerate(self._blocks):
            x = block.qkv(ops, ops.add_layer_norm(x, residual, *block.attention_norm, self._epsilon))
            if index in taps:
                ops.apply(residual, taps[index])
            x = ops.attend(ops.rotate_and_store(x, index, self._identity_rope), index, block.scale)
            if block is self._blocks[-1] and FINAL not in taps:
                x, residual = ops.outputs(x), ops.outputs(residual)
            x = ops.add_layer_norm(block.output(ops, x), residual, *block.mlp_norm, self._epsilon)
            x = block.down(ops, ops.gelu(block.up(ops, x)))
        x = ops.add_layer_norm(x, residual, *self._norm, self._epsilon)
        if FINAL in taps:
            ops.apply(x, taps[FINAL])
            x = ops.outputs(x)
        return ops.logits(x, self.tables.head) if self._has_head else x


def _norm(weights: Weights, name: str, width: int) -> tuple[Tensor, Tensor]:
    part = WeightSlice(f"{name}.weight", (width,))
    return weights.constant(part), weights.constant(part.bias)
