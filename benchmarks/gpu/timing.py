"""Times work on the device, and prints a figure beside its aim. A missed aim is no failure."""

import time
from collections.abc import Callable

import torch

from gpu.models import Scale


def seconds_of(work: Callable[[], object], scale: Scale) -> float:
    """The mean of several runs, after one to warm up."""
    for repeats in (1, scale.repeats):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
    return (time.perf_counter() - start) / scale.repeats


def bandwidth(device: torch.device, scale: Scale) -> float:
    values = torch.ones(scale.context**2 * 32, device=device)
    bytes_a_second = values.nbytes / seconds_of(values.sum, scale)
    print(f"  reading memory: {bytes_a_second / 1e9:.0f} GB/s")
    return bytes_a_second


def show(name: str, seconds: float, ratio: float, least: float = 0, most: float = 0) -> None:
    aim, is_met = (f"at least {least}", ratio >= least) if least else (f"at most {most}", ratio <= most)
    verdict = f"{aim:14}{'met' if is_met else 'missed'}" if least or most else ""
    print(f"  {name:62}{1000 * seconds:9.3f} ms {ratio:6.2f}  {verdict}")
