"""Changes to Triton's interpreter, for the checks that run without a GPU."""

from dataclasses import replace
from typing import Any

import numpy as np
from triton.runtime import interpreter

_patched_modules: set[str] = set()


def adjust_interpreter() -> None:
    interpreter.InterpreterBuilder.create_dot = _dot
    interpreter.InterpretedFunction.__call__ = _call
    # Outside debug mode it works out whether each integer sum overflows, and then drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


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
