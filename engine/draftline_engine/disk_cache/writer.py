"""Saves full blocks or recurrent states. They are copied out between steps, and a thread writes them."""

from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Executor, Future, wait

import numpy as np
from numpy.typing import NDArray

from draftline_engine.disk_cache.block_files import BlockFiles
from draftline_engine.kv_cache.prefix_index import FullBlock


class BlockWriter:
    """It holds no block, so one that is evicted while the disk is behind is simply not saved."""

    def __init__(
        self,
        files: BlockFiles,
        copy_out: Callable[[FullBlock], NDArray[np.uint8] | None],
        max_queued: int,
        max_copies: int,
        thread: Executor,
    ) -> None:
        """`copy_out` gives nothing for a block that has left the memory."""
        self._files = files
        self._copy_out = copy_out
        self._max_queued = max_queued
        self._max_copies = max_copies
        # Both hold when each block was used.
        self._unsaved: OrderedDict[FullBlock, int] = OrderedDict()
        self._untouched: OrderedDict[bytes, int] = OrderedDict()
        self._writing: deque[Future[None]] = deque()
        self._touching: Future[None] | None = None
        self._thread = thread

    @property
    def num_unwritten(self) -> int:
        return len(self._unsaved) + len(self._untouched) + len(self._writing)

    def add(self, block: FullBlock, used_at: int) -> None:
        if block.hash in self._files:
            self._untouched[block.hash] = used_at
        else:
            self._unsaved[block] = used_at
        for queue in (self._unsaved, self._untouched):
            if len(queue) > self._max_queued:
                queue.popitem(last=False)

    def advance(self, seconds: float = 0) -> None:
        """Hand the thread what it has room for, after waiting at most so long for it."""
        if seconds:
            wait(self._writing, seconds)
        while self._writing and self._writing[0].done():
            self._writing.popleft().result()
        # One batch at a time, so that a hot prefix cannot keep a slow disk from its writes.
        if self._untouched and self._touching not in self._writing:
            self._touching = self._thread.submit(self._files.touch, self._untouched)
            self._writing.append(self._touching)
            self._untouched = OrderedDict()
        while self._unsaved and len(self._writing) < self._max_copies:
            block, used_at = self._unsaved.popitem(last=False)
            if block.hash not in self._files and (data := self._copy_out(block)) is not None:
                self._writing.append(self._thread.submit(self._files.write, block.hash, data, used_at))
