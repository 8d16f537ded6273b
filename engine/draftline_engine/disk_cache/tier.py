"""Decides which of the running requests' blocks are read from disk, and which are written to it."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from draftline_engine.disk_cache.block_copier import BlockCopier
from draftline_engine.disk_cache.block_files import BlockFiles
from draftline_engine.disk_cache.reader import BlockReader
from draftline_engine.disk_cache.writer import BlockWriter
from draftline_engine.kv_cache.block_pool import BlockPool
from draftline_engine.kv_cache.prefix_index import FullBlock
from draftline_engine.runner.work import Work
from draftline_engine.scheduling.request_state import RequestState
from draftline_engine.speculation.policy.costs import CostModel
from draftline_engine.stats import DiskStats
from draftline_kernels.recurrent import NONE

BUFFER_BYTES = 64 * 2**20  # Of blocks on their way, in each direction. So much is copied between two steps.
WAIT_SECONDS = 0.01  # At a time, when there is nothing to compute.
FIRST_TOKEN_SECONDS = 0.005  # What a prefill is taken to cost until a pass has been timed.
# A recurrent state is written only if it spares a prefill whose blocks take at least this share of its bytes.
MIN_STATE_GAIN = 1 / 8


@dataclass
class Cursor:
    blocks: Iterator[FullBlock]
    offered: int = 0  # To the writer.
    last_state: int = 0  # How many blocks lie before the last recurrent state that was offered.
    admitted_at: int = field(default_factory=time.time_ns)


class DiskTier:
    def __init__(
        self,
        files: BlockFiles,
        state_files: BlockFiles | None,
        copier: BlockCopier,
        pool: BlockPool,
        costs: CostModel,
        prefill_budget: int,
    ) -> None:
        self._files = files
        self._state_files = state_files
        self._copier = copier
        self._pool = pool
        self._block_size = pool.block_size
        self._costs = costs
        self._chunk = Work.of([(prefill_budget, 0, prefill_budget)])
        buffered = max(2, BUFFER_BYTES // files.block_bytes)
        self._reader = BlockReader(files, state_files, copier, buffered, self._compute_seconds)
        thread = ThreadPoolExecutor(1, "write-blocks")
        self._writers = [BlockWriter(files, self._copy_block, pool.size, buffered, thread)]
        if state_files:
            self._writers.append(BlockWriter(state_files, self._copy_state, pool.size, 1, thread))
        self._running: dict[RequestState, Cursor] = {}

    @property
    def stats(self) -> DiskStats:
        unwritten = sum(writer.num_unwritten for writer in self._writers)
        return DiskStats(self._reader.hit_tokens, self._files.folder.stored_bytes, unwritten)

    def admit(self, state: RequestState) -> None:
        """The request has taken what memory holds of its prefix."""
        table, size = state.table, self._block_size
        self._running[state] = Cursor(table.full_blocks(state.tokens))
        first, end = table.num_computed_tokens // size, (len(state.reusable_tokens) - 1) // size
        lacking = islice(table.full_blocks(state.tokens), first, end)
        self._reader.start(state, [block.hash for block in lacking])

    def is_reading(self, state: RequestState) -> bool:
        return state in self._reader

    def read(self) -> RequestState | None:
        """Call it before a step. Returns a request whose table may have grown."""
        return self._reader.advance(WAIT_SECONDS if all(map(self.is_reading, self._running)) else 0)

    def write(self, may_wait: bool = False) -> None:
        """Call it after a step, and while idle with blocks unwritten."""
        for state, cursor in self._running.items():
            self._offer(state, cursor)
        for writer in self._writers:
            writer.advance(WAIT_SECONDS if may_wait else 0)

    def release(self, state: RequestState) -> None:
        """The request was preempted, or is about to end."""
        self._reader.stop(state)
        if cursor := self._running.pop(state, None):
            self._offer(state, cursor)

    def _offer(self, state: RequestState, cursor: Cursor) -> None:
        while cursor.offered < state.table.num_computed_tokens // self._block_size:
            # A later block counts as a little older, so that it is evicted before those that lead to it.
            block, used_at = next(cursor.blocks), cursor.admitted_at - cursor.offered * 1000
            self._writers[0].add(block, used_at)
            cursor.offered += 1
            if self._keeps_state_after(block, cursor.offered - cursor.last_state):
                self._writers[1].add(block, used_at)
                cursor.last_state = cursor.offered

    def _keeps_state_after(self, block: FullBlock, blocks_since_last: int) -> bool:
        if not (files := self._state_files):
            return False
        gains = blocks_since_last * self._files.block_bytes >= MIN_STATE_GAIN * files.block_bytes
        return block.hash in files or (gains and self._state_after(block) != NONE)

    def _state_after(self, block: FullBlock) -> int:
        return self._pool.states.find(block.parent, block.tokens) if self._pool.states else NONE

    def _copy_block(self, block: FullBlock) -> NDArray[np.uint8] | None:
        return self._copier.read(places) if (places := self._pool.find(block)) else None

    def _copy_state(self, block: FullBlock) -> NDArray[np.uint8] | None:
        return self._copier.read_state(state) if (state := self._state_after(block)) != NONE else None

    def _compute_seconds(self) -> float:
        return self._block_size * (self._costs.seconds(self._chunk) / self._chunk.rows or FIRST_TOKEN_SECONDS)
