"""Recurrent layers. A program holds one value head's state in registers, and takes a request's rows in order.

So a token's bits never depend on the batch, with or without `--deterministic`.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from draftline_kernels import recurrent
from draftline_kernels.block_bytes import BlockBytes
from draftline_kernels.recurrent import DeltaWeights, StateLayout
from draftline_kernels.step import MASK_BITS, Step
from draftline_kernels.triton.transfers import staged, upload

WARPS = 8
NONE = tl.constexpr(recurrent.NONE)
NORM_EPSILON = tl.constexpr(recurrent.NORM_EPSILON)

# `StateInputs` is one array of 64-bit words: a record for each row, and then the requests' node entries.
# Record `i` has these fields of request `i`...
FIRST_ROW, END_ROW, STATE, NODES = map(tl.constexpr, range(4))
# ...and these of row `i`. The last two are the states that are written after it.
ANCESTORS, ENTRY, STORED, SAVED = map(tl.constexpr, range(4, 8))
RECORD = tl.constexpr(8)


class TritonStates:
    def __init__(self, layout: StateLayout, states: int, entries: int, device: torch.device) -> None:
        self.layout = layout
        heads = layout.layers * layout.value_heads
        # Zeros, so that the padding of a state that is saved to disk holds nothing of other tensors.
        self.states = torch.zeros(states, heads, layout.state_size, device=device)
        self.entries = torch.empty(entries, heads, layout.entry_size, device=device)
        self.sizes = {
            "ALL_HEADS": heads,
            "KEY_DIM": layout.key_dim,
            "VALUE_DIM": layout.value_dim,
            "PADDED_DIM": triton.next_power_of_2(max(layout.key_dim, layout.value_dim)),
            "STATE_SIZE": layout.state_size,
            "ENTRY_SIZE": layout.entry_size,
        }
        self._bytes = BlockBytes([self.states[None]], block_size=1)

    def update(self, updates: Sequence[int]) -> None:
        triples = upload(np.array(updates), self.states.device)
        _update_states[(self.states.shape[1],)](
            self.states, self.entries, triples, len(updates), **self.sizes, num_warps=WARPS
        )

    def read_state(self, state: int) -> NDArray[np.uint8]:
        return self._bytes.read(state)

    def write_state(self, state: int, data: NDArray[np.uint8]) -> None:
        self._bytes.write(state, data)


class StateInputs:
    """A step of at most `rows` rows, at a fixed address. A padding request has no rows."""

    def __init__(self, cache: TritonStates, rows: int) -> None:
        self.cache = cache
        self._rows = rows
        self._words = cache.states.new_empty(rows * (RECORD.value + MASK_BITS), dtype=torch.int64)

    def load(self, step: Step | None) -> None:
        records = np.zeros((self._rows, RECORD.value), np.int64)
        if step:
            self._fill(records, step)
        words = np.concatenate([records.ravel(), step.node_entries.ravel()]) if step else records.ravel()
        self._words[: len(words)].copy_(staged(words, self._words.device), non_blocking=True)

    def delta_rule(self, x: Tensor, gates: Tensor, layer: int, weights: DeltaWeights) -> Tensor:
        cache, layout = self.cache, self.cache.layout
        y = x.new_empty(len(x), layout.value_heads * layout.value_dim)
        # A step has no more requests than rows, or than there are states.
        _delta_rule[layout.value_heads, min(len(x), len(cache.states))](
            x,
            gates,
            y,
            *weights,
            self._words,
            cache.states[:, layer * layout.value_heads :],
            cache.entries[:, layer * layout.value_heads :],
            KEY_HEADS=layout.key_heads,
            VALUE_HEADS=layout.value_heads,
            **cache.sizes,
            num_warps=WARPS,
        )
        return y

    @staticmethod
    def _fill(records: NDArray[np.int64], step: Step) -> None:
        requests, width = step.node_entries.shape
        nodes = records.size + width * np.arange(requests)
        records[:requests, :4] = np.stack([step.row_starts[:-1], step.row_starts[1:], step.states, nodes], 1)

        owners, is_node = np.repeat(np.arange(requests), np.diff(step.row_starts)), step.masks != 0
        own_node = np.array([max(0, mask.bit_length() - 1) for mask in step.masks.tolist()], np.uint64)
        ancestors = step.masks & ~(np.uint64(1) << own_node)
        entries = np.where(is_node, step.node_entries[owners, own_node], recurrent.NONE)
        is_last = ~is_node & np.append(is_node[1:] | (owners[1:] != owners[:-1]), True)
        stored = np.where(is_last, step.states[owners], recurrent.NONE)
        records[: len(owners), 4:] = np.stack(
            [ancestors.view(np.int64), entries, stored, step.saved_states], 1
        )


@triton.jit
def _places(KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, PADDED_DIM: tl.constexpr) -> tl.tuple:
    """Where the matrix's cells lie, and the convolution's channels, each with a mask of the real ones.

    The channels are [4, PADDED_DIM]: the query, the key, the value, and padding.
    """
    elements, parts = tl.arange(0, PADDED_DIM), tl.arange(0, 4)[:, None]
    is_cell = (elements[:, None] < KEY_DIM) & (elements[None, :] < VALUE_DIM)
    is_channel = elements[None, :] < tl.where(parts < 2, KEY_DIM, tl.where(parts == 2, VALUE_DIM, 0))
    return (
        elements[:, None] * VALUE_DIM + elements[None, :],
        is_cell,
        parts * KEY_DIM + elements[None, :],
        is_channel,
    )


@triton.jit
def _load_state(
    state_ptr: tl.tensor,
    is_set: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> tl.tuple:
    cells, is_cell, channels, is_channel = _places(KEY_DIM, VALUE_DIM, PADDED_DIM)
    window, size = state_ptr + KEY_DIM * VALUE_DIM + channels, 2 * KEY_DIM + VALUE_DIM
    return (
        tl.load(state_ptr + cells, is_cell & is_set, 0.0),
        tl.load(window, is_channel & is_set, 0.0),
        tl.load(window + size, is_channel & is_set, 0.0),
        tl.load(window + 2 * size, is_channel & is_set, 0.0),
    )


@triton.jit
def _store_state(
    state_ptr: tl.tensor,
    state: tl.tuple,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    cells, is_cell, channels, is_channel = _places(KEY_DIM, VALUE_DIM, PADDED_DIM)
    window, size = state_ptr + KEY_DIM * VALUE_DIM + channels, 2 * KEY_DIM + VALUE_DIM
    tl.debug_barrier()  # Other threads may have yet to load what this overwrites, or may load it next.
    tl.store(state_ptr + cells, state[0], is_cell)
    for tap in tl.static_range(3):
        tl.store(window + tap * size, state[1 + tap], is_channel)
    tl.debug_barrier()


@triton.jit
def _updated(
    state: tl.tuple, inputs: tl.tensor, key: tl.tensor, delta: tl.tensor, decay: tl.tensor
) -> tl.tuple:
    # An explicit fma, or the compiler might fuse another product in each kernel.
    return tl.fma(*tl.broadcast(key[:, None], delta[None, :]), decay * state[0]), state[2], state[3], inputs


@triton.jit
def _replayed(
    state: tl.tuple,
    entry_ptr: tl.tensor,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> tl.tuple:
    _, _, channels, is_channel = _places(KEY_DIM, VALUE_DIM, PADDED_DIM)
    elements, key_ptr = tl.arange(0, PADDED_DIM), entry_ptr + 2 * KEY_DIM + VALUE_DIM
    return _updated(
        state,
        tl.load(entry_ptr + channels, is_channel, 0.0),
        tl.load(key_ptr + elements, elements < KEY_DIM, 0.0),
        tl.load(key_ptr + KEY_DIM + elements, elements < VALUE_DIM, 0.0),
        tl.load(key_ptr + KEY_DIM + VALUE_DIM),
    )


@triton.jit(do_not_specialize=["count"])
def _update_states(
    states_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    triples_ptr: tl.tensor,
    count: tl.tensor,
    ALL_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    ENTRY_SIZE: tl.constexpr,
) -> None:
    """One head goes through all the updates, since a later one may read what an earlier one wrote."""
    head = tl.program_id(0)
    for first in range(0, count, 3):
        triple = triples_ptr + first
        source, destination, entry = tl.load(triple), tl.load(triple + 1), tl.load(triple + 2)
        source_ptr = states_ptr + (source * ALL_HEADS + head) * STATE_SIZE
        state = _load_state(source_ptr, source != NONE, KEY_DIM, VALUE_DIM, PADDED_DIM)
        if entry != NONE:
            entry_ptr = entries_ptr + (entry * ALL_HEADS + head) * ENTRY_SIZE
            state = _replayed(state, entry_ptr, KEY_DIM, VALUE_DIM, PADDED_DIM)
        destination_ptr = states_ptr + (destination * ALL_HEADS + head) * STATE_SIZE
        _store_state(destination_ptr, state, KEY_DIM, VALUE_DIM, PADDED_DIM)


@triton.jit
def _part(channels: tl.tensor, part: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, 4)[:, None] == part, channels, 0.0), 0)


@triton.jit
def _delta_rule(
    x_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    y_ptr: tl.tensor,
    convolution_ptr: tl.tensor,
    log_rates_ptr: tl.tensor,
    step_biases_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    epsilon: tl.tensor,
    words_ptr: tl.tensor,
    states_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    ENTRY_SIZE: tl.constexpr,
) -> None:
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = VALUE_HEADS * VALUE_DIM
    head, request = tl.program_id(0), words_ptr + tl.program_id(1) * RECORD
    first_row, end_row = tl.load(request + FIRST_ROW), tl.load(request + END_ROW)
    states_ptr, entries_ptr = states_ptr + head * STATE_SIZE, entries_ptr + head * ENTRY_SIZE
    own_ptr = states_ptr + tl.load(request + STATE) * ALL_HEADS * STATE_SIZE

    _, _, channels, is_channel = _places(KEY_DIM, VALUE_DIM, PADDED_DIM)
    elements, parts = tl.arange(0, PADDED_DIM), tl.arange(0, 4)[:, None]
    is_value, key_head = elements < VALUE_DIM, head // (VALUE_HEADS // KEY_HEADS)
    columns = parts * KEYS + tl.where(parts < 2, key_head * KEY_DIM, head * VALUE_DIM) + elements[None, :]
    rate, step_bias = tl.exp(tl.load(log_rates_ptr + head)), tl.load(step_biases_ptr + head)

    state = _load_state(own_ptr, first_row < end_row, KEY_DIM, VALUE_DIM, PADDED_DIM)
    applied = tl.zeros([], tl.int64)  # The nodes whose updates `state` has had.
    for row in range(first_row, end_row):
        record = words_ptr + row * RECORD
        ancestors = tl.load(record + ANCESTORS)
        if applied & ~ancestors != 0:
            state = _load_state(own_ptr, True, KEY_DIM, VALUE_DIM, PADDED_DIM)
            applied = tl.zeros([], tl.int64)
        missing, node_ptr, applied = ancestors ^ applied, words_ptr + tl.load(request + NODES), ancestors
        while missing != 0:
            if missing & 1 != 0:
                ancestor_ptr = entries_ptr + tl.load(node_ptr) * ALL_HEADS * ENTRY_SIZE
                state = _replayed(state, ancestor_ptr, KEY_DIM, VALUE_DIM, PADDED_DIM)
            missing, node_ptr = missing >> 1, node_ptr + 1

        row_ptr = x_ptr + row * 2 * (KEYS + VALUES)
        inputs = tl.load(row_ptr + columns, is_channel, 0.0).to(tl.float32)
        mixed = inputs * tl.load(convolution_ptr + 3 * (2 * KEYS + VALUES) + columns, is_channel, 0.0)
        for tap in tl.static_range(3):
            mixed += state[1 + tap] * tl.load(
                convolution_ptr + tap * (2 * KEYS + VALUES) + columns, is_channel, 0.0
            )
        mixed *= tl.sigmoid(mixed)
        query, key = _part(mixed, 0), _part(mixed, 1)
        query *= tl.rsqrt(tl.sum(query * query) + NORM_EPSILON) * KEY_DIM**-0.5
        key *= tl.rsqrt(tl.sum(key * key) + NORM_EPSILON)

        gate_ptr = gates_ptr + row * 2 * VALUE_HEADS + head
        decay = tl.exp(-rate * _softplus(tl.load(gate_ptr + VALUE_HEADS).to(tl.float32) + step_bias))
        beta = tl.sigmoid(tl.load(gate_ptr).to(tl.float32))
        delta = beta * (_part(mixed, 2) - decay * tl.sum(key[:, None] * state[0], 0))
        result = decay * tl.sum(query[:, None] * state[0], 0) + tl.sum(query * key) * delta
        result *= tl.rsqrt(tl.sum(result * result) / VALUE_DIM + epsilon)
        z = tl.load(row_ptr + 2 * KEYS + VALUES + head * VALUE_DIM + elements, is_value, 0.0).to(tl.float32)
        result *= tl.load(norm_ptr + elements, is_value, 0.0) * z * tl.sigmoid(z)
        tl.store(y_ptr + row * VALUES + head * VALUE_DIM + elements, result, is_value)

        entry = tl.load(record + ENTRY)
        if entry != NONE:
            entry_ptr = entries_ptr + entry * ALL_HEADS * ENTRY_SIZE
            key_ptr = entry_ptr + 2 * KEY_DIM + VALUE_DIM
            tl.store(entry_ptr + channels, inputs, is_channel)
            tl.store(key_ptr + elements, key, elements < KEY_DIM)
            tl.store(key_ptr + KEY_DIM + elements, delta, is_value)
            tl.store(key_ptr + KEY_DIM + VALUE_DIM, decay)
            tl.debug_barrier()  # Other threads load it for the node's children.
        else:
            state = _updated(state, inputs, key, delta, decay)
            for field in tl.static_range(STORED, SAVED + 1):
                index = tl.load(record + field)
                if index != NONE:
                    copy_ptr = states_ptr + index * ALL_HEADS * STATE_SIZE
                    _store_state(copy_ptr, state, KEY_DIM, VALUE_DIM, PADDED_DIM)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # A slow head's step is far below 1, where `1 + small` would round most of it away.
    return tl.where(x > 0, x, 0.0) + tl.where(
        small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small)
    )
