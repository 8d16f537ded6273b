"""Fills an admitted request's block table from disk, in place of its prefill. Threads read ahead."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline_engine.disk_cache.block_copier import BlockCopier
from draftline_engine.disk_cache.block_files import BlockFiles
from draftline_engine.kv_cache.recurrent_table import RecurrentTable
from draftline_engine.scheduling.request_state import RequestState

THREADS = 2
LOOKUP_SECONDS = 0.002  # A step waits so long to hear of a miss, which then costs its request no step.

# Reading earns the seconds that computing would have taken, and spends those that requests wait for it.
FIRST_CREDIT, MAX_CREDIT = 2, 5
PAUSE_SECONDS = 60  # Once the credit is spent, nothing is read for so long.

logger = logging.getLogger(__name__)


Wanted = deque[tuple[BlockFiles, bytes]]  # Files to read, by their blocks' hashes.


@dataclass
class Reading:
    place: int  # Of the next block, in the request's table.
    lookup: Future[Wanted]
    asked: deque[Future[NDArray[np.uint8] | None]] = field(default_factory=deque)

    @property
    def unasked(self) -> Wanted:
        return self.lookup.result() if self.lookup.done() else deque()

    @property
    def is_over(self) -> bool:
        return self.lookup.done() and not (self.asked or self.unasked)


class BlockReader:
    """Requests read one at a time, so that the blocks on their way take bounded memory."""

    def __init__(
        self,
        files: BlockFiles,
        state_files: BlockFiles | None,
        copier: BlockCopier,
        max_ahead: int,
        compute_seconds: Callable[[], float],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`compute_seconds` gives what a prefill takes for one block."""
        self.hit_tokens = 0
        self._files = files
        self._state_files = state_files
        self._copier = copier
        self._max_ahead = max_ahead
        self._compute_seconds = compute_seconds
        self._clock = clock
        self._readings: dict[RequestState, Reading] = {}
        self._threads = ThreadPoolExecutor(THREADS, "read-blocks")
        self._lookup_thread = ThreadPoolExecutor(1, "find-blocks")
        self._credit: float = FIRST_CREDIT
        self._paused_until = self._asked_at = clock()

    def __contains__(self, state: RequestState) -> bool:
        return state in self._readings

    def start(self, state: RequestState, hashes: Sequence[bytes]) -> None:
        """`hashes` are those of the full blocks that the request lacks."""
        if not hashes or self._clock() < self._paused_until:
            return
        place = state.table.num_computed_tokens // state.table.pool.block_size
        reading = Reading(place, self._lookup_thread.submit(self._look_up, hashes))
        wait([reading.lookup], LOOKUP_SECONDS)
        if not self._readings:
            self._asked_at = self._clock()
        if not reading.is_over:
            self._readings[state] = reading
            self._read_ahead()

    def stop(self, state: RequestState) -> None:
        if reading := self._readings.pop(state, None):
            reading.lookup.cancel()
            for future in reading.asked:
                future.cancel()

    def advance(self, seconds: float) -> RequestState | None:
        """Wait at most so long, and put the blocks that came in place. Returns the request that read."""
        for state in [state for state, reading in self._readings.items() if reading.is_over]:
            self.stop(state)
        if not self._readings:
            return None
        self._read_ahead()
        (state, reading), start = next(iter(self._readings.items())), self._clock()
        pending: list[Future[Any]] = [reading.lookup, *reading.asked]
        is_behind = bool(wait(pending, seconds).not_done)
        # If the disk has kept up, the time since it was asked went to other requests' steps.
        waiting_since = self._asked_at if is_behind else start
        if not self._take_blocks(state, reading):
            self.stop(state)
        self._charge(waiting_since)
        self._read_ahead()
        return state

    def _look_up(self, hashes: Sequence[bytes]) -> Wanted:
        """For a hybrid model, blocks are of use only up to a recurrent state, which comes last."""
        if not self._files.exists(hashes[0]):
            return deque()
        wanted = deque((self._files, each) for each in hashes)
        while wanted and self._state_files:
            if self._state_files.exists(last := wanted[-1][1]):
                return wanted + deque([(self._state_files, last)])
            wanted.pop()
        return wanted

    def _take_blocks(self, state: RequestState, reading: Reading) -> bool:
        """Returns whether more will come. A missing file ends the reading, and so does a full KV cache."""
        table, size, earned = state.table, state.table.pool.block_size, self._compute_seconds()
        while reading.asked and reading.asked[0].done():
            if (data := reading.asked.popleft().result()) is None:
                return False
            before = table.num_computed_tokens
            if isinstance(table, RecurrentTable) and reading.is_over:
                self._copier.write_state(table.state, data)
                table.restore(state.tokens, reading.place * size)
            elif table.reserve((reading.place + 1) * size):
                self._copier.write(table.blocks_at(reading.place), data)
                reading.place += 1
                self._credit += earned
                if not isinstance(table, RecurrentTable):
                    table.advance(state.tokens, reading.place * size)
            else:
                return False
            self.hit_tokens += table.num_computed_tokens - before
        return not reading.is_over

    def _read_ahead(self) -> None:
        if reading := next(iter(self._readings.values()), None):
            if reading.unasked and not reading.asked:
                self._asked_at = self._clock()
            while reading.unasked and len(reading.asked) < self._max_ahead:
                files, block_hash = reading.unasked.popleft()
                reading.asked.append(self._threads.submit(files.read, block_hash))

    def _charge(self, since: float) -> None:
        self._asked_at = now = self._clock()
        self._credit = min(self._credit - (now - since), MAX_CREDIT)
        if self._credit < 0:
            logger.warning("the disk cache is slower than computing, and is not read for %d s", PAUSE_SECONDS)
            self._credit, self._paused_until = FIRST_CREDIT, now + PAUSE_SECONDS
            for state in list(self._readings):
                self.stop(state)
