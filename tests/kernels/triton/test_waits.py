"""How often a step makes the host wait for the device.

Tensors are on the meta device, where reading one raises. So a step can wait only through `Downloads`.
"""

import pytest
import torch
from triton.runtime.jit import KernelInterface

from draftline_engine import Engine, EngineSettings
from draftline_engine.startup import assembly
from draftline_engine.startup.memory import ModelSet
from draftline_kernels.triton.backend import TritonBackend
from draftline_kernels.triton.transfers import Downloads
from support.architectures import write_predicting_qwen
from support.running import random_tokens, request_for

SAMPLING = {"top_p": 0.9, "temperature": 0.8, "logprobs": 3, "repetition_penalty": 1.1, "ignore_eos": True}


class IndexesWithNoList(torch.overrides.TorchFunctionMode):
    """PyTorch waits for the device before it copies a list of indices there."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and arguments[0].is_meta:
            indices = arguments[1] if isinstance(arguments[1], tuple) else [arguments[1]]
            assert all(
                each.is_meta if torch.is_tensor(each) else not isinstance(each, list) for each in indices
            )
        return function(*arguments, **keywords or {})


@pytest.fixture
def waits(monkeypatch):
    """Kernels do nothing, and every token that comes back is 5, with a confidence of 0.9."""

    def copy(values):
        result = torch.full(values.shape, 5, dtype=values.dtype)
        if values.ndim == 3:
            result[0] += torch.arange(values.shape[2])
            result[1] = (0.9 / 20 ** torch.arange(values.shape[2])).view(torch.int32)
        return result

    counted, wait = [], Downloads.wait
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: lambda *_, **__: None)
    monkeypatch.setattr(Downloads, "_copy", staticmethod(copy))
    monkeypatch.setattr(Downloads, "wait", lambda downloads: counted.append(wait(downloads)))
    return counted


@pytest.mark.parametrize(
    ("drafter", "speculation", "expected"),
    [
        ("none", "off", 1),
        ("a model", "fixed:5", 2),
        ("a model", "auto", 2),
        ("self", "fixed:5", 2),
        ("mtp", "fixed:5", 2),
    ],
)
def test_a_step_waits_once_and_its_draft_once(tiny, tmp_path, waits, drafter, speculation, expected):
    model, drafter = write_predicting_qwen(tmp_path, "Qwen3.5"), tiny if drafter == "a model" else drafter
    settings = EngineSettings(model, drafter, speculation, kv_blocks=64, draft_table_seconds=0)
    backend = TritonBackend(torch.device("meta"), deterministic=False)
    backend.graph_rows = [32]
    engine = Engine(*assembly.assemble(ModelSet.read(settings, backend)))
    for index in range(3):
        engine.add(index, request_for(random_tokens(20, index), 40, seed=index, **SAMPLING))

    counts = []
    while engine.has_work:
        with IndexesWithNoList():
            engine.step()
        counts.append(len(waits))
        waits.clear()
    assert max(counts) == expected
    assert speculation != "fixed:5" or engine.stats().accepted_by_depth[5] > 0
