"""Recurrent layers: the gated delta rule (arXiv 2412.06464), behind a short causal convolution.

Each value head has a state: a matrix `S` of [key_dim, value_dim], and the convolution's last inputs.
A token goes through it in two parts:

    evaluate    q, k, v = silu(convolution(inputs)), with q and k scaled to length 1
                delta = beta * (v - decay * (k @ S))
                result = (decay * (q @ S) + (q @ k) * delta) / sqrt(key_dim)
    update      S = decay * S + outer(k, delta), and the inputs join the convolution's window

An update needs only the token's inputs, `k`, `delta` and `decay`: its log entry, a 27th of a state in
Qwen3.5. So a tree's node is evaluated on a scratch copy, which has had its ancestors' updates, and leaves
just its entry. The accepted nodes' entries are replayed afterwards. An update is elementwise, so a token
gets the same bits in a prefill, a decode and a tree.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

TAPS = 4  # Of the convolution: a token's own input, and a window of the three before it.
NORM_EPSILON = 1e-6  # For the lengths of queries and keys.
NONE = -1  # In place of the index of a state or of a log entry.
ALIGNMENT = 16  # In elements.


@dataclass(frozen=True, slots=True)
class StateLayout:
    """What a model's recurrent layers keep for each request, in fp32."""

    layers: int
    key_heads: int
    value_heads: int  # Adjacent ones share a key head.
    key_dim: int
    value_dim: int

    @property
    def channels(self) -> int:
        """Of one value head's convolution: its query, key and value."""
        return 2 * self.key_dim + self.value_dim

    @property
    def state_size(self) -> int:
        """Elements for one value head: the matrix, and then the window, oldest first."""
        return _aligned(self.key_dim * self.value_dim + (TAPS - 1) * self.channels)

    @property
    def entry_size(self) -> int:
        """Elements for one value head: the convolution's inputs, the key, the delta and the decay."""
        return _aligned(self.channels + self.key_dim + self.value_dim + 1)

    @property
    def state_bytes(self) -> int:
        return 4 * self.layers * self.value_heads * self.state_size

    @property
    def entry_bytes(self) -> int:
        return 4 * self.layers * self.value_heads * self.entry_size


class DeltaWeights(NamedTuple):
    """One layer's constants. With a row's gates `b` and `a`:

    `beta = sigmoid(b)`, and `decay = exp(-exp(log_rates) * softplus(a + step_biases))`.
    """

    convolution: Tensor  # [TAPS, every head's queries, then keys, then values], oldest first.
    log_rates: Tensor  # [value_heads] (A_log)
    step_biases: Tensor  # [value_heads] (dt_bias)
    norm: Tensor  # [value_dim]
    epsilon: float


class StateCache(Protocol):
    """Recurrent states, and the log entries of trees' nodes."""

    def update(self, updates: Sequence[int]) -> None:
        """Takes triples of a source, a destination and a log entry, and applies them in order.

        With no entry the source is copied, and with no source either the destination is cleared.
        """

    def read_state(self, state: int) -> NDArray[np.uint8]: ...

    def write_state(self, state: int, data: NDArray[np.uint8]) -> None: ...


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
