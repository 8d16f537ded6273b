"""Tile sizes and pipeline stages for each architecture. `make gpu-check ARGS="--only tune"` times others.

No entry has been timed yet. Each is the largest that compiles with no spill, and fits in shared memory.
"""

from functools import cache
from typing import NamedTuple

import triton


class Tile(NamedTuple):
    """Of a matrix product. With 64 outputs or more, all tiles use the same tensor core instructions."""

    rows: int
    outputs: int
    warps: int
    stages: int


class Tuning(NamedTuple):
    # With few rows a product waits for memory, so small tiles give more programs and more loads in flight.
    # With many, large tiles reuse each load more.
    few_rows: Tile = Tile(16, 64, 4, 8)
    some_rows: Tile = Tile(64, 64, 4, 5)
    many_rows: Tile = Tile(128, 128, 8, 3)
    max_registers: int | None = 255  # With no stated limit, ptxas may spill to stay within a lower one.
    # 64 fit in registers only if a matmul's operands stay in shared memory.
    attention_keys: int = 32
    attention_stages: int = 5
    # The queries of a tile times their value_dim, where that is over 128, as with MLA.
    wide_attention_sums: int = 16 * 512
    programs_per_multiprocessor: int = 4
    converts_fp8: bool = False  # In one instruction.


HOPPER = Tuning(
    max_registers=None,
    attention_keys=64,
    attention_stages=3,
    wide_attention_sums=32 * 512,
    converts_fp8=True,
)
BLACKWELL = HOPPER._replace(max_registers=255)
INTERPRETER = 0
# By compute capability.
TUNINGS = {
    INTERPRETER: HOPPER._replace(converts_fp8=False),
    89: Tuning(converts_fp8=True),
    90: HOPPER,
    100: BLACKWELL,
    103: BLACKWELL,
    120: Tuning(converts_fp8=True),
}


def current_tuning() -> Tuning:
    return TUNINGS.get(capability(), Tuning())


@cache
def capability() -> int:
    if triton.knobs.runtime.interpret:
        return INTERPRETER
    return int(triton.runtime.driver.active.get_current_target().arch)
