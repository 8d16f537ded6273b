"""Builds the forward batch: one row for each token of a prefill chunk, a decode or a tree."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np

from draftline_engine.kv_cache.block_table import BlockTable
from draftline_engine.kv_cache.recurrent_table import RecurrentTable
from draftline_engine.kv_cache.windowed_table import WindowedTable
from draftline_engine.runner.work import Work
from draftline_engine.tree import Tree
from draftline_kernels import Step
from draftline_kernels.recurrent import NONE


@dataclass(frozen=True, slots=True)
class Span:
    """One request's rows: committed tokens that follow its table's, then a tree's nodes.

    The nodes yield logits. A prefill chunk has no tree, and a plain decode has only a root.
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


def build_step(spans: Sequence[Span]) -> Step:
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    prefix_lens: list[int] = []
    masks: list[int] = []
    output_rows: list[int] = []
    row_starts = [0]
    block_tables = np.zeros((len(spans), max(len(span.table.blocks) for span in spans)), np.int32)

    for span, block_table in zip(spans, block_tables, strict=True):
        start, root = span.table.num_computed_tokens, span.root_offset
        position_offset = span.table.position_offset
        token_ids += span.tokens
        positions += range(position_offset + start, position_offset + root)
        slots += map(span.table.slot, range(start, root))
        prefix_lens += range(start + 1, root + 1)
        masks += [0] * len(span.tokens)
        output_rows += range(len(token_ids) - span.scored, len(token_ids))
        if span.tree:
            output_rows += range(len(token_ids), len(token_ids) + len(span.nodes))
            token_ids += span.tree.tokens[span.first_node :]
            positions += (position_offset + root + span.tree.depths[node] for node in span.nodes)
            slots += (span.table.slot(root + node) for node in span.nodes)
            prefix_lens += [root] * len(span.nodes)
            masks += span.tree.masks[span.first_node :]
        row_starts.append(len(token_ids))
        block_table[: len(span.table.blocks)] = span.table.blocks

    step = Step(
        token_ids=np.array(token_ids, np.int32),
        positions=np.array(positions, np.int32),
        slots=np.array(slots, np.int32),
        visible=np.array(prefix_lens, np.int32),
        masks=np.array(masks, np.uint64),
        row_starts=np.array(row_starts, np.int32),
        lengths=np.array([span.end for span in spans], np.int32),
        block_tables=block_tables,
        output_rows=np.array(output_rows, np.int32),
    )
    if isinstance(spans[0].table, RecurrentTable):
        return _with_states(step, spans)
    return _with_windows(step, spans) if isinstance(spans[0].table, WindowedTable) else step


def _with_windows(step: Step, spans: Sequence[Span]) -> Step:
    slots: list[int] = []
    block_tables = np.zeros_like(step.block_tables)
    for span, block_table in zip(spans, block_tables, strict=True):
        table, root = cast(WindowedTable, span.table), span.root_offset
        slots += map(table.window_slot, range(table.num_computed_tokens, root))
        slots += (table.window_slot(root + node) for node in span.nodes)
        block_table[table.first_held : len(table.blocks)] = table.window_blocks[table.first_held :]
    return replace(step, window_slots=np.array(slots, np.int32), window_tables=block_tables)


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
