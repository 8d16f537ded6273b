"""Backends by name."""

from draftline_kernels.backend import Backend, BackendError
from draftline_kernels.host import usable_cores

BACKENDS = ("auto", "cpu", "reference")


def create_backend(name: str = "auto", threads: int | None = None, isa: str = "auto") -> Backend:
    """The named backend. `threads` also sizes PyTorch's pool, which is the same pool."""
    import torch

    if name not in BACKENDS:
        raise BackendError(f"there is no backend {name!r}: choose from {', '.join(BACKENDS)}")
    threads = threads or usable_cores()
    torch.set_num_threads(threads)

    if name == "reference":
        from draftline_kernels.reference.backend import ReferenceBackend

        return ReferenceBackend()
    try:
        from draftline_kernels.cpu.backend import CpuBackend
    except ImportError as error:
        raise BackendError(
            f"the cpu backend's C++ core did not load ({error}): "
            "run `make install`, or pass --backend reference"
        ) from error
    return CpuBackend(threads, isa)
