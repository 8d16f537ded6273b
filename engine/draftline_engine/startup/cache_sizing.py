"""How many blocks for a sliding window, or recurrent states, go with the blocks for full attention."""

from typing import NamedTuple

from draftline_engine.kv_cache.block_pool import BlockPool, SlidingWindow
from draftline_engine.kv_cache.state_pool import NO_LANDMARKS, Landmarks, StatePool
from draftline_engine.models.model import Model
from draftline_kernels import CacheLayout
from draftline_kernels.recurrent import StateLayout

# Short requests need as many blocks in both pools, and long ones far fewer in the window's. So that has a
# quarter of the blocks, but at least enough for so many requests, or for a draft model's larger chunks.
WINDOW_DIVISOR, MIN_WINDOWS = 4, 8
MIN_STATES = 4


class CacheSizing(NamedTuple):
    block_size: int
    prefill_budget: int
    recurrent_states: int | None = None

    def window_blocks(self, blocks: int, window: int) -> int:
        return min(blocks, max(blocks // WINDOW_DIVISOR, MIN_WINDOWS * self.blocks_for_one(window)))

    def blocks_for_one(self, window: int) -> int:
        """The most that a request holds: its window and a prefill chunk, which may start inside a block."""
        return -(-(window + self.prefill_budget) // self.block_size) + 1

    def states(self, blocks: int, blocks_per_state: int) -> int:
        """By default they take about as much memory as the blocks."""
        return self.recurrent_states or max(MIN_STATES, blocks // blocks_per_state)

    def blocks_per_state(self, state: StateLayout, attention: CacheLayout) -> int:
        """How many 16-bit blocks are as large as a state. One is saved after every so many."""
        return -(-state.state_bytes // (2 * attention.values_per_slot * self.block_size))

    def pool(self, model: Model, blocks: int, landmarks: Landmarks = NO_LANDMARKS) -> BlockPool:
        sliding = states = None
        if window := model.cache_layouts[-1].window:
            own = BlockPool(self.window_blocks(blocks, window), self.block_size)
            sliding = SlidingWindow(window, own, self.blocks_for_one(window))
        if model.state_layout:
            each = self.blocks_per_state(model.state_layout, model.cache_layouts[0])
            states = StatePool(self.states(blocks, each), each * self.block_size, landmarks)
        return BlockPool(blocks, self.block_size, model.rope_switch, sliding, states)
