"""Runs a build of the C++ core for `remote_core`. It needs only NumPy, so qemu and sanitizers can run it."""

import importlib
import itertools
import pickle
import sys

import numpy as np

sys.path.insert(0, sys.argv[1])
core = importlib.import_module("_native")
objects, keys = {None: core}, itertools.count()


def send(*message):
    pickle.dump(message, sys.stdout.buffer)
    sys.stdout.buffer.flush()


def unpacked(value):
    if isinstance(value, tuple):
        return tuple(map(unpacked, value))
    if isinstance(value, np.ndarray):
        return value.copy()  # An allocation of just its size, whose end AddressSanitizer guards.
    if not isinstance(value, dict):
        return value
    if "object" in value:
        return objects[value["object"]]

    def visit(rows):
        send("visit", (value["function"], np.array(rows)))
        rows[:] = pickle.load(sys.stdin.buffer)

    return visit


def answer(owner, name, arguments):
    result = getattr(objects[owner], name)
    if arguments is None:
        return ("method", None) if callable(result) else ("value", result)
    result = result(*unpacked(arguments))
    if isinstance(result, core.Matrix | core.KvCache | core.StateCache | core.Program):
        objects[key := next(keys)] = result
        return "object", key
    return "value", result


while sys.stdin.buffer.peek():
    dropped, *question = pickle.load(sys.stdin.buffer)
    for key in dropped:
        del objects[key]
    try:
        send(*answer(*question))
    except Exception as error:
        send("error", error)
