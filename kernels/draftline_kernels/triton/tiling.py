"""Divides a step's attention among programs, so that each has about as many keys to read."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftline_kernels.backend import STEADY_ROWS
from draftline_kernels.step import Step

Ints = NDArray[np.integer]

MAX_SPLITS = 32
MAX_SHARED_SPLITS = 16
DETERMINISTIC_SPLITS = 8
DETERMINISTIC_STRIPE_KEYS = 256  # Longer stripes leave a prefill fewer partial results to write.
MIN_SHARED_KEYS = 256  # A shorter prefix saves less than its partial results cost.


class Programs(NamedTuple):
    """What the kernel reads of each program, in this order."""

    first_query: Ints
    end_query: Ints
    table: Ints  # Where its part of a block table starts.
    split: Ints
    splits: Ints
    start: Ints  # The first offset of that part.
    stop: Ints
    partial: Ints  # The index of its partial result among a row's, or -1 if it is the row's only one.


PROGRAM_WORDS = len(Programs._fields)


class Parts(NamedTuple):
    """Each is some adjacent requests' queries, and a stretch of their context."""

    first_requests: Ints
    end_requests: Ints
    starts: Ints
    stops: Ints


@dataclass(frozen=True, slots=True)
class Tiling:
    """A query is one row and one head of a GQA group. A tile is some adjacent queries, for one KV head.

    A tile's context is divided among several programs, its splits: the longer it is, the more. Adjacent
    requests with a shared prefix have common tiles for that part, so it is read once (cascade attention).
    In deterministic mode there is no such part, and the number of splits is fixed.
    """

    gqa_group: int
    queries: int  # Queries in a tile.
    keys: int  # Keys that a tile reads at a time.
    stages: int
    wanted_programs: int  # Programs for each KV head that it takes to fill the device.
    block_size: int
    deterministic: bool
    window: int = 0

    @property
    def stripe_keys(self) -> int:
        return DETERMINISTIC_STRIPE_KEYS if self.deterministic else self.keys

    @property
    def max_splits(self) -> int:
        return DETERMINISTIC_SPLITS if self.deterministic else min(MAX_SPLITS, self.wanted_programs + 2)

    def max_programs(self, rows: int) -> int:
        tiles = rows * -(-self.gqa_group // self.queries)
        return tiles * DETERMINISTIC_SPLITS if self.deterministic else 2 * tiles + self.wanted_programs

    def divide(self, step: Step, prefix_lens: Ints, ends: Ints) -> tuple[Ints, Ints]:
        """The programs, and for each row how many partial results it gets, or 0 if it gets a whole one."""
        requests, rows = np.arange(len(step.lengths)), step.row_starts[1:] - step.row_starts[:-1]
        shared, parts = (
            self._shared_parts(step, prefix_lens),
            Parts(requests, requests + 1, 0 * requests, step.lengths),
        )
        if shared:
            sizes = shared.end_requests - shared.first_requests
            members = np.concatenate([np.arange(*each) for each in zip(*shared[:2], strict=True)])
            groups = np.repeat(len(requests) + np.arange(len(sizes)), sizes)
            parts = Parts(*(np.append(*both) for both in zip(parts, shared, strict=True)))
            parts.starts[members] = parts.stops[groups]

        firsts, lasts, starts, stops = parts
        first_queries, end_queries = (
            step.row_starts[firsts] * self.gqa_group,
            step.row_starts[lasts] * self.gqa_group,
        )
        tiles = -((first_queries - end_queries) // self.queries)
        splits = self._splits(tiles, stops - starts, step)
        # A request's own partial results follow those of its shared prefix.
        first_partials = np.zeros_like(splits)
        if shared:
            first_partials[members] = splits[groups]
        is_whole = first_partials + splits == 1
        is_whole[len(requests) :] = False

        counts = tiles * splits
        part = np.repeat(np.arange(len(counts)), counts)
        # Reverse order: a prefill's last tile has the most to read, so it should start first.
        tile, split = np.divmod(counts.cumsum()[part] - 1 - np.arange(len(part)), splits[part])
        tables = firsts * step.block_tables.shape[1] + starts // self.block_size
        partials = np.where(is_whole, -1, first_partials)
        by_part = Programs(first_queries, end_queries, tables, 0 * splits, splits, starts, stops, partials)
        programs = Programs(*(words := np.array(by_part)[:, part]))
        programs.first_query[:] += tile * self.queries
        programs.end_query[:] = np.minimum(programs.end_query, programs.first_query + self.queries)
        programs.split[:] = split
        programs.partial[:] += split

        owners = requests.repeat(rows)
        reached = np.minimum(splits[owners], -((starts[owners] - ends) // self.stripe_keys))
        return words.T, (first_partials[owners] + reached) * ~is_whole[owners]

    def _splits(self, tiles: Ints, lengths: Ints, step: Step) -> Ints:
        """For each part. Those of the requests come first."""
        if self.deterministic:
            return np.full(len(tiles), DETERMINISTIC_SPLITS)
        lengths = np.minimum(lengths, self.window) if self.window else lengths
        each = max(self.keys, int(tiles @ lengths.astype(np.int64)) / self.wanted_programs)
        most = MAX_SPLITS if len(tiles) == len(step.lengths) else MAX_SHARED_SPLITS
        # Every row gets room for as many partial results as any has, so a large step must have fewer.
        most = max(1, most * STEADY_ROWS // max(STEADY_ROWS, len(step.token_ids)))
        return np.minimum(np.maximum((lengths / each + 0.5).astype(np.int64), 1), most)

    def _shared_parts(self, step: Step, prefix_lens: Ints) -> Parts | None:
        tables, least = step.block_tables, -(-MIN_SHARED_KEYS // self.block_size)
        if self.deterministic or self.window or len(tables) < 2 or tables.shape[1] <= least:
            return None
        if not (tables[1:, least - 1] == tables[:-1, least - 1]).any():
            return None
        # Each row keeps at least one key of its own.
        limits = (np.minimum.reduceat(prefix_lens, step.row_starts[:-1]) - 1) // self.block_size
        common = np.logical_and.accumulate(tables[1:] == tables[:-1], axis=1).sum(1)
        common = np.minimum(common, np.minimum(limits[1:], limits[:-1]))
        # Runs of neighbours that share enough, each cut to the least that any two of them share.
        edges = np.flatnonzero(np.diff(common >= least, prepend=False, append=False))
        if not len(edges):
            return None
        stops = np.minimum.reduceat(np.append(common, 0), edges)[::2] * self.block_size
        return Parts(edges[::2], edges[1::2] + 1, np.zeros_like(stops), stops)
