"""Builds the forward batch: one row for each token of a prefill chunk, a decode or a tree."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from draftline_engine.kv_cache.block_table import BlockTable
from draftline_engine.kv_cache.recurrent_table import RecurrentTable
from draftline_engine.kv_cache.windowed_table import WindowedTable
from draftline_engine.runner.work import Work
from draftline_engine.tree import Tree
from draftline_kernels import Step
from draftline_kernels.recurrent import NONE


class Span(NamedTuple):
    """One request's rows: committed tokens that follow its table's, then a tree's nodes.

    It has at least one row. The nodes yield logits. A prefill chunk has no tree, and a plain decode has
    only a root.
    """

    table: BlockTable
    tokens: Sequence[int]
    tree: Tree | None = None
    first_node: int = 0  # Earlier steps computed the nodes before this one.
    scored: int = 0  # In a span without a tree: how many of its last tokens yield logits.

    @property
    def root_offset(self) -> int:
        return self.table.num_computed_tokens + len(self.tokens)

    @property
    def nodes(self) -> range:
        return range(self.first_node, len(self.tree)) if self.tree else range(0)

    @property
    def num_logits(self) -> int:
        return self.scored + len(self.nodes)

    @property
    def end(self) -> int:
        return self.root_offset + self.nodes.stop


class SlotCopies(NamedTuple):
    sources: Sequence[int]
    destinations: Sequence[int]
    window_sources: Sequence[int] = ()
    window_destinations: Sequence[int] = ()
    state_updates: Sequence[int] = ()


class ForwardBatch(NamedTuple):
    """All that a rank needs for one forward pass: KV cache slots to copy, then the rows to run."""

    copies: SlotCopies
    step: Step


def work_of(spans: Iterable[Span]) -> Work:
    return Work.of((len(span.tokens) + len(span.nodes), span.num_logits, span.end) for span in spans)


def build_step(spans: Sequence[Span], device_tokens: Any = None) -> Step:
    """A device waits for this, so each span only adds to some lists, and the rest is done on arrays."""
    sizes: list[int] = []
    token_ids: list[int] = []
    depths: list[int] = []
    masks: list[int] = []
    for table, tokens, tree, first_node, scored in spans:
        token_ids += tokens
        if tree is not None:
            token_ids += tree.tokens[first_node:]
            depths += tree.depths[first_node:]
            masks += tree.masks[first_node:]
        sizes += (
            len(token_ids),
            table.num_computed_tokens,
            len(tokens),
            first_node,
            scored,
            table.position_offset,
        )
    by_span = np.array(sizes, np.int32).reshape(len(spans), -1)
    row_starts = np.zeros(len(spans) + 1, np.int32)
    row_starts[1:] = by_span[:, 0]
    owners = np.repeat(np.arange(len(spans)), row_starts[1:] - row_starts[:-1])
    _, computed, committed, first_nodes, num_scored, position_offsets = by_span[owners].T

    places = np.arange(len(owners), dtype=np.int32) - row_starts[owners]  # Among the span's rows.
    is_node, roots = places >= committed, computed + committed
    offsets = computed + places + is_node * first_nodes
    positions, row_masks = np.minimum(offsets, roots), np.zeros(len(owners), np.uint64)
    positions[is_node] += np.array(depths, np.int32)
    row_masks[is_node] = np.array(masks, np.uint64)
    block_tables = _padded([span.table.blocks for span in spans])
    block_size = spans[0].table.pool.block_size
    blocks, within = np.divmod(offsets, block_size)
    step = Step(
        token_ids=np.array(token_ids, np.int32),
        positions=positions + position_offsets,
        slots=block_tables[owners, blocks] * block_size + within,
        visible=np.minimum(offsets + 1, roots),
        masks=row_masks,
        row_starts=row_starts,
        lengths=offsets[row_starts[1:] - 1] + 1,
        block_tables=block_tables,
        output_rows=np.flatnonzero(places >= committed - num_scored).astype(np.int32),
        device_tokens=device_tokens,
    )
    if isinstance(spans[0].table, WindowedTable):
        windows = _padded([cast(WindowedTable, span.table).window_blocks for span in spans])
        return replace(
            step, window_slots=windows[owners, blocks] * block_size + within, window_tables=windows
        )
    return _with_states(step, spans) if isinstance(spans[0].table, RecurrentTable) else step


def _padded(tables: Sequence["array[int]"]) -> NDArray[np.int32]:
    size = max(map(len, tables)) * tables[0].itemsize
    joined = bytearray().join([table.tobytes().ljust(size, b"\0") for table in tables])
    return np.frombuffer(joined, np.int32).reshape(len(tables), -1)


def _with_states(step: Step, spans: Sequence[Span]) -> Step:
    states: list[int] = []
    saved: list[int] = []
    node_entries = np.zeros((len(spans), max(1, *(span.nodes.stop for span in spans))), np.int32)
    for span, entries in zip(spans, node_entries, strict=True):
        table = cast(RecurrentTable, span.table)
        states.append(table.state)
        saved += table.take_in(len(span.tokens)) + [NONE] * len(span.nodes)
        entries[: span.nodes.stop] = table.node_entries(span.nodes.stop)
    return replace(
        step,
        states=np.array(states, np.int32),
        saved_states=np.array(saved, np.int32),
        node_entries=node_entries,
    )
