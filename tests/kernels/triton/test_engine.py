"""A tiny model through the whole engine, and through a server."""

import subprocess
import sys

import pytest
import torch

from draftline_engine import LoadError
from draftline_kernels import create_backend
from draftline_kernels.triton import backend, runner
from draftline_kernels.triton.backend import TritonBackend
from support.architectures import SMALL
from support.checkpoints import write_model
from support.commands import ROOT
from support.gpu import HAS_GPU, every_mode
from support.oracle import assert_as_close_as_bf16
from support.running import engine_for, random_tokens, request_for, run_plain, run_together
from support.servers import ANY_PORTS, context, draftline, ids, serving

GPU_CHECK = ROOT / "benchmarks/gpu_check.py"

interpreted = pytest.mark.skipif(HAS_GPU, reason="compares fp32 with fp32, and a GPU computes in bf16")


@pytest.mark.parametrize(("dtype", "deterministic"), [(torch.bfloat16, False), (torch.float16, True)])
def test_logits_match_transformers(tmp_path, dtype, deterministic):
    model = write_model(tmp_path, dtype=dtype, attention_bias=True, vocab_size=320, num_key_value_heads=1)
    engine = engine_for(model, backend="triton", deterministic=deterministic)
    assert (engine.target.backend.dtype == torch.float16) == (dtype == torch.float16)
    assert_as_close_as_bf16(model, engine.target, random_tokens(50))


# Between them these call every operation. The interpreter is too slow for all in each run.
COVERING = ("Phi-4", "DeepSeek-V3", "GPT-2", "Mistral", "OLMo 2", "Gemma 4 E2B", "gpt-oss", "Qwen3.5")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in COVERING else pytest.mark.rehearsal) for name in SMALL]
)
def test_each_architectures_logits_match_transformers(small, name, monkeypatch):
    monkeypatch.setattr(backend, "INTERPRETED_GRAPH_ROWS", [1])
    engine = engine_for(small(name), backend="triton")
    assert_as_close_as_bf16(small(name), engine.target, random_tokens(50), decodes=2)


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
def test_the_gpu_check_rehearses():
    result = subprocess.run([sys.executable, GPU_CHECK, "--rehearse"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert [line.split()[1] for line in result.stdout.splitlines()[-6:]] == ["passed"] * 6
    assert result.stdout.count(" at least ") + result.stdout.count(" at most ") == 10
