"""The operations that a model is written in."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

    from draftline_kernels.recurrent import DeltaWeights

# A weight, or a stack of weights, in a backend's own layout. Only the backend that made it looks inside.
Matrix: TypeAlias = Any

# Activations, [rows, width]. Models only pass them on, which lets a backend record a forward pass.
Rows = TypeVar("Rows")


class Gating(NamedTuple):
    """The activation of a gated MLP: `g * sigmoid(slope * (g + cubic * g**3)) * (u + shift)`.

    `g` is the gate, capped at `limit`, and `u` is the up projection, clamped to that on both sides.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0


SWIGLU = Gating()
GEGLU = Gating(slope=math.sqrt(8 / math.pi), cubic=0.044715)  # With GELU's tanh approximation.


class Routing(NamedTuple):
    """How an MoE layer routes a row to its experts: DeepSeek-V3's grouped top-k.

    An expert's affinity is the sigmoid of its router logit, and its selection score is that plus its bias.
    Experts are divided into groups, and a group's score is the sum of its two best selection scores. A row
    takes the best experts within the best groups, and weights their outputs by their affinities.
    """

    chosen: int  # Routed experts for each row (num_experts_per_tok).
    groups: int  # Groups of experts (n_group).
    chosen_groups: int  # Groups that a row may choose from (topk_group).
    normalizes: bool  # The chosen weights sum to 1 before they are scaled (norm_topk_prob).
    scale: float  # Multiplies the routed experts' weights (routed_scaling_factor).
    shared: int  # Shared experts, last in the stack. Every row takes them, with a weight of 1.


class ExpertOptions(NamedTuple):
    """Where an MoE layer differs from DeepSeek-V3's."""

    softmax: bool = False  # Selection scores are logits plus the bias, and affinities are their softmax.
    gating: Gating = SWIGLU
    scales: Tensor | None = None  # [experts]: each multiplies its expert's output.
    gate_up_bias: Tensor | None = None  # [experts * outputs]
    down_bias: Tensor | None = None


PLAIN_EXPERTS = ExpertOptions()


class Ops(Protocol[Rows]):
    """The operations of a forward pass, bound to one step and one KV cache."""

    def embed(self, table: Matrix) -> Rows:
        """The table's row for each of the step's tokens."""

    def embed_positions(self, table: Matrix) -> Rows:
        """The table's row for each of the step's positions."""

    def blank(self, width: int) -> Rows:
        """Uninitialized rows, for `apply` to fill."""

    def linear(self, x: Rows, weight: Matrix, bias: Tensor | None = None) -> Rows:
        """`x @ weight.T + bias`."""

    def logits(self, x: Rows, weight: Matrix) -> Rows:
        """`x @ weight.T`, not rounded below fp32."""
        return self.linear(x, weight)

    def linear_by_head(self, x: Rows, stack: Matrix) -> Rows:
        """Cut `x` into one head for each of the stack's weights, and multiply each by its own."""

    def mix_experts(
        self,
        x: Rows,
        scores: Rows,
        bias: Tensor,
        routing: Routing,
        gate_up: Matrix,
        down: Matrix,
        options: ExpertOptions = PLAIN_EXPERTS,
    ) -> Rows:
        """The MoE layer: the weighted sum of each row's chosen experts, added in order of expert index.

        `scores` are the router's logits, and each expert is a gated MLP.
        """

    def rms_norm(self, x: Rows, weight: Tensor, epsilon: float) -> Rows:
        """`x / sqrt(mean(x * x) + epsilon) * weight`."""

    def add_rms_norm(self, x: Rows, residual: Rows, weight: Tensor, epsilon: float) -> Rows:
        """Add `x` to `residual` in place, and return the norm of the sum."""

    def rms_norm_heads(self, x: Rows, weight: Tensor, head_width: int, epsilon: float) -> Rows:
        """QK norm: normalize each head in the first `len(weight)` columns, in place.

        `head_width` is the head_dim. The other columns stay as they are.
        """

    def add_layer_norm(self, x: Rows, residual: Rows, weight: Tensor, bias: Tensor, epsilon: float) -> Rows:
        """Add `x` to `residual` in place, and return the LayerNorm of the sum."""

    def gelu(self, x: Rows) -> Rows:
        """GELU, in its tanh approximation."""

    def gated(self, x: Rows, gating: Gating) -> Rows:
        """A gated MLP's activation, where `x` is the gate and the up projection side by side."""

    def gated_silu(self, x: Rows) -> Rows:
        """SwiGLU: `silu(gate) * up`."""
        return self.gated(x, SWIGLU)

    def add(self, x: Rows, residual: Rows) -> Rows:
        """Their sum, as precise as the residual."""

    def scale(self, x: Rows, factors: Tensor) -> Rows:
        """`x * factors`, with one factor for each column, or one for all."""

    def sigmoid_gate(self, x: Rows, gates: Rows) -> Rows:
        """`x * sigmoid(gates)`, with one gate for each element, or one for each row."""

    def softcap(self, x: Rows, cap: float) -> Rows:
        """`cap * tanh(x / cap)`."""

    def rotate_and_store(self, qkv: Rows, layer: int, rotary: Tensor) -> Rows:
        """Apply RoPE to queries and keys, write keys and values to the KV cache, and return the queries.

        `rotary` is the RoPE table, [positions, 2, n]: cosines, then sines. The first `2 * n` elements of a
        head are its rope dimensions, where element `i` rotates with element `n + i`. The rest are its nope
        dimensions, which stay as they are. With MLA, `qkv` has no values.
        """

    def rotate(self, queries: Rows, layer: int, rotary: Tensor) -> Rows:
        """Only apply RoPE, for queries that attend to the keys and values which an earlier layer stored."""

    def attend(self, queries: Rows, layer: int, scale: float, sinks: Tensor | None = None) -> Rows:
        """Paged attention over the slots that each row may see. With GQA, adjacent heads share a KV head.

        `sinks` has one more score for each head, which takes part in the softmax and has no value.
        """

    def delta_rule(self, x: Rows, gates: Rows, layer: int, weights: DeltaWeights) -> Rows:
        """A recurrent layer, as `draftline_kernels.recurrent` states it. Those layers are numbered apart.

        `x` has all heads' queries, keys, values and then `z`, and `gates` has their `b` and then `a`.
        Each head's result is normed, and multiplied by `silu(z)`.
        """

    def outputs(self, x: Rows) -> Rows:
        """Only the step's output rows."""

    def columns(self, x: Rows, start: int, stop: int) -> Rows:
        """A copy of `x[:, start:stop]`."""

    def take_columns(self, x: Rows, order: Tensor) -> Rows:
        """`x[:, order]`. The indices are a constant, and so they are held as fp32."""

    def join(self, first: Rows, second: Rows, heads: int = 1) -> Rows:
        """Concatenate within each head: head 0 of `first`, head 0 of `second`, head 1 of `first`..."""

    def apply(self, x: Rows, function: Callable[[Tensor], object]) -> None:
        """At each step, call `function` on the rows. It may change them in place.

        On a GPU, a CUDA graph replays the kernels that it launched without running its Python again, and
        the rows may include padding.
        """
