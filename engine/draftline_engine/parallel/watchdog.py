"""Ends this process when a rank or a device dies or freezes. A wait in NCCL can be left in no other way."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NoReturn

import torch
from torch import distributed

from draftline_engine.errors import first_line
from draftline_kernels import Backend

BEAT_SECONDS = 1
SILENCE = timedelta(seconds=20)
LOST_RANK = "another rank died or stopped answering"


class DeviceWatch:
    """A rank's threads go on beating while its device hangs, so the device has to be asked too."""

    def __init__(self, backend: Backend, clock: Callable[[], float] = time.monotonic) -> None:
        self._backend = backend
        self._clock = clock
        self._is_done: Callable[[], bool] = lambda: True
        self._marked_at = clock()

    def fault(self) -> str | None:
        try:
            if self._is_done():
                self._is_done, self._marked_at = self._backend.mark(), self._clock()
        except RuntimeError as error:
            return f"failed ({first_line(error)})"
        return "stopped answering" if self._clock() - self._marked_at > SILENCE.total_seconds() else None


class Watchdog:
    """Each second the ranks tell each other that they are there, and whether the first is leaving."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._group = distributed.new_group(backend="gloo", timeout=SILENCE)
        self._device: DeviceWatch | None = None
        self._stopped, self._dismisses = threading.Event(), threading.Event()
        self._leaving = threading.Lock()
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()
        atexit.register(self.stop)

    def watch_device(self, backend: Backend) -> None:
        """Only once the model is loaded. Until then a device may wait long, while another rank compiles."""
        self._device = DeviceWatch(backend)

    def dismiss_others(self) -> None:
        """On the first rank, when its work is over: they exit with 0."""
        self._dismisses.set()
        self._thread.join(3 * BEAT_SECONDS)

    def stop(self) -> None:
        self._stopped.set()
        # A thread that came back from gloo while Python shut down would abort the process.
        self._thread.join(3 * BEAT_SECONDS)

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._thread.join(BEAT_SECONDS)  # It may be about to exit for a better reason.
            if self._dismisses.is_set():
                os._exit(0)
            self._leave(f"{LOST_RANK} ({first_line(error)})", is_told=self._rank == 0)

    def _beat(self) -> None:
        try:
            while not self._stopped.wait(BEAT_SECONDS):
                if self._device and (fault := self._device.fault()):
                    self._leave(f"the device of rank {self._rank} {fault}")
                distributed.all_reduce(
                    is_over := torch.tensor(int(self._dismisses.is_set())), group=self._group
                )
                if is_over and self._rank:
                    os._exit(0)
                if is_over:
                    return
        except RuntimeError as error:
            # When loading fails, all ranks exit at about the same time, each with a better error than this.
            if not self._stopped.wait(BEAT_SECONDS):
                self._leave(f"{LOST_RANK} ({first_line(error)})", is_told=self._rank == 0)

    def _leave(self, reason: str, is_told: bool = True) -> NoReturn:
        with self._leaving:
            if is_told:
                print(f"draftline: {reason}", file=sys.stderr, flush=True)
            os._exit(1)
