"""Copies between the host and the device. They go through pinned memory, so that starting one never waits."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from draftline_kernels.pending import Later


def staged(array: NDArray[Any], device: torch.device) -> Tensor:
    """For a non-blocking copy. PyTorch reuses the pinned memory only once that copy is done."""
    values = torch.from_numpy(array)
    return values.pin_memory() if device.type == "cuda" else values


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)


class Downloads:
    """One wait serves all that were started before it. Nothing else in a step may wait for the device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._started = self._finished = 0

    def start(self, values: Tensor) -> Later[NDArray[Any]]:
        copy = self._copy(values)
        self._started = number = self._started + 1

        def result() -> NDArray[Any]:
            if self._finished < number:
                self.wait()
            return copy.numpy()

        return result

    def wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        self._finished = self._started

    @staticmethod
    def _copy(values: Tensor) -> Tensor:
        return values.to("cpu", non_blocking=True, copy=True)
