"""A tiny model through the whole engine, and through a server."""

import os
import re
import subprocess
import sys

import pytest
import torch

import gpu_check
from draftline_engine import LoadError
from draftline_kernels import create_backend
from draftline_kernels.triton import runner
from draftline_kernels.triton.backend import TritonBackend
from support.gpu import HAS_GPU, every_mode
from support.running import engine_for, random_tokens, request_for, run_plain, run_together
from support.servers import ANY_PORTS, context, draftline, ids, serving

ABSENT_FROM_GPU_MACHINES = ["gguf", "grpc_health", "llguidance", "msgspec", "pydantic", "starlette"]

interpreted = pytest.mark.skipif(HAS_GPU, reason="compares fp32 with fp32, and a GPU computes in bf16")


@interpreted
@every_mode
def test_speculation_on_and_off_give_the_references_tokens(tiny, tiny_drafter, deterministic):
    settings = [{"temperature": 0}, {"temperature": 0.8, "top_p": 0.9, "seed": 3, "repetition_penalty": 1.2}]
    requests = [
        request_for(random_tokens(6 + 13 * index), 5, ignore_eos=True, logprobs=1, **sampling)
        for index, sampling in enumerate(settings)
    ]
    engine = engine_for(
        tiny, draft_model=tiny_drafter, speculation="fixed:2", backend="triton", deterministic=deterministic
    )
    speculated, plain = run_together(engine, requests), [run_plain(engine, request) for request in requests]
    expected = run_together(engine_for(tiny, backend="reference"), requests)
    assert [o.ids for o in speculated] == [o.ids for o in plain] == [o.ids for o in expected]
    assert engine.stats().usage.accepted_tokens > 0
    if deterministic:
        assert [output.answer for output in speculated] == [output.answer for output in plain]


@interpreted
def test_a_server_streams_the_tokens_that_the_reference_does(tiny, tiny_drafter):
    sampling = {"temperature": 0.7, "seed": 1, "ignore_eos": True}
    expected = run_plain(engine_for(tiny, backend="reference"), request_for([5, 6, 7], 5, **sampling))
    with serving(tiny, "--backend", "triton", "--draft-model", tiny_drafter) as server:
        assert ids(server.stream(context(5, prompt_tokens=[5, 6, 7], **sampling))) == expected.ids
        assert server.wait_for("ready")["backend"].startswith("triton (interpreted")


def test_without_a_gpu_one_line_names_the_cause_and_the_remedy(tiny):
    hidden = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    result = draftline("serve", "--model", tiny, "--backend", "triton", *ANY_PORTS, env=hidden)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "needs an NVIDIA GPU" in line, "--backend cpu" in line) == (1, True, True)


def test_auto_chooses_triton_only_when_there_is_cuda(monkeypatch):
    for has_cuda, name in [(True, "triton"), (False, "cpu")]:
        monkeypatch.setattr(torch.cuda, "is_available", lambda has_cuda=has_cuda: has_cuda)
        assert create_backend("auto").name == name


def test_a_model_that_is_too_large_gets_one_line(tiny, monkeypatch):
    def exhaust(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate")

    monkeypatch.setattr(runner, "TritonOps", exhaust)
    with pytest.raises(LoadError, match=r"^the GPU ran out of memory while loading: lower --kv-blocks.*$"):
        engine_for(tiny, backend="triton")
    monkeypatch.setattr(TritonBackend, "free_memory", lambda _: 2**20)
    with pytest.raises(LoadError, match=r"^the weights .* is free on triton .*: choose a smaller model.*$"):
        engine_for(tiny, backend="triton")


@pytest.mark.long
@pytest.mark.rehearsal
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("part", "results"), [("tests", 0), ("checks", 0), ("figures", 20), ("tune", 6)])
def test_the_gpu_check_rehearses(tmp_path, part, results):
    for package in ABSENT_FROM_GPU_MACHINES:
        (tmp_path / f"{package}.py").write_text("raise ModuleNotFoundError(__name__)")
    result = subprocess.run(
        [sys.executable, gpu_check.__file__, "--rehearse", "--only", part],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.findall(r"^(\S+) +passed$", result.stdout, re.MULTILINE) == gpu_check.PARTS[part]
    assert len(re.findall(" at least | at most | best for ", result.stdout)) == results
