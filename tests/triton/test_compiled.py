"""Every kernel's real configurations, compiled for real GPUs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024}  # The most that one program can have.

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def reports():
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("tests", "benchmarks", "engine", "kernels"))
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": paths}
    processes = {
        capability: subprocess.Popen(
            [sys.executable, "-P", "-m", "support.cross_compile", str(capability)],
            env=environment,
            stdout=subprocess.PIPE,
        )
        for capability in SHARED_BYTES
    }
    return {capability: json.loads(process.communicate()[0]) for capability, process in processes.items()}


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_and_fits_with_no_spill(reports, capability):
    sources = "".join(file.read_text() for file in (ROOT / "kernels/draftline_kernels/triton").glob("*.py"))
    launched = set(re.findall(r"^ +(_[a-z_]+)\[.*\]\(", sources, re.MULTILINE))
    assert {entry["kernel"] for entry in reports[capability]} == launched
    assert [entry for entry in reports[capability] if entry["spilled"]] == []
    assert [entry for entry in reports[capability] if entry["shared"] > SHARED_BYTES[capability]] == []


def test_nothing_compiles_after_the_warm_up(reports):
    assert [entry for report in reports.values() for entry in report if entry["late"]] == []
