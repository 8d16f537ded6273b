"""What the engine needs of its ranks. This class is a single rank, and `Group` is several."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftline_engine.models.weights import UNSHARDED
from draftline_engine.runner.forward_batch import ForwardBatch, SlotCopies


class BlockTransfer(NamedTuple):
    """Moves one block out of or into every rank's KV cache, after the copies that were due."""

    copies: SlotCopies
    blocks: Sequence[int]  # One in each pool.
    incoming_bytes: int = 0  # For each rank. With none, the block goes out.
    is_state: bool = False  # It moves a recurrent state, which `blocks` names.


class Ranks:
    shard = UNSHARDED
    first_local_rank = 0  # The lowest rank on this machine.

    def all_gather(self, numbers: Sequence[int]) -> list[list[int]]:
        """Each rank's numbers, in order of rank."""
        return [list(numbers)]

    @contextmanager
    def loading_together(self) -> Iterator[None]:
        """Every rank leaves this together. If one fails to load, all raise its error."""
        yield

    def broadcast(self, order: ForwardBatch | BlockTransfer) -> None:
        """On the first rank: have the others do this too."""

    def receive(self) -> ForwardBatch | BlockTransfer:
        raise RuntimeError("the first rank receives no orders")

    def gather_bytes(self, own: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """On the first rank, all ranks' bytes in a row. Each has as many."""
        return own

    def scatter_bytes(self, data: NDArray[np.uint8], size: int) -> NDArray[np.uint8]:
        """This rank's part of the first rank's data, which has that size for each."""
        return data


ALONE = Ranks()
