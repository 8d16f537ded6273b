"""Tensor parallelism, on gloo."""

import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import grpc
import psutil
import pytest

from draftline_engine import EngineSettings
from draftline_engine.parallel.watchdog import DeviceWatch
from draftline_engine.startup.planning import plan
from support.architectures import store_as_fp8, write_predicting_qwen
from support.backends import INSTRUCTION_SETS
from support.checkpoints import SMOL_135M
from support.daemons import free_ports
from support.running import engine_for, request_for, run_plain
from support.servers import ANY_PORTS, context, draftline, endless, eventually, has_ended, ids, serving

# Ranks sum in another order. With activations in bf16, that tips roundings and hides a small mistake.
FP32_ISA = next(isa for isa in INSTRUCTION_SETS if not isa.endswith("bf16"))


@pytest.fixture(autouse=True)
def fp32_activations(monkeypatch):
    monkeypatch.setenv("DRAFTLINE_CPU_ISA", FP32_ISA)


def assert_matches_one_rank(server, model, prompt, **sampling):
    """With speculation as without it, to the bit, and near what one rank gives."""
    settings = {"prompt_tokens": prompt, "logprobs": 5, "ignore_eos": True, "temperature": 0} | sampling
    speculated, plain = (server.stream(context(12, str(k), lookahead=k, **settings)) for k in (3, 0))
    assert speculated[-1].usage.accepted_tokens > 0
    assert [(c.token_id, c.top_logprobs) for c in speculated] == [(c.token_id, c.top_logprobs) for c in plain]
    alone = run_plain(
        engine_for(model, speculation="off", cpu_isa=FP32_ISA),
        request_for(settings.pop("prompt_tokens"), 12, **settings),
    )
    assert ids(plain) == alone.ids
    for chunk, token in zip(plain, alone.tokens, strict=True):
        expected = [logprob for _, logprob in token.logprobs.top]
        assert [entry.logprob for entry in chunk.top_logprobs] == pytest.approx(expected, abs=0.1)


def torchrun():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    return [*command, "--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]


def native_bytes(process):
    """Resident, in the mappings that reserve no swap: the cpu backend's own, and little else."""
    smaps = Path(f"/proc/{process.pid}/smaps").read_text()
    mappings = re.findall(r"^Anonymous: +(\d+).*?^VmFlags:([^\n]*)", smaps, re.MULTILINE | re.DOTALL)
    return sum(1024 * int(kilobytes) for kilobytes, flags in mappings if "nr" in flags.split())


def test_ranks_serve_what_one_would_hold_their_share_and_end_together(predicting, tmp_path):
    deepseek = str(shutil.copytree(predicting, tmp_path / "model"))
    store_as_fp8(deepseek)
    with serving(
        deepseek, "--tensor-parallel", 2, "--draft-model", "mtp", "--speculation", "fixed:3"
    ) as server:
        assert_matches_one_rank(server, deepseek, [*range(9, 30)], logit_bias=dict.fromkeys([5, 6, 7], 30))
        (follower,) = server.engine_process.children()
        server.process.terminate()
        assert server.process.wait() == 0
        eventually(lambda: has_ended(follower))

    with serving(
        SMOL_135M, "--tensor-parallel", 3, "--draft-model", SMOL_135M, "--speculation", "fixed:3"
    ) as server:
        followers = server.engine_process.children()
        share = plan(EngineSettings(SMOL_135M, backend="cpu", tensor_parallel=3)).footprints[1].weights
        assert share == pytest.approx(2 * (106e6 / 3 + 28.3e6), rel=0.05), (
            "a third of the layers, and the table"
        )
        assert [native_bytes(rank) for rank in followers] == pytest.approx([share] * 2, rel=0.1)
        assert_matches_one_rank(server, SMOL_135M, [504, 3575, 282, 4649, 314])

        stream = server.start(endless())
        next(stream)
        followers[1].kill()
        with pytest.raises(grpc.RpcError) as caught:
            list(stream)
        assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
        assert server.process.wait(30) != 0
        assert "another rank died" in server.errors
        assert "Traceback" not in server.errors
        eventually(lambda: has_ended(followers[0]))


def test_ranks_keep_a_hybrids_states_in_step_and_on_disk(tmp_path):
    model = write_predicting_qwen(tmp_path, "Qwen3.5-MoE")
    flags = (
        "--tensor-parallel",
        2,
        "--draft-model",
        "mtp",
        "--speculation",
        "fixed:3",
        "--cache-dir",
        tmp_path,
    )
    given = context(8, prompt_tokens=[*range(5, 60)], logprobs=3, seed=1)
    with serving(model, *flags) as server:
        assert_matches_one_rank(server, model, [*range(9, 30)], logit_bias=dict.fromkeys([5, 6, 7], 30))
        cold = server.stream(given)
        assert server.metrics()["recurrent_states.cached"] > 0
        server.process.terminate()
        assert server.process.wait() == 0
    with serving(model, *flags) as server:
        restarted = server.stream(given)
    assert [chunk.top_logprobs for chunk in restarted] == [chunk.top_logprobs for chunk in cold]
    assert restarted[-1].usage.cached_prompt_tokens == 48


@pytest.mark.rehearsal
def test_torchrun_starts_the_ranks_and_an_idle_server_notices_one_that_freezes(small):
    model = small("Gemma 3")  # Its windows' tables and copies must reach the other rank too.
    flags = "--tensor-parallel", 2, "--draft-model", model, "--speculation", "fixed:3"
    with serving(model, *flags, launcher=torchrun(), env={"GLOO_SOCKET_IFNAME": "lo"}) as server:
        assert_matches_one_rank(server, model, [*range(5, 30)])
        (follower,) = (rank for rank in psutil.Process(server.process.pid).children() if not rank.children())
        first = server.engine_process.parent()
        follower.suspend()
        try:
            eventually(lambda: has_ended(first), seconds=30)
        finally:
            follower.kill()
        assert server.process.wait() != 0


@pytest.mark.rehearsal
def test_under_torchrun_every_rank_exits_with_0_after_a_drain(tiny):
    with serving(
        tiny, "--tensor-parallel", 2, launcher=torchrun(), env={"GLOO_SOCKET_IFNAME": "lo"}
    ) as server:
        server.engine_process.parent().terminate()
        assert server.process.wait() == 0


def test_a_device_that_hangs_or_faults_is_noticed():
    def fail():
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nSearch for it")

    marks, now = [lambda: True, lambda: False, fail], SimpleNamespace(seconds=0)
    watch = DeviceWatch(SimpleNamespace(mark=lambda: lambda: marks[0]()), lambda: now.seconds)
    faults = []
    for now.seconds, is_next in [(0, False), (100, True), (119, False), (121, True), (122, False)]:
        faults.append(watch.fault())
        del marks[:is_next]
    assert faults[:4] == [None, None, None, "stopped answering"]
    assert faults[4] == "failed (CUDA error: an illegal memory access was encountered)"


def test_a_fault_that_every_rank_finds_gets_one_line(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "model.safetensors").unlink()
    result = draftline("serve", "--model", folder, "--tensor-parallel", 2, *ANY_PORTS)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "model.safetensors" in line) == (1, True)
