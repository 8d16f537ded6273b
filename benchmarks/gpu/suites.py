"""Runs test files in several processes at once, since nearly all their time goes into compiling kernels.

This file is also the plugin that keeps each process's share, so a GPU machine needs no pytest-xdist.
"""

import ctypes
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

FILES = {
    "kernels": ["test_small_kernels.py", "test_attention.py", "test_recurrent.py"],
    "families": ["test_logits.py"],
}
# The suite runs them all in the interpreter anyway, so a rehearsal takes a few.
REHEARSED = {"kernels": "copy or copies", "families": "Mistral or OLMo"}
MAX_PROCESSES = 12  # Each has its own CUDA context, of about 1 GB.
PR_SET_PDEATHSIG = 1


def run_side_by_side(stage: str, rehearse: bool) -> int:
    """Returns the worst exit status."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", __name__, "-m", ""]
    command += [f"tests/kernels/triton/{name}" for name in FILES[stage]]
    command += ["-k", REHEARSED[stage]] if rehearse else []
    shares = 2 if rehearse else min(MAX_PROCESSES, len(os.sched_getaffinity(0)))
    # Before 8.4, pytest looks for a plugin before it applies its own `pythonpath`.
    variables = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}

    def run(share: int) -> int:
        result = subprocess.run(
            [*command, f"--share={share}/{shares}"],
            env=variables,
            stdout=subprocess.PIPE,
            text=True,
        )
        print(result.stdout if result.returncode else result.stdout.splitlines()[-1])
        return abs(result.returncode)

    with ThreadPoolExecutor(shares) as threads:
        return max(threads.map(run, range(shares)))


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--share", help="I/N runs every Nth test, from the Ith on")


def pytest_configure() -> None:
    """A stage that runs out of time is killed, and its tests must not go on using the GPU."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    share, shares = map(int, config.getoption("share").split("/"))
    items[:] = items[share::shares]
