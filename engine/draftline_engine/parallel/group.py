"""Several ranks, over torch.distributed. Batches go by gloo, and all-reduces by NCCL on GPUs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from datetime import timedelta
from functools import reduce

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed

from draftline_engine.errors import LoadError
from draftline_engine.models.weights import Shard
from draftline_engine.parallel.placement import Placement
from draftline_engine.parallel.ranks import BlockTransfer, Ranks
from draftline_engine.parallel.watchdog import Watchdog
from draftline_engine.runner.forward_batch import ForwardBatch, SlotCopies
from draftline_kernels import Backend, BackendError, Step

PATIENCE = timedelta(days=3650)  # A server may be idle for long. It is the watchdog that finds a dead rank.
MESSAGE_BYTES = 1024
STEP_FIELDS = [field.name for field in fields(Step) if field.name != "device_tokens"]
# An order is sent as arrays, after a header with their sizes. A batch has them all, and a transfer fewer.
MAX_ARRAYS, ABSENT = len(SlotCopies._fields) + len(STEP_FIELDS), -1


class Group(Ranks):
    """Nothing that crosses the network is a pickle."""

    def __init__(self, placement: Placement, backend: Backend, watchdog: Watchdog) -> None:
        self.shard = Shard(placement.rank, placement.world_size, self._all_reduce)
        self.first_local_rank = placement.rank - placement.local_rank
        self._watchdog = watchdog
        self._is_ordered = backend.deterministic
        self._control = distributed.new_group(backend="gloo", timeout=PATIENCE)
        self._sums = self._control if backend.uses_host_memory else distributed.new_group(backend="nccl")
        # NCCL takes its memory now, before ours is counted.
        self._all_reduce(backend.constant(torch.zeros(1, 1)))

    def all_gather(self, numbers: Sequence[int]) -> list[list[int]]:
        return self._gather(torch.tensor(numbers), self._control).tolist()

    @contextmanager
    def loading_together(self) -> Iterator[None]:
        message = b""
        try:
            yield
        except (LoadError, BackendError) as error:
            message = str(error).encode()[:MESSAGE_BYTES]
        own = torch.tensor(list(message.ljust(MESSAGE_BYTES)), dtype=torch.uint8)
        for rank, row in enumerate(self._gather(own, self._control).tolist()):
            if text := bytes(row).decode(errors="ignore").strip():
                raise LoadError(f"on rank {rank}, {text}" if rank else text)

    def broadcast(self, order: ForwardBatch | BlockTransfer) -> None:
        arrays = [np.array(slots, np.int32) for slots in order.copies]
        if isinstance(order, ForwardBatch):
            arrays += (getattr(order.step, name).ravel().view(np.int32) for name in STEP_FIELDS)
        else:
            arrays += (
                np.array(order.blocks, np.int32),
                np.array([order.incoming_bytes, order.is_state]).view(np.int32),
            )
        sizes = [*map(len, arrays), *[ABSENT] * (MAX_ARRAYS - len(arrays))]
        self._broadcast(torch.tensor(sizes))
        self._broadcast(torch.from_numpy(np.concatenate(arrays)))

    def receive(self) -> ForwardBatch | BlockTransfer:
        header = self._broadcast(torch.empty(MAX_ARRAYS, dtype=torch.int64)).tolist()
        sizes = [size for size in header if size != ABSENT]
        words = self._broadcast(torch.empty(sum(sizes), dtype=torch.int32))
        arrays = (part.numpy().copy() for part in words.split(sizes))
        copies = SlotCopies(*(next(arrays).tolist() for _ in SlotCopies._fields))
        if ABSENT in header:
            blocks, numbers = arrays
            incoming_bytes, is_state = numbers.view(np.int64).tolist()
            return BlockTransfer(copies, blocks.tolist(), incoming_bytes, bool(is_state))
        step = dict(zip(STEP_FIELDS, arrays, strict=True))
        step["masks"] = step["masks"].view(np.uint64)
        for name in ("block_tables", "window_tables", "node_entries"):
            step[name] = step[name].reshape(len(step["lengths"]), -1)
        return ForwardBatch(copies, Step(**step))

    def gather_bytes(self, own: NDArray[np.uint8]) -> NDArray[np.uint8]:
        everyone = torch.empty(0 if self.shard.rank else self.shard.world_size, len(own), dtype=torch.uint8)
        with self._watchdog.watching():
            distributed.gather(torch.from_numpy(own), list(everyone) or None, 0, self._control)
        return everyone.numpy().ravel()

    def scatter_bytes(self, data: NDArray[np.uint8], size: int) -> NDArray[np.uint8]:
        own = torch.empty(size, dtype=torch.uint8)
        parts = None if self.shard.rank else list(torch.from_numpy(data).split(size))
        with self._watchdog.watching():
            distributed.scatter(own, parts, 0, self._control)
        return own.numpy()

    def _all_reduce(self, x: Tensor) -> None:
        if not len(x):
            return
        if self._is_ordered or not x.is_cuda:
            # A ring's order of summation depends on where an element lies, and so on the batch.
            first, *others = self._gather(x.contiguous(), self._sums)
            x.copy_(reduce(Tensor.add_, others, first.float()))
        else:
            # In fp32, since a ring would round a 16-bit sum once for each rank.
            distributed.all_reduce(wide := x.float(), group=self._sums)
            x.copy_(wide)

    def _gather(self, own: Tensor, group: distributed.ProcessGroup) -> Tensor:
        everyone = own.new_empty(self.shard.world_size, *own.shape)
        with self._watchdog.watching():
            distributed.all_gather(list(everyone), own, group)
        return everyone

    def _broadcast(self, values: Tensor) -> Tensor:
        with self._watchdog.watching():
            distributed.broadcast(values, 0, self._control)
        return values
