"""The C++ core checks every size and index. `make native-check` runs this under the sanitizers too."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from draftline_kernels import Routing
from draftline_kernels.cpu import _native
from draftline_kernels.ops import GEGLU

REFUSALS = (ValueError, TypeError)
ABSURD = [-(2**63), -(2**31), -1, 2**31 - 1, 2**63 - 1]
STEP = {
    "token_ids": [3, 4],
    "positions": [0, 1],
    "slots": [16, 17],
    "visible": [1, 1],
    "masks": np.array([0, 1], np.uint64),
    "row_starts": [0, 2],
    "lengths": [2],
    "block_tables": [[1]],
    "output_rows": [1],
    "window_slots": [0, 1],
    "window_tables": [[0]],
    "states": [1],
    "saved_states": [0, -1],
    "node_entries": [[2]],
}


def floats(*size):
    return np.ones(size, np.float32)


def rows(buffer, width):
    return buffer, width, False


def calls():
    """Each operation with arguments that it takes."""
    matrix, gate_up, down = (
        _native.Matrix(*size, "rotated levels", 8, 128) for size in [(1, 20, 12), (4, 6, 12), (4, 12, 3)]
    )
    x, other, y = (rows(buffer, 12) for buffer in range(3))
    return {
        "embed": (matrix, False, y),
        "linear": (x, matrix, floats(20), rows(2, 20)),
        "rms_norm": (x, other, floats(12), 0.1, y),
        "rms_norm_heads": (x, floats(12), 6, 0.1),
        "layer_norm": (x, other, floats(12), floats(12), 0.1, y),
        "route": (rows(0, 4), floats(4), Routing(1, 2, 1, True, 1.0, 1), True, floats(4), rows(2, 5)),
        "mix_experts": (
            x,
            rows(1, 4),
            gate_up,
            down,
            GEGLU,
            floats(24),
            floats(48),
            (rows(3, 12), rows(4, 12)),
            y,
        ),
        "gelu": (x, y),
        "gated": (x, GEGLU, rows(2, 6)),
        "add": (x, other, y),
        "scale": (x, floats(12), y),
        "softcap": (x, 2.0, y),
        "take_columns": (x, 11 * floats(12), y),
        "rotate_and_store": (rows(0, 24), 0, floats(2, 2, 3), y),
        "attend": (x, 1, 0.5, floats(2), y),
        "sigmoid_gate": (x, other, y),
        "delta_rule": (
            rows(0, 18),
            rows(1, 4),
            1,
            floats(4, 12),
            floats(2),
            floats(2),
            floats(3),
            0.1,
            rows(2, 6),
        ),
        "outputs": (x, (2, 12, True)),
        "columns": (x, 2, rows(2, 10)),
        "join": (x, other, 2, rows(2, 24)),
    }


def variations(value):
    """The value with one number or one length changed, and whether that number is absurd."""
    if type(value) is int:
        yield from ((number, number in ABSURD) for number in [*ABSURD, 0, value - 1, value + 1, 40 * value])
    elif isinstance(value, np.ndarray):
        yield from ((np.delete(value, 0, axis), False) for axis in range(value.ndim))
    elif isinstance(value, tuple):
        for index, part in enumerate(value):
            for changed, is_absurd in variations(part):
                yield (*value[:index], changed, *value[index + 1 :]), is_absurd


def assert_checked(call, arguments):
    """What is not refused must run, which a crash or a sanitizer would object to."""
    call(*arguments)
    for changed, is_absurd in variations(arguments):
        with pytest.raises(REFUSALS) if is_absurd else suppress(*REFUSALS):
            call(*changed)


def run(program, step=STEP, result=(9, 5, False), threads=2):
    program.embed(_native.Matrix(1, 5, 5, "bf16", 16, 0), False, (9, 5, False))
    return program.run(
        *(np.asarray(v, getattr(v, "dtype", np.int32)) for v in step.values()), result, threads
    )


def new_states(*sizes):
    return _native.StateCache(_native.instruction_sets()[0], 2, *sizes or (2, 1, 2, 3, 3, 2, 3))


def new_program():
    caches = (_native.KvCache(1, 1, 6, 6, False, 16, window, 2, 16) for window in (0, 1))
    return _native.Program(_native.instruction_sets()[0], *caches, new_states())


@pytest.mark.parametrize("name", calls())
def test_an_operation(name):
    def record_and_run(*arguments):
        getattr(program := new_program(), name)(*arguments)
        run(program)

    assert_checked(record_and_run, calls()[name])


def test_a_run():
    assert_checked(lambda result, threads: run(new_program(), STEP, result, threads), ((9, 5, False), 2))


@pytest.mark.parametrize(
    ("field", "value", "complaint"),
    [
        ("token_ids", [3, 5], "vocabulary"),
        ("token_ids", [-1, 3], "vocabulary"),
        ("positions", [0, -1], "position"),
        ("positions", [0], "number of rows"),
        ("slots", [16, 32], "slot"),
        ("visible", [1, 2], "length"),
        ("visible", [0, 1], "see something"),
        ("masks", np.array([0, 2**63], np.uint64), "length"),
        ("lengths", [17], "shorter"),
        ("block_tables", [[2]], "block"),
        ("block_tables", [[1], [1]], "one block table"),
        ("window_slots", [], "number of rows"),
        ("window_tables", [[2]], "block"),
        ("states", [2], "no such state"),
        ("states", [], "needs a state"),
        ("saved_states", [-2, 0], "no such state"),
        ("node_entries", [[3]], "no such log entry"),
        ("node_entries", [[]], "no log entry"),
        ("output_rows", [2], "output row"),
        ("row_starts", [0, 3], "row_starts"),
    ],
)
def test_a_bad_step_is_refused(field, value, complaint):
    with pytest.raises(ValueError, match=complaint):
        run(new_program(), STEP | {field: value})


def test_sizes_whose_product_overflows_are_refused():
    for size in (2**31, 2**62, -(2**63), 0):
        with pytest.raises(ValueError, match="sizes"):
            _native.Matrix(size, size, 32, "bf16", 16, 0)
        with pytest.raises(ValueError, match="sizes"):
            _native.KvCache(1, 1, 16, 16, False, 16, 0, size, size)
        with pytest.raises(ValueError, match="sizes"):
            new_states(1, 1, 1, size, size, 1, 1)


def test_filling_and_copying():
    plain, narrow = (
        _native.Matrix(1, 3, 32, "levels and subscales", 4, 128),
        _native.Matrix(1, 3, 32, "fp8", 8, 32),
    )
    assert_checked(plain.set, (0, 0, np.ones((3, 32), np.uint16), "portable", 2))
    assert_checked(narrow.set_fp8, (0, 0, np.ones((3, 32), np.uint8), floats(3, 1), 2))
    imported, halves = _native.Matrix(1, 3, 40, "levels and zeros", 4, 32), np.ones((3, 2), np.uint16)
    assert_checked(imported.set_levels, (0, 0, np.ones((3, 40), np.uint8), halves, halves, 2))
    cache = _native.KvCache(1, 1, 6, 6, False, 16, 0, 2, 16)
    assert_checked(cache.copy_slots, ((0, 31), (31, 0)))
    assert_checked(cache.read_block, (1,))
    assert_checked(cache.write_block, (1, cache.read_block(0)))


def test_updating_and_copying_states():
    states = new_states()
    assert_checked(
        lambda source, destination, entry: states.update([source - 1, destination, entry - 1]), (1, 1, 3)
    )
    assert_checked(states.read_state, (1,))
    assert_checked(states.write_state, (1, states.read_state(0)))


def test_sampling():
    def sample(logits, adjustment, allowed, ranks, threads):
        draw = (1, 0, 1.0, 3, 0.9, 0.1, adjustment, allowed)
        _native.sample(logits, [draw] * 2, ranks, "portable", threads)

    adjustment = np.array([8], np.int32), floats(1), floats(1)
    assert_checked(sample, (floats(2, 9), adjustment, np.ones(2, np.uint8), 3, 2))


def test_bf16_dot_products_are_the_default_except_on_intel():
    sets, is_intel = _native.instruction_sets(), "GenuineIntel" in Path("/proc/cpuinfo").read_text()
    assert (sets[0] == "avx512_bf16") == ("avx512_bf16" in sets and not is_intel)
