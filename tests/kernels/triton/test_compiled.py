"""Every kernel's real configurations, compiled for real GPUs."""

import json
import os
import re
import subprocess
import sys

import pytest

from support.commands import ROOT

# The most that one program can have. sm_80 stands for sm_86 and sm_89 too, which have less than it.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}
REHEARSED = [(90, "all"), (80, "largest"), (100, "largest")]
RUNS = [(90, "fewest"), *(pytest.param(*run, marks=pytest.mark.rehearsal) for run in REHEARSED)]


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("capability", "scope"), RUNS)
def test_every_kernel_compiles_while_warming_up_and_fits_with_no_spill(capability, scope):
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("tests", "benchmarks", "engine", "kernels"))
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": paths}
    command = [sys.executable, "-P", "-m", "support.cross_compile", str(capability), scope]
    report = json.loads(subprocess.check_output(command, env=environment))

    sources = "".join(file.read_text() for file in (ROOT / "kernels/draftline_kernels/triton").glob("*.py"))
    launched = set(re.findall(r"^ +(_[a-z_]+)\[.*\]\(", sources, re.MULTILINE))
    assert {entry["kernel"] for entry in report} == launched
    assert [entry for entry in report if entry["spilled"]] == []
    assert [entry for entry in report if entry["shared"] > SHARED_BYTES[capability]] == []
    assert [entry for entry in report if entry["late"]] == []
    products = [entry for entry in report if entry["kernel"] == "_matmul"]
    assert [entry for entry in products if entry["waiting loads"] or entry["prefetches"] < 2] == []
