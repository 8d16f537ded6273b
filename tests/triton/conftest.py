import numpy as np
import pytest
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


@pytest.fixture(autouse=True)
def rows_are_independent_in_a_dot(monkeypatch):
    """As on a GPU. NumPy's fp32 product rounds a row by where it stands, which fp64 sums hide."""

    def dot(self, a, b, sums, *_):
        product = np.matmul(a.data, b.data, dtype=np.float64)
        return TensorHandle((product + sums.data).astype(sums.data.dtype), sums.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)
