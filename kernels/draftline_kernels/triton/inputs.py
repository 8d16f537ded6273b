"""A step as the kernels read it: padded, cut into attention tiles, and in one buffer on the device."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftline_kernels.step import MASK_BITS, Step
from draftline_kernels.triton.tiling import PROGRAM_WORDS, Tiling
from draftline_kernels.triton.transfers import staged

NO_SLOT = -1
ALIGNMENT = 4  # In int32 words. Triton recompiles a kernel for a pointer that is not aligned to 16 bytes.


@dataclass(frozen=True, slots=True)
class LaunchSizes:
    """The sizes that kernels are launched with. A smaller step is padded up to them."""

    rows: int
    outputs: int
    programs: int
    splits: int  # The most partial results that a row may have.

    @classmethod
    def for_step(cls, step: Step, tiling: Tiling) -> "LaunchSizes":
        programs, partials = tiling.divide(step, *_reach(step, tiling)[::2])
        return cls(len(step.token_ids), len(step.output_rows), len(programs), 1 + int(partials.max()))

    @classmethod
    def for_any_step(cls, rows: int, tiling: Tiling) -> "LaunchSizes":
        """Sizes that fit any step of `rows` rows, however they divide among requests."""
        return cls(rows, rows, tiling.max_programs(rows), tiling.max_splits)

    def fields(self) -> tuple[dict[str, slice], int]:
        """Where each array lies in the buffer, and where the block tables start."""
        sizes = {
            "masks": 2 * self.rows,
            "output_rows": self.outputs,
            "programs": PROGRAM_WORDS * self.programs,
        }
        sizes |= dict.fromkeys(
            ("token_ids", "positions", "slots", "prefix_lens", "starts", "ends", "partials"), self.rows
        )
        fields, start = {}, 0
        for name, size in sizes.items():
            fields[name] = slice(start, start + size)
            start += size + -size % ALIGNMENT
        return fields, start


class Inputs:
    """Views of one buffer with a fixed address, so that a CUDA graph that reads them can be replayed.

    A padding row holds token 0, writes no slot and is in no tile.
    """

    def __init__(self, buffer: Tensor, sizes: LaunchSizes, tiling: Tiling) -> None:
        self.sizes = sizes
        self.tiling = tiling
        self._buffer = buffer
        self._fields, self._tables_start = sizes.fields()
        views = {name: buffer[place] for name, place in self._fields.items()}
        self.token_ids = views["token_ids"]
        self.positions = views["positions"]
        self.slots = views["slots"]
        self.prefix_lens = views["prefix_lens"]
        self.masks = views["masks"].view(torch.int64)
        self.starts = views["starts"]  # Where each row's sliding window starts in its context.
        self.ends = views["ends"]  # Where each row's attention stops in its context.
        self.output_rows = views["output_rows"]
        self.partials = views["partials"]  # How many results of each row are to be combined.
        self.programs = views["programs"]  # Those that pad them have no queries.
        self.block_tables = buffer[self._tables_start :]

    def load(self, step: Step | None) -> None:
        """Copy a step in, with one transfer. With `None`, every row is padding."""
        words = np.zeros(self._tables_start + (step.block_tables.size if step else 0), np.int32)
        words[self._fields["slots"]] = NO_SLOT
        if step:
            for name, values in self._arrays(step).items():
                words[self._fields[name]][: len(values)] = values
            words[self._tables_start :] = step.block_tables.ravel()
        self._buffer[: len(words)].copy_(staged(words, self._buffer.device), non_blocking=True)
        if step and step.device_tokens is not None:
            # A row whose logits were not numbers has no token, and goes on with any.
            torch.clamp(step.device_tokens, min=0, out=self.token_ids[: len(step.token_ids)])

    def _arrays(self, step: Step) -> dict[str, NDArray[np.integer]]:
        prefix_lens, masks, ends = _reach(step, self.tiling)
        programs, partials = self.tiling.divide(step, prefix_lens, ends)
        return {
            "token_ids": step.token_ids,
            "positions": step.positions,
            "slots": step.slots,
            "prefix_lens": prefix_lens,
            "masks": masks.view(np.int32),
            "starts": self._starts(prefix_lens, masks),
            "ends": ends,
            "output_rows": step.output_rows,
            "partials": partials,
            "programs": programs.ravel(),
        }

    def _starts(self, prefix_lens: NDArray[np.integer], masks: NDArray[np.integer]) -> NDArray[np.integer]:
        if not self.tiling.window:
            return prefix_lens[:0]
        starts: NDArray[np.integer] = np.maximum(
            0, prefix_lens + np.bitwise_count(masks) - self.tiling.window
        )
        if not self.tiling.deterministic:
            # Attention then goes by offset, which differs from the position within a tree.
            for row in np.flatnonzero(starts > prefix_lens):
                nodes = [bit for bit in range(MASK_BITS) if int(masks[row]) >> bit & 1]
                starts[row] = prefix_lens[row] + nodes[starts[row] - prefix_lens[row]]
        return starts


def _reach(step: Step, tiling: Tiling) -> tuple[NDArray[np.integer], ...]:
    """Each row's prefix length, its mask, and where its attention stops."""
    if step.masks.max() <= 1:
        ends = step.visible + (step.masks != 0)
        return ends, np.zeros_like(step.masks), ends
    # Move each mask's run of low set bits into the prefix. A chain of nodes then needs no mask.
    joined = np.bitwise_count(step.masks & ~(step.masks + 1))
    prefix_lens, masks = step.visible + joined, step.masks >> joined
    if tiling.deterministic:
        return prefix_lens, masks, prefix_lens + np.bitwise_count(masks)
    lengths = step.lengths.repeat(step.row_starts[1:] - step.row_starts[:-1])
    return prefix_lens, masks, np.where(masks, lengths, prefix_lens)
