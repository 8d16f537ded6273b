"""Carries hidden states from the target to a draft model that reads them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from draftline_engine.models.model import FINAL, Taps
from draftline_engine.runner.forward_batch import ForwardBatch, SlotCopies
from draftline_kernels import Backend
from draftline_kernels.backend import STEADY_ROWS
from draftline_kernels.block_bytes import BlockBytes

DTYPE = torch.bfloat16


class RowBuffer:
    """Passes rows into or out of a forward pass. A small step uses one address, as CUDA graphs require."""

    def __init__(self, backend: Backend, width: int) -> None:
        self.width = width
        self._steady = self._large = backend.constant(torch.zeros(STEADY_ROWS, width))

    def rows(self, count: int) -> Tensor:
        if count > len(self._large):
            self._large = self._large.new_zeros(count, self.width)
        return (self._steady if count <= STEADY_ROWS else self._large)[:count]

    def copy_from(self, x: Tensor) -> None:
        self.rows(len(x)).copy_(x)

    def copy_to(self, x: Tensor) -> None:
        x.copy_(self.rows(len(x)))


class StateBuffers(NamedTuple):
    """For a model that takes a hidden state beside each token, and yields one beside each row of logits."""

    inputs: RowBuffer
    outputs: RowBuffer

    @property
    def taps(self) -> Taps:
        return {0: self.inputs.copy_to, FINAL: self.outputs.copy_from}


class HiddenStateCache:
    """Some layers' hidden states, for each slot of the KV cache. So a cached prefix has them too."""

    def __init__(self, backend: Backend, layers: Sequence[int], slots: int, hidden_size: int) -> None:
        self._backend = backend
        self._buffers = {layer: RowBuffer(backend, hidden_size) for layer in layers}
        self._by_slot = {
            layer: buffer.rows(0).new_empty(slots, hidden_size, dtype=DTYPE)
            for layer, buffer in self._buffers.items()
        }

    @property
    def taps(self) -> Taps:
        return {layer: buffer.copy_from for layer, buffer in self._buffers.items()}

    def store(self, batch: ForwardBatch) -> None:
        """Keep what the taps saw in this batch's forward pass."""
        self.copy_slots(batch.copies)
        if self._by_slot:
            slots = self._backend.indices(batch.step.slots)
            for layer, by_slot in self._by_slot.items():
                by_slot[slots] = self._buffers[layer].rows(len(slots)).to(DTYPE)

    def copy_slots(self, copies: SlotCopies) -> None:
        if self._by_slot and copies.sources:
            sources, destinations = map(self._backend.indices, (copies.sources, copies.destinations))
            for by_slot in self._by_slot.values():
                by_slot[destinations] = by_slot[sources]

    def as_blocks(self, block_size: int) -> BlockBytes:
        return BlockBytes([by_slot[None] for by_slot in self._by_slot.values()], block_size)

    def read(self, slots: Sequence[int]) -> Tensor:
        """[slots, layers * hidden_size]"""
        indices = self._backend.indices(slots)
        return torch.cat([by_slot[indices] for by_slot in self._by_slot.values()], dim=1)
