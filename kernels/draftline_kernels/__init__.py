"""The operations that models are written against, and the backends that run them.

Importing this package loads neither PyTorch nor a backend: `create_backend` does.
"""

from draftline_kernels.backend import Backend, BackendError, Cache, CacheLayout, Matrix, Ops, Precision, Rows
from draftline_kernels.draw import Adjustment, Draw, Ranking
from draftline_kernels.registry import BACKENDS, create_backend
from draftline_kernels.step import MASK_BITS, Step

__all__ = [
    "BACKENDS",
    "MASK_BITS",
    "Adjustment",
    "Backend",
    "BackendError",
    "Cache",
    "CacheLayout",
    "Draw",
    "Matrix",
    "Ops",
    "Precision",
    "Ranking",
    "Rows",
    "Step",
    "create_backend",
]
