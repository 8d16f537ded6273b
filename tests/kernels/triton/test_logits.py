"""Each architecture beside transformers. `make gpu-check` runs these too, so they need no server."""

import pytest
import torch

from draftline_kernels.triton import backend
from support.architectures import SMALL
from support.checkpoints import write_model
from support.gpu import HAS_GPU
from support.oracle import assert_as_close_as_bf16, mean_kl, median_kl
from support.running import engine_for, random_tokens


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
    # On a GPU, rounding can tip a near tie between experts, and that one row would then decide the mean.
    divergence = median_kl if HAS_GPU and "expert" in str(SMALL[name]) else mean_kl
    assert_as_close_as_bf16(small(name), engine.target, random_tokens(50), decodes=2, divergence=divergence)
