"""What a drafter reads through the taps that it declares."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from draftline_engine.kv_cache.block_pool import BlockPool
from draftline_engine.models.model import FINAL
from draftline_engine.runner.forward_batch import Span
from draftline_engine.runner.hidden_states import HiddenStateCache
from draftline_engine.runner.model_runner import ModelRunner
from draftline_engine.startup.model_source import ModelSource
from draftline_engine.tree import Tree
from draftline_kernels import create_backend
from support.running import random_tokens


@pytest.mark.parametrize("name", ["Llama 3", "GPT-2"])
@pytest.mark.parametrize("layers", [(1,), (0, 1, FINAL)], ids=str)
def test_taps_hold_transformers_hidden_states_and_change_no_logit(small, name, layers):
    backend, tokens = create_backend("cpu"), random_tokens(21)
    model = ModelSource(small(name)).load(backend)

    def prefill(layers):
        states = HiddenStateCache(backend, layers, slots=64, hidden_size=64)
        runner = ModelRunner(model, backend, 300, BlockPool(4, 16), states.taps, after_forward=states.store)
        table = runner.new_table("")
        table.reserve(len(tokens))
        logits = runner.forward([Span(table, tokens[:-1], Tree(tokens[-1]))]).clone()
        return logits, states.read([*map(table.slot, range(len(tokens)))]).split(64, dim=1) if layers else ()

    logits, ours = prefill(layers)
    assert torch.equal(logits, prefill(())[0])
    theirs = AutoModelForCausalLM.from_pretrained(small(name), dtype=torch.float32)
    with torch.no_grad():
        expected = theirs(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    for layer, states in zip(layers, ours, strict=True):
        assert (states - expected[layer][0]).norm() < 0.02 * expected[layer].norm()
