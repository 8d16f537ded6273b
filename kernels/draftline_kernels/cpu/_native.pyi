from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from draftline_kernels.draw import Adjustment
from draftline_kernels.ops import Gating, Routing

_View: TypeAlias = tuple[int, int, bool]
_Floats: TypeAlias = NDArray[np.float32]
_Ints: TypeAlias = NDArray[np.int32]

def instruction_sets() -> list[str]: ...
def sample(
    logits: _Floats,
    draws: Sequence[tuple[int, int, float, int, float, float, Adjustment | None, NDArray[np.uint8] | None]],
    top_n: int,
    isa: str,
    threads: int,
) -> tuple[list[list[int]], list[list[float]]]: ...
def top_logits(logits: _Floats, top_n: int, isa: str, threads: int) -> tuple[list[int], list[float]]: ...

class Matrix:
    count: int
    outputs: int
    inputs: int
    def __init__(self, count: int, outputs: int, inputs: int, format: str, bits: int, group: int) -> None: ...
    def set(self, index: int, first: int, weights: NDArray[np.uint16], isa: str, threads: int) -> None: ...
    def set_fp8(
        self, index: int, first: int, codes: NDArray[np.uint8], scales: _Floats, threads: int
    ) -> None: ...
    def set_levels(
        self,
        index: int,
        first: int,
        levels: NDArray[np.uint8],
        scales: NDArray[np.uint16],
        zero_points: NDArray[np.uint16] | None,
        threads: int,
    ) -> None: ...

class KvCache:
    layers: int
    slot_width: int
    key_dim: int
    value_dim: int
    def __init__(
        self,
        layers: int,
        kv_heads: int,
        key_dim: int,
        value_dim: int,
        is_mla: bool,
        bits: int,
        window: int,
        blocks: int,
        block_size: int,
    ) -> None: ...
    def copy_slots(self, sources: Sequence[int], destinations: Sequence[int]) -> None: ...
    def read_block(self, block: int) -> NDArray[np.uint8]: ...
    def write_block(self, block: int, data: NDArray[np.uint8]) -> None: ...

class StateCache:
    value_width: int
    def __init__(
        self,
        isa: str,
        threads: int,
        layers: int,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        states: int,
        entries: int,
    ) -> None: ...
    def update(self, updates: Sequence[int]) -> None: ...
    def read_state(self, state: int) -> NDArray[np.uint8]: ...
    def write_state(self, state: int, data: NDArray[np.uint8]) -> None: ...

class Program:
    def __init__(
        self, isa: str, kv_cache: KvCache, window_cache: KvCache | None, states: StateCache | None
    ) -> None: ...
    def embed(self, table: Matrix, by_position: bool, y: _View) -> None: ...
    def linear(self, x: _View, weight: Matrix, bias: _Floats | None, y: _View) -> None: ...
    def rms_norm(self, x: _View, addend: _View | None, weight: _Floats, epsilon: float, y: _View) -> None: ...
    def rms_norm_heads(self, x: _View, weight: _Floats, head_dim: int, epsilon: float) -> None: ...
    def layer_norm(
        self, x: _View, addend: _View, weight: _Floats, bias: _Floats, epsilon: float, y: _View
    ) -> None: ...
    def route(
        self,
        scores: _View,
        bias: _Floats,
        routing: Routing,
        softmax: bool,
        scales: _Floats | None,
        weights: _View,
    ) -> None: ...
    def mix_experts(
        self,
        x: _View,
        weights: _View,
        gate_up: Matrix,
        down: Matrix,
        gating: Gating,
        gate_up_bias: _Floats | None,
        down_bias: _Floats | None,
        temporaries: tuple[_View, _View],
        y: _View,
    ) -> None: ...
    def gelu(self, x: _View, y: _View) -> None: ...
    def gated(self, x: _View, gating: Gating, y: _View) -> None: ...
    def add(self, x: _View, other: _View, y: _View) -> None: ...
    def scale(self, x: _View, factors: _Floats, y: _View) -> None: ...
    def sigmoid_gate(self, x: _View, gates: _View, y: _View) -> None: ...
    def delta_rule(
        self,
        x: _View,
        gates: _View,
        layer: int,
        convolution: _Floats,
        log_rates: _Floats,
        step_biases: _Floats,
        norm: _Floats,
        epsilon: float,
        y: _View,
    ) -> None: ...
    def softcap(self, x: _View, cap: float, y: _View) -> None: ...
    def take_columns(self, x: _View, order: _Floats, y: _View) -> None: ...
    def rotate_and_store(self, qkv: _View, layer: int, rope: _Floats, y: _View) -> None: ...
    def attend(self, queries: _View, layer: int, scale: float, sinks: _Floats | None, y: _View) -> None: ...
    def outputs(self, x: _View, y: _View) -> None: ...
    def columns(self, x: _View, start: int, y: _View) -> None: ...
    def join(self, first: _View, second: _View, heads: int, y: _View) -> None: ...
    def pause(self, x: _View, callback: Callable[[_Floats], object]) -> None: ...
    def run(
        self,
        token_ids: _Ints,
        positions: _Ints,
        slots: _Ints,
        prefix_lens: _Ints,
        masks: NDArray[np.uint64],
        row_starts: _Ints,
        lengths: _Ints,
        block_tables: _Ints,
        output_rows: _Ints,
        window_slots: _Ints,
        window_tables: _Ints,
        states: _Ints,
        saved_states: _Ints,
        node_entries: _Ints,
        result: _View,
        threads: int,
    ) -> _Floats: ...
    def release_working_memory(self) -> None: ...
