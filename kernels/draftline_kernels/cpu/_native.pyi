from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from draftline_kernels.draw import Adjustment

_View: TypeAlias = tuple[int, int, bool]
_Floats: TypeAlias = NDArray[np.float32]
_Ints: TypeAlias = NDArray[np.int32]

def instruction_sets() -> list[str]: ...
def sample(
    logits: _Floats,
    draws: Sequence[tuple[int, int, float, int, float, float, Adjustment | None]],
    ranks: int,
    isa: str,
    threads: int,
) -> tuple[list[list[int]], list[list[float]]]: ...

class Matrix:
    outputs: int
    inputs: int
    def __init__(self, weights: NDArray[np.uint16], bits: int, isa: str, threads: int) -> None: ...

class Cache:
    heads: int
    key_width: int
    value_width: int
    def __init__(
        self, layers: int, heads: int, key_width: int, value_width: int, blocks: int, block_size: int
    ) -> None: ...
    def copy_slots(self, sources: Sequence[int], destinations: Sequence[int]) -> None: ...

class Program:
    def __init__(self, isa: str, cache: Cache) -> None: ...
    def embed(self, table: Matrix, y: _View) -> None: ...
    def linear(self, x: _View, weight: Matrix, bias: _Floats | None, y: _View) -> None: ...
    def rms_norm(self, x: _View, addend: _View | None, weight: _Floats, epsilon: float, y: _View) -> None: ...
    def gated_silu(self, x: _View, y: _View) -> None: ...
    def rotate_and_store(self, qkv: _View, layer: int, rotary: _Floats, y: _View) -> None: ...
    def attend(self, queries: _View, layer: int, scale: float, y: _View) -> None: ...
    def outputs(self, x: _View, y: _View) -> None: ...
    def run(
        self,
        token_ids: _Ints,
        positions: _Ints,
        slots: _Ints,
        visible: _Ints,
        masks: NDArray[np.uint64],
        row_starts: _Ints,
        lengths: _Ints,
        block_tables: _Ints,
        output_rows: _Ints,
        result: _View,
        threads: int,
    ) -> _Floats: ...
