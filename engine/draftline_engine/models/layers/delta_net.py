"""Gated DeltaNet: a recurrent layer that stands where attention would."""

from torch.nn.functional import pad
from transformers import PreTrainedConfig

from draftline_engine.checkpoint.weight_slice import WeightSlice, shifted
from draftline_engine.errors import Unsupported
from draftline_engine.models.layers.linear import ColumnParallelLinear, RowParallelLinear, by_part
from draftline_engine.models.support import positive_int
from draftline_engine.models.weights import UNSHARDED, Shard, WeightRole, Weights
from draftline_kernels import Ops, Rows
from draftline_kernels.recurrent import TAPS, DeltaWeights, StateLayout

MAX_HEAD_DIM = 256


class GatedDeltaNet:
    """Each rank has some key heads, with their value heads."""

    def __init__(self, config: PreTrainedConfig, weights: Weights, prefix: str, state_layer: int) -> None:
        whole, hidden = state_layout(config, UNSHARDED), config.hidden_size
        keys, values = whole.key_heads * whole.key_dim, whole.value_heads * whole.value_dim
        own_keys = weights.shard.split(whole.key_heads, "linear_num_key_heads", whole.key_dim)
        own_heads = weights.shard.split(whole.value_heads, "linear_num_value_heads")
        own_values = weights.shard.split(whole.value_heads, "linear_num_value_heads", whole.value_dim)
        channels = [own_keys, shifted(own_keys, keys), shifted(own_values, 2 * keys)]

        def projection(name: str, outputs: int, rows: range | None = None) -> WeightSlice:
            return WeightSlice(f"{prefix}.in_proj_{name}.weight", (outputs, hidden), rows)

        if config.model_type == "qwen3_next":
            group = whole.value_heads // whole.key_heads
            sizes = [whole.key_dim] * 2 + [group * whole.value_dim] * 2
            own = weights.shard.split(whole.key_heads, "linear_num_key_heads")
            inputs = by_part(projection("qkvz", 2 * (keys + values)), sizes, own)
            gates = by_part(projection("ba", 2 * whole.value_heads), [group] * 2, own)
        else:
            inputs = [projection("qkv", 2 * keys + values, rows) for rows in channels]
            inputs.append(projection("z", values, own_values))
            gates = [projection(name, whole.value_heads, own_heads) for name in "ba"]
        self._inputs = ColumnParallelLinear(weights, inputs)
        # An error in a decay grows with each token that it is applied to.
        self._gates = weights.matrix(*gates, role=WeightRole.UNROUNDED)

        taps = config.linear_conv_kernel_dim
        convolution = WeightSlice(f"{prefix}.conv1d.weight", (2 * keys + values, 1, taps))
        log_rates, step_biases = (
            weights.constant(WeightSlice(f"{prefix}.{name}", (whole.value_heads,), own_heads))
            for name in ("A_log", "dt_bias")
        )
        by_channel = weights.constant(*map(convolution.cut, channels)).reshape(-1, taps)
        self._weights = DeltaWeights(
            pad(by_channel, (TAPS - taps, 0)).T.contiguous(),
            log_rates,
            step_biases,
            weights.norm(f"{prefix}.norm", whole.value_dim),
            config.rms_norm_eps,
        )
        self._state_layer = state_layer
        output = WeightSlice(f"{prefix}.out_proj.weight", (hidden, values), columns=own_values)
        self.output = RowParallelLinear(weights, output)

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.delta_rule(
            self._inputs(ops, x), ops.logits(x, self._gates), self._state_layer, self._weights
        )


def state_layout(config: PreTrainedConfig, shard: Shard) -> StateLayout:
    """One layer's, on one rank."""
    limits = {"conv_kernel_dim": TAPS, "key_head_dim": MAX_HEAD_DIM, "value_head_dim": MAX_HEAD_DIM}
    for name, most in limits.items():
        if (size := positive_int(f"linear_{name}", getattr(config, f"linear_{name}"))) > most:
            raise Unsupported(f"linear_{name} = {size} (at most {most} works)")
    key_heads, value_heads = (
        positive_int(key, getattr(config, key)) for key in ("linear_num_key_heads", "linear_num_value_heads")
    )
    if value_heads % key_heads:
        raise Unsupported("a linear_num_key_heads that does not divide linear_num_value_heads")
    own = len(shard.split(key_heads, "linear_num_key_heads"))
    return StateLayout(
        1, own, own * value_heads // key_heads, config.linear_key_head_dim, config.linear_value_head_dim
    )
