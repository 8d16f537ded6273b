"""Installs into clean environments outside the checkout. Only `make install-check` runs this."""

import os
import sys
import tomllib

import pytest

from support.checkpoints import SMOL_135M
from support.commands import ROOT, run
from support.servers import serving

PACKAGES = ("draftline", "draftline_engine", "draftline_kernels", "draftline_server")
# Those of requirements-dev.txt that the quick tests need.
TEST_TOOLS = [
    *("pytest", "pytest-timeout", "pytest-xdist", "hypothesis"),
    *("jsonschema", "openai", "psutil", "pyyaml", "rfc3339-validator", "scipy", "trustme"),
]
QUICK_TESTS = [
    *(
        f"tests/{folder}"
        for folder in ("kernels/cpu", "kernels/triton/test_small_kernels.py", "engine", "server")
    ),
    *(
        f"--ignore=tests/{name}.py"
        for name in ("engine/test_same_tokens", "engine/speculation/test_auto", "server/worker/test_ranks")
    ),
    "-k=not smollm2",
]

pytestmark = pytest.mark.timeout(1800)


def install(folder, *arguments, **options):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--no-compile", *arguments, cwd=folder, **options)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--sdist", "--wheel", "--outdir", folder, ROOT)
    return folder


@pytest.mark.parametrize("source", ["*.whl", "*.tar.gz", "git"])
def test_it_installs_and_serves(source, request, tmp_path):
    """The git URL installs the last commit."""
    what = f"git+file://{ROOT}" if source == "git" else next(request.getfixturevalue("built").glob(source))
    install(tmp_path, "--constraint", ROOT / "constraints.txt", what)
    (site,) = tmp_path.glob("lib/*/site-packages")
    assert all((site / package / "py.typed").exists() for package in PACKAGES)
    contract = "draftline/v1/inference.proto"
    assert (site / contract).read_text() == (ROOT / "protos" / contract).read_text()

    program = tmp_path / "bin/draftline"
    with serving(SMOL_135M, "--kv-blocks", 64, program=program) as server:
        assert server.wait_for("ready")["backend"].startswith("cpu")
        question = "What is the capital of France?"
        assert "Paris" in run(program, "generate", question, "--address", server.address, cwd=tmp_path)


def test_the_lowest_versions_pass_the_quick_tests(tmp_path):
    manifest = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = manifest["project"]
    needs = [*manifest["build-system"]["requires"], *project["dependencies"]]
    needs += project["optional-dependencies"]["tracing"]
    (lowest := tmp_path / "lowest.txt").write_text("\n".join(need.replace(">=", "==") for need in needs))
    # As variables they reach the build's own environment too.
    variables = os.environ | dict.fromkeys(["PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT"], str(lowest))
    install(tmp_path / "venv", f"{ROOT}[tracing]", *TEST_TOOLS, env=variables)
    print(run(tmp_path / "venv/bin/pytest", "-q", "--numprocesses=auto", *QUICK_TESTS, cwd=ROOT))
