"""The operations that a model is written in."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

# A weight, or a stack of weights, in a backend's own layout. Only the backend that made it looks inside.
Matrix: TypeAlias = Any

# Activations, [rows, width]. Models only pass them on, which lets a backend record a forward pass.
Rows = TypeVar("Rows")


class Routing(NamedTuple):
    """How a row chooses its experts.

    An expert's affinity is the sigmoid of its score, and its merit is that plus its bias. Experts lie in
    groups, each as good as the sum of its two best merits. A row takes the best experts of the best
    groups, and weighs them by their affinities.
    """

    chosen: int
    groups: int
    chosen_groups: int
    normalizes: bool  # The chosen weights sum to 1 before they are scaled.
    scale: float
    shared: int  # Further experts at the end of the stack, which every row takes with a weight of 1.


class Ops(Protocol[Rows]):
    """The operations of a forward pass, bound to one step and one cache."""

    def embed(self, table: Matrix) -> Rows:
        """The table's row for each of the step's tokens."""

    def embed_positions(self, table: Matrix) -> Rows:
        """The table's row for each of the step's positions."""

    def blank(self, width: int) -> Rows:
        """Rows that hold nothing in particular, for `apply` to fill."""

    def linear(self, x: Rows, weight: Matrix, bias: Tensor | None = None) -> Rows:
        """`x @ weight.T + bias`."""

    def logits(self, x: Rows, weight: Matrix) -> Rows:
        """`x @ weight.T`, not rounded below fp32."""
        return self.linear(x, weight)

    def linear_by_head(self, x: Rows, stack: Matrix) -> Rows:
        """Cut `x` into one head for each of the stack's weights, and multiply each by its own."""

    def mix_experts(
        self, x: Rows, scores: Rows, bias: Tensor, routing: Routing, gate_up: Matrix, down: Matrix
    ) -> Rows:
        """The weighted sum, in index order, of the gated MLPs that each row's scores choose."""

    def rms_norm(self, x: Rows, weight: Tensor, epsilon: float) -> Rows:
        """`x / sqrt(mean(x * x) + epsilon) * weight`."""

    def add_rms_norm(self, x: Rows, residual: Rows, weight: Tensor, epsilon: float) -> Rows:
        """Add `x` to `residual` in place, and return the norm of the sum."""

    def rms_norm_heads(self, x: Rows, weight: Tensor, head_width: int, epsilon: float) -> Rows:
        """In place, the norm of each head that the weight reaches. The rest of `x` stays as it is."""

    def add_layer_norm(self, x: Rows, residual: Rows, weight: Tensor, bias: Tensor, epsilon: float) -> Rows:
        """`add_rms_norm`, but of the sum less its mean, and plus a bias."""

    def gelu(self, x: Rows) -> Rows:
        """In its tanh form."""

    def gated_silu(self, x: Rows) -> Rows:
        """`silu(gate) * up`, where `x` is the two side by side."""

    def rotate_and_store(self, qkv: Rows, layer: int, rotary: Tensor) -> Rows:
        """Rotate queries and keys, write keys and values to their slots, and return the queries.

        `rotary` is [positions, 2, n]: cosines, then sines. Element `i < n` of a head turns with
        element `n + i`, and the rest of the head stays as it is. With a latent cache `qkv` has no values.
        """

    def attend(self, queries: Rows, layer: int, scale: float) -> Rows:
        """Attention over the slots that each row may see. Neighbouring heads share a cache head."""

    def outputs(self, x: Rows) -> Rows:
        """Only the step's output rows."""

    def columns(self, x: Rows, start: int, stop: int) -> Rows:
        """A copy of `x[:, start:stop]`."""

    def join(self, first: Rows, second: Rows, heads: int = 1) -> Rows:
        """Side by side, head by head."""

    def apply(self, x: Rows, function: Callable[[Tensor], object]) -> None:
        """At each step, show the rows to a function, which may change them in place.

        A GPU replays the function's launches and not its Python, and may add rows of padding.
        """
