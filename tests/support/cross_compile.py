"""Loads real shapes for a GPU that is not there, and prints what Triton compiled, as JSON.

Tensors are on the meta device and launches stop after compiling, so the kernels get exactly the
arguments and options that they would get in a server.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from transformers import Gemma4TextConfig, GPT2Config, GptOssConfig, Qwen3_5MoeTextConfig, Qwen3Config
from triton.backends.compiler import GPUTarget

from draftline_engine import Engine, EngineSettings
from draftline_engine.startup.assembly import assemble
from draftline_engine.startup.memory import ModelSet
from draftline_kernels import Draw
from draftline_kernels.triton.backend import GRAPH_ROWS, TritonBackend
from draftline_kernels.triton.matmul import matmul
from draftline_kernels.triton.matrix import Matrix
from draftline_kernels.triton.transfers import Downloads
from gpu.models import LLAMA_1B, LLAMA_8B, RandomSource, deepseek, llama
from gpu.spans import span_after
from support.operations import STORED_FORMATS, quantized_weights

USUAL = [{}, {"deterministic": True}]

# Each config, whether it is in fp16, and the settings to load it with.
MODELS = {
    "Llama-3.1-8B": (LLAMA_8B, False, [*USUAL, {"weights": "int4", "kv_cache_bits": 8}]),
    "Llama-3.2-1B": (LLAMA_1B, True, [*USUAL, {"weights": "int8"}]),
    "heads of 80, in threes": (llama(1, 1920, 1920, 24, 8, 50_257, attention_bias=True), False, USUAL[1:]),
    "heads of 96, in sevens": (llama(1, 2688, 2688, 28, 4, 32_064), True, USUAL[:1]),
    "DeepSeek-V3, on one of 8 ranks": (deepseek(first_k_dense_replace=0), False, USUAL),
    "Qwen3-8B": (
        Qwen3Config(intermediate_size=14336, num_key_value_heads=8, vocab_size=128_256),
        False,
        [{"kv_cache_bits": 8}],
    ),
    "Qwen3.5-35B-A3B": (
        Qwen3_5MoeTextConfig(
            num_hidden_layers=2, full_attention_interval=2, num_experts=32, vocab_size=128_256
        ),
        False,
        USUAL,
    ),
    "GPT-2": (GPT2Config(n_positions=8192), False, [{}]),
    "gpt-oss": (
        GptOssConfig(num_hidden_layers=1, num_local_experts=32, max_position_embeddings=8192),
        False,
        USUAL,
    ),
    "Gemma 4": (
        Gemma4TextConfig(
            num_hidden_layers=2,
            layer_types=["sliding_attention", "full_attention"],
            max_position_embeddings=8192,
        ),
        False,
        USUAL,
    ),
}
# Compiling is slow, so a run may take only each model's first variants. These use every kernel.
FEWEST = dict.fromkeys(["Qwen3-8B", "DeepSeek-V3, on one of 8 ranks", "Qwen3.5-35B-A3B", "GPT-2"], 1)
SCOPES = {
    "fewest": FEWEST,
    "largest": FEWEST | {"Llama-3.1-8B": 3, "gpt-oss": 2, "Gemma 4": 2},
    "all": dict.fromkeys(MODELS),
}
# Requests, then each one's cached tokens, new tokens and nodes.
TRAFFIC = [
    (1, 0, 0, 1),
    (1, 15, 0, 16),
    (3, 16, 1, 7),
    (16, 0, 15, 1),
    (1, 0, 2047, 1),
    (40, 17, 0, 16),
    (1, 9, 600, 0),
]


def pretend(capability):
    """From now on launches only compile. Returns the kernels that they used, by hash."""
    Downloads._copy = staticmethod(lambda values: torch.zeros(values.shape, dtype=values.dtype))
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    run, kernels = triton.JITFunction.run, {}

    sizes_by_kind = {}

    def compile_only(self, *arguments, warmup, **options):
        if self.__name__ == "_matmul":
            # Its sizes reach the code only as constants and as masks, so one product of each kind will do.
            sizes = {name: options.pop(name) for name in ("OUTPUTS", "INPUTS", "STRIDE")}
            types = [getattr(argument, "dtype", None) for argument in arguments]
            kind = repr([types, [size % 128 for size in sizes.values()], {**options, "grid": None}])
            options |= sizes_by_kind.setdefault(kind, sizes)
        kernel = run(self, *arguments, warmup=True, **options)
        kernels[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    return kernels


def serve_traffic(model):
    for index, (requests, cached, new, nodes) in enumerate(TRAFFIC):
        spans = [span_after(model.pool, cached, new, nodes) for _ in range(requests)]
        model.pool.with_window_pool[-1].copy_slots((slot, slot + 1) for slot in range(index * 4))
        logits = model.forward(spans)
        if len(logits):
            model.backend.start_sampling(logits, [Draw(temperature=index % 2)] * len(logits), 1 + index % 3)
            model.backend.logprobs(logits, {0: index}, model.backend.indices([0] * len(logits)))
        for span in spans:
            span.table.release()


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {"registers": int(registers), "spilled": int(stack), "shared": kernel.metadata.shared}


def loads(kernel):
    """Those that a product's loop waits for, and those that are prefetched. A short loop is unrolled."""
    code = kernel.asm["ttgir"]
    loop = code[code.find("scf.for") : code.rfind("scf.yield")]
    return {
        "waiting loads": loop.count("tt.load"),
        "prefetches": (loop or code).count("async_copy_global_to_local"),
    }


def stored_formats(kernels):
    """The products of weights that a file has quantized, which no random source makes."""
    for stored in STORED_FORMATS:
        known, weight = set(kernels), quantized_weights(128, 3072, *stored)
        matrix = Matrix.of(weight, 16, torch.bfloat16, torch.device("meta"))
        for rows in (1, 64, 512):
            matmul(torch.empty(rows, 3072, dtype=torch.bfloat16, device="meta"), matrix, None, torch.bfloat16)
        for kernel in (kernels[key] for key in kernels.keys() - known):
            yield (
                {"model": str(stored), "kernel": kernel.name, "late": False}
                | resources(kernel)
                | loads(kernel)
            )


def main(capability, scope):
    kernels = pretend(capability)
    report = [] if scope == "fewest" else list(stored_formats(kernels))
    for name, (config, is_fp16, variants) in MODELS.items():
        config.num_hidden_layers = 2 if isinstance(config, Gemma4TextConfig | Qwen3_5MoeTextConfig) else 1
        config.dtype = torch.float16 if is_fp16 else torch.bfloat16
        for variant in variants[: SCOPES[scope].get(name, 0)]:
            settings, known = (
                EngineSettings(kv_blocks=512, recurrent_states=200, draft_table_seconds=0, **variant),
                set(kernels),
            )
            backend = TritonBackend(torch.device("meta"), settings.deterministic)
            backend.graph_rows, backend.free_memory = GRAPH_ROWS[::7], lambda: 2**36
            engine = Engine(*assemble(ModelSet(settings, backend, RandomSource(config), None)))
            warm = set(kernels)
            serve_traffic(engine.target)
            report += (
                {"model": name, **variant, "kernel": kernel.name, "late": key not in warm}
                | resources(kernel)
                | loads(kernel)
                for key, kernel in kernels.items()
                if key not in known
            )
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
