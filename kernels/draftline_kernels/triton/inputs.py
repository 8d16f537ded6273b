"""A step as the kernels read it: padded, cut into attention tiles, and in one buffer on the device."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftline_kernels.step import MASK_BITS, Step
from draftline_kernels.triton.transfers import staged

NO_SLOT = -1
MAX_SPLITS = 16
DETERMINISTIC_SPLITS = 8
ALIGNMENT = 4  # In int32 words. Triton recompiles a kernel for a pointer that is not aligned to 16 bytes.


@dataclass(frozen=True, slots=True)
class Tiling:
    """How attention is divided among programs.

    A query is one row and one head of a GQA group. A tile is some of one request's queries, for one KV
    head. Each tile's context is divided among `splits` programs.
    """

    gqa_group: int
    queries: int  # Queries in a tile.
    keys: int  # Keys that a tile reads at a time.
    wanted_programs: int  # Programs for each KV head that it takes to fill the device.
    deterministic: bool
    window: int = 0

    def splits(self, tiles: int) -> int:
        if self.deterministic:
            return DETERMINISTIC_SPLITS
        return max(1, min(MAX_SPLITS, self.wanted_programs // max(1, tiles)))

    def tile_counts(self, step: Step) -> NDArray[np.int32]:
        counts: NDArray[np.int32] = -(-np.diff(step.row_starts) * self.gqa_group // self.queries)
        return counts


@dataclass(frozen=True, slots=True)
class LaunchSizes:
    """The sizes that kernels are launched with. A smaller step is padded up to them."""

    rows: int
    outputs: int
    tiles: int
    programs: int
    splits: int

    @classmethod
    def for_step(cls, step: Step, tiling: Tiling) -> "LaunchSizes":
        tiles = int(tiling.tile_counts(step).sum())
        splits = tiling.splits(tiles)
        return cls(len(step.token_ids), len(step.output_rows), tiles, tiles * splits, splits)

    @classmethod
    def for_any_step(cls, rows: int, tiling: Tiling) -> "LaunchSizes":
        """Sizes that fit any step of `rows` rows, however they divide among requests."""
        tiles = rows * -(-tiling.gqa_group // tiling.queries)
        programs = max(count * tiling.splits(count) for count in range(1, tiles + 1))
        return cls(rows, rows, tiles, programs, tiling.splits(1))

    def fields(self) -> tuple[dict[str, slice], int]:
        """Where each array lies in the buffer, and where the block tables start."""
        sizes = {"counts": 2, "masks": 2 * self.rows, "output_rows": self.outputs, "tiles": 3 * self.tiles}
        sizes |= dict.fromkeys(
            ("token_ids", "positions", "slots", "prefix_lens", "starts", "ends"), self.rows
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
        self.counts = views["counts"]  # The number of tiles, then the number of splits.
        self.token_ids = views["token_ids"]
        self.positions = views["positions"]
        self.slots = views["slots"]
        self.prefix_lens = views["prefix_lens"]
        self.masks = views["masks"].view(torch.int64)
        self.starts = views["starts"]  # Where each row's sliding window starts in its context.
        self.ends = views["ends"]  # Where each row's attention stops in its context.
        self.output_rows = views["output_rows"]
        # Three words for each tile: its first query, the end of its request's queries, its table's start.
        self.tiles = views["tiles"]
        self.block_tables = buffer[self._tables_start :]

    def load(self, step: Step | None) -> None:
        """Copy a step in, with one transfer. With `None`, every row is padding."""
        words = np.zeros(self._tables_start + (step.block_tables.size if step else 0), np.int32)
        words[self._fields["slots"]] = NO_SLOT
        words[self._fields["counts"]] = 0, 1  # Attention divides by the splits, even with no tile.
        if step:
            for name, values in self._arrays(step).items():
                words[self._fields[name]][: len(values)] = values
            words[self._tables_start :] = step.block_tables.ravel()
        self._buffer[: len(words)].copy_(staged(words, self._buffer.device), non_blocking=True)
        if step and step.device_tokens is not None:
            # A row whose logits were not numbers has no token, and goes on with any.
            torch.clamp(step.device_tokens, min=0, out=self.token_ids[: len(step.token_ids)])

    def _arrays(self, step: Step) -> dict[str, NDArray[np.integer]]:
        # Move each mask's run of low set bits into the prefix. A chain of nodes then needs no mask.
        joined = np.bitwise_count(step.masks & ~(step.masks + 1))
        prefix_lens, masks = step.visible + joined, step.masks >> joined
        if self.tiling.deterministic:
            ends = prefix_lens + np.bitwise_count(masks)
        else:
            ends = np.where(masks, np.repeat(step.lengths, np.diff(step.row_starts)), prefix_lens)
        tiles = self._tiles(step)
        return {
            "counts": np.array([len(tiles), self.tiling.splits(len(tiles))]),
            "token_ids": step.token_ids,
            "positions": step.positions,
            "slots": step.slots,
            "prefix_lens": prefix_lens,
            "masks": masks.view(np.int32),
            "starts": self._starts(prefix_lens, masks),
            "ends": ends,
            "output_rows": step.output_rows,
            "tiles": tiles.ravel(),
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

    def _tiles(self, step: Step) -> NDArray[np.integer]:
        counts = self.tiling.tile_counts(step)
        requests = np.repeat(np.arange(len(counts)), counts)
        # Reverse order: a prefill's last tile has the most to read, so it should start first.
        indices = np.cumsum(counts)[requests] - 1 - np.arange(len(requests))
        starts = step.row_starts * self.tiling.gqa_group
        firsts = starts[requests] + indices * self.tiling.queries
        return np.stack([firsts, starts[requests + 1], requests * step.block_tables.shape[1]], axis=1)
