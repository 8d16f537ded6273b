"""Copies all that is kept for a block of tokens between memory and one array of bytes.

That is each rank's keys and values, and then any hidden states that a drafter reads. A recurrent state is
copied likewise, as an array of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from draftline_engine.parallel.ranks import BlockTransfer, Ranks
from draftline_engine.runner.model_runner import ModelRunner

if TYPE_CHECKING:
    from draftline_engine.runner.hidden_states import HiddenStateCache


class BlockCopier:
    """For the first rank, between forward passes. A block is given by its number in each pool."""

    def __init__(self, runner: ModelRunner, hidden: HiddenStateCache, ranks: Ranks) -> None:
        self._runner = runner
        self._hidden = hidden
        self._hidden_blocks = hidden.as_blocks(runner.pool.block_size)
        self._ranks = ranks

    def read(self, blocks: Sequence[int]) -> NDArray[np.uint8]:
        self._begin(blocks)
        keys_and_values = self._ranks.gather_bytes(self._runner.read_block(blocks))
        return np.concatenate([keys_and_values, self._hidden_blocks.read(blocks[0])])

    def write(self, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        keys_and_values, hidden = np.split(data, [len(data) - self._hidden_bytes])
        size = len(keys_and_values) // self._ranks.shard.world_size
        self._begin(blocks, size)
        self._runner.write_block(blocks, self._ranks.scatter_bytes(keys_and_values, size))
        self._hidden_blocks.write(blocks[0], hidden)

    def read_state(self, state: int) -> NDArray[np.uint8]:
        self._begin([state], is_state=True)
        return self._ranks.gather_bytes(self._runner.read_state(state))

    def write_state(self, state: int, data: NDArray[np.uint8]) -> None:
        size = len(data) // self._ranks.shard.world_size
        self._begin([state], size, is_state=True)
        self._runner.write_state(state, self._ranks.scatter_bytes(data, size))

    def _begin(self, blocks: Sequence[int], incoming_bytes: int = 0, is_state: bool = False) -> None:
        copies = self._runner.take_copies()
        self._ranks.broadcast(BlockTransfer(copies, blocks, incoming_bytes, is_state))
        self._runner.copy_slots(copies)
        self._hidden.copy_slots(copies)

    @cached_property
    def _hidden_bytes(self) -> int:
        return len(self._hidden_blocks.read(0))


def follow_transfer(transfer: BlockTransfer, runner: ModelRunner, ranks: Ranks) -> None:
    """Another rank's part in a read or a write."""
    runner.copy_slots(transfer.copies)
    blocks, size = transfer.blocks, transfer.incoming_bytes
    if not size:
        ranks.gather_bytes(runner.read_state(blocks[0]) if transfer.is_state else runner.read_block(blocks))
    elif transfer.is_state:
        runner.write_state(blocks[0], ranks.scatter_bytes(np.empty(0, np.uint8), size))
    else:
        runner.write_block(blocks, ranks.scatter_bytes(np.empty(0, np.uint8), size))
