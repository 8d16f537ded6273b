"""The one shape of work that a model runs."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

MASK_BITS = 64


def _empty() -> NDArray[np.int32]:
    return np.zeros(0, np.int32)


@dataclass(frozen=True, slots=True)
class Step:
    """A batch of rows, one for each token, grouped by request.

    A request's block table maps its offsets 0, 1, 2... to KV cache slots. A row attends to the first
    `visible` offsets, and to offset `visible + i` for each bit `i` of its mask. So a prefill token
    has `visible = position + 1` and no mask, while a tree node has the root's position for
    `visible`, and bits for its ancestors and itself. A layer with a sliding window attends only to the
    last of those offsets, and has blocks of its own.
    """

    token_ids: NDArray[np.int32]  # [rows]
    positions: NDArray[np.int32]  # [rows]
    slots: NDArray[np.int32]  # [rows] where the row's key and value go
    visible: NDArray[np.int32]  # [rows] the prefix length, which the kernels call prefix_lens
    masks: NDArray[np.uint64]  # [rows]
    row_starts: NDArray[np.int32]  # [requests + 1]
    lengths: NDArray[np.int32]  # [requests] one past the last offset that any row attends to
    block_tables: NDArray[np.int32]  # [requests, blocks] padded with zeros
    output_rows: NDArray[np.int32]  # [outputs] the rows whose logits are wanted
    # As `slots` and `block_tables`. Entries for blocks behind every row's window are never read.
    window_slots: NDArray[np.int32] = field(default_factory=_empty)
    window_tables: NDArray[np.int32] = field(default_factory=_empty)
    # For recurrent layers. A request's state takes in its rows that have no mask, which come first.
    states: NDArray[np.int32] = field(default_factory=_empty)  # [requests]
    saved_states: NDArray[np.int32] = field(default_factory=_empty)  # [rows] gets a copy after the row, or -1
    node_entries: NDArray[np.int32] = field(default_factory=_empty)  # [requests, nodes] padded with zeros
    # Replaces `token_ids`, with tokens that were sampled on the device. It is not sent to other ranks.
    device_tokens: Any = None

    @property
    def windowed(self) -> "Step":
        """The step as the layers with a sliding window see it."""
        return replace(self, slots=self.window_slots, block_tables=self.window_tables)
