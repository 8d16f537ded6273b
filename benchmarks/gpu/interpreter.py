"""Changes to Triton's interpreter, for the checks that run without a GPU."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np
from triton.language import core
from triton.runtime import interpreter

_patched_modules: set[str] = set()
_samples: dict[str, Any] = {}  # The attributes of a tensor, by the name of its type.
_original_set_up = core.tensor.__init__


def adjust_interpreter() -> None:
    interpreter.InterpreterBuilder.create_dot = _dot
    interpreter.InterpretedFunction.__call__ = _call
    # Outside debug mode it works out whether each integer sum overflows, and then drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    # It spends a third of its time on working out the same few types again.
    interpreter._get_np_dtype = _remembered(interpreter._get_np_dtype, lambda kind: kind.scalar.name)
    core.block_type.with_element_ty = _remembered(
        core.block_type.with_element_ty, lambda a, b: (a.name, b.name)
    )
    core.tensor.__init__ = _set_up_tensor


def _remembered(function: Callable[..., Any], key_of: Callable[..., Hashable]) -> Callable[..., Any]:
    known = {}

    def call(*arguments: Any) -> Any:
        if (key := key_of(*arguments)) not in known:
            known[key] = function(*arguments)
        return known[key]

    return call


def _set_up_tensor(tensor: Any, handle: Any, kind: Any) -> None:
    if kind.name not in _samples:
        _original_set_up(tensor, None, kind)
        _samples[kind.name] = dict(vars(tensor))
    vars(tensor).update(_samples[kind.name], handle=handle)


def _dot(_builder: Any, a: Any, b: Any, sums: Any, *_: Any) -> Any:
    """Rows are independent, as on a GPU. NumPy's fp32 product rounds a row by where it stands."""
    product = np.matmul(a.data, b.data, dtype=np.float64)
    return interpreter.TensorHandle((product + sums.data).astype(sums.data.dtype), sums.dtype.scalar)


def _call(function: Any, *arguments: Any, **keywords: Any) -> Any:
    """The original patches the whole language again at each call, which takes 40% of the time."""
    if (module := function.fn.__module__) not in _patched_modules:
        interpreter._patch_lang(function.fn)
        _patched_modules.add(module)
    return function.rewrite()(*arguments, **keywords)
