import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from draftline.v1 import inference_pb2 as pb
from draftline_engine import EngineSettings
from draftline_engine.startup.planning import plan
from draftline_kernels import create_backend
from draftline_server.cli.main import main
from gpu.spans import span_after
from support.architectures import store_as_fp8, write_small
from support.checkpoints import SMOL_135M, edit, write_model
from support.fixtures import FIXTURES
from support.operations import linear, paged
from support.published import write_config
from support.servers import context, eventually, serving

# For each model: how far private memory grows as it loads, and then as every slot of its cache is written.
MEASURE = """
import json, re, sys
from draftline_engine import EngineSettings, Request, load_engine

def private():
    return 1024 * int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1])

engines, growth = [], []
for settings in json.loads(sys.argv[1]):
    start = private()
    engines.append(engine := load_engine(EngineSettings(**settings)))
    loaded, slots = private(), engine.limits.cache_tokens
    for first in range(0, slots, 256):
        engine.target._kv_caches[0].copy_slots([0] * 256, range(first, first + 256))
    growth.append([loaded - start, private() - loaded])
print(json.dumps(growth))
"""


def test_the_plan_counts_sliding_windows_and_a_files_own_levels(tmp_path, capsys):
    model = write_config(tmp_path, "Gemma-3-27B")
    command = ["plan", "--model", model, "--backend", "cpu", "--device-memory", "100GiB"]
    assert main(command) == 0
    shown = capsys.readouterr().out
    assert "52 layers keep only a window of 1,024 tokens" in shown
    assert "holds at most 10.5 GiB, where full attention would take 62.0 GiB" in shown
    # A prefill chunk is held beside the window.
    assert main([*command, "--prompt-budget", "4096"]) == 0
    assert "holds at most 12.0 GiB" in capsys.readouterr().out
    main(["plan", "--model", str(FIXTURES / "q4_k_m.gguf"), "--backend", "cpu"])
    assert "Q4_K_M on cpu\n  " in capsys.readouterr().out


def test_the_plan_counts_recurrent_states_and_says_when_they_do_not_fit(tmp_path, capsys):
    command = ["plan", "--model", write_config(tmp_path, "Qwen3.5-2B"), "--backend", "cpu", "--device-memory"]
    assert main([*command, "16GiB"]) == 0
    shown = capsys.readouterr().out
    assert "12.0 KiB" in shown
    assert "159 recurrent states of 22.1 MiB each" in shown
    assert "They serve 120 requests at once" in shown
    assert main([*command, "8GiB", "--recurrent-states", "400"]) == 1
    assert "400 recurrent states take 8.7 GiB" in capsys.readouterr().err


@pytest.mark.parametrize(
    "exclusions",
    [
        {"dynamic": {"-:.*attn.*": {}, "+:.*mlp.*": {}}},
        {"modules_to_not_convert": ["re:.*linear_attn\\..*$", "re:.*self_attn.*"]},
        {
            "modules_to_not_convert": [
                f"model.language_model.layers.{index}.{'linear' if (index + 1) % 4 else 'self'}_attn"
                for index in range(24)
            ]
        },
    ],
)
def test_the_plan_counts_the_modules_that_a_quantized_checkpoint_leaves_out(tmp_path, exclusions):
    def weights(**changes):
        edit(
            Path(folder, "config.json"),
            quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 128} | changes,
        )
        return plan(EngineSettings(folder, backend="cpu")).footprints[0].weights

    folder = write_config(tmp_path, "Qwen3.5-2B")
    assert (
        weights(**exclusions)
        == weights(modules_to_not_convert=["linear_attn", "self_attn"])
        > 1.3 * weights()
    )


def test_the_plan_matches_measured_memory(tiny, tmp_path):
    sizes = {"hidden_size": 512, "moe_intermediate_size": 512, "n_routed_experts": 96, "kv_lora_rank": 512}
    store_as_fp8(write_small(tmp_path, "DeepSeek-V3", **sizes))
    # The first only loads the libraries, and the second's tokenizer is given 30 MB.
    models = [(tiny, 16), (SMOL_135M, 512), (str(tmp_path), 4096)]
    choices = [{"model": model, "kv_blocks": blocks, "backend": "cpu"} for model, blocks in models]
    choices[1]["kv_cache_bits"] = 8
    growth = json.loads(subprocess.check_output([sys.executable, "-c", MEASURE, json.dumps(choices)]))
    for settings, (weights, cache) in zip(choices[1:], growth[1:], strict=True):
        (planned,) = plan(EngineSettings(**settings)).footprints
        tokenizer = 30e6 if settings["model"] == SMOL_135M else 0
        assert weights - tokenizer == pytest.approx(planned.weights, rel=0.1)
        assert cache == pytest.approx(planned.block * settings["kv_blocks"], rel=0.1)


def test_the_memory_of_one_large_step_is_given_back():
    backend, process = create_backend("cpu"), psutil.Process()
    model = paged(backend, linear(backend, 16, 50_000), blocks=600)

    def resident_after(steps, rows):
        for _ in range(steps):
            spans = [span_after(model.pool, 0, 0, 1) for _ in range(rows)]
            model.forward(spans)
            for span in spans:
                span.table.release()
        return process.memory_info().rss

    assert resident_after(1, rows=500) - resident_after(20, rows=1) > 0.9 * 500 * 50_000 * 4


def test_an_idle_server_gives_its_working_memory_back_and_answers_as_before(tmp_path):
    vocabulary, nodes = 400_000, 63
    tree = pb.DraftCandidateTree(candidate_tokens=range(nodes), parent_indices=[-1] * nodes)
    request = pb.VerifyCandidatesRequest(context=context(prompt="the", temperature=0), candidates=tree)
    with serving(write_model(tmp_path, vocab_size=vocabulary), "--backend", "cpu") as server:
        start = server.engine_process.memory_info().rss
        first = server.stub.VerifyCandidates(request)
        eventually(lambda: server.engine_process.memory_info().rss - start < nodes * vocabulary * 4 / 3, 30)
        assert server.stub.VerifyCandidates(request).corrected_token == first.corrected_token


def test_plan_needs_only_configs_and_refuses_what_serve_would(tmp_path, capsys):
    target, drafter = (write_config(tmp_path, name) for name in ("Llama-3.3-70B", "Qwen2.5-Coder-0.5B"))
    flags = ["plan", "--model", target, "--draft-model", drafter, "--backend", "cpu", "--device-memory"]
    assert main([*flags, "200GiB", "--tensor-parallel", "4", "--kv-blocks", "1000"]) == 0
    report = capsys.readouterr().out
    assert all(part in report for part in ("70,553,706,496 parameters", "80.0 KiB", "16,000 tokens")), report

    for more, named in [
        (["80GB"], "74.5 GiB is free"),
        (["1TB", "--tensor-parallel", "3"], "is 64"),
        (["80"], "unit"),
        (["1TB", "--draft-model", "self", "--weights", "int4"], "fewer bits"),
    ]:
        assert main([*flags, *more]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert named in line
