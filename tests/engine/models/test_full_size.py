"""The models that do not fit here, built on the meta device from their real configs."""

import math
from itertools import product

import pytest
import torch
from transformers import AutoModelForCausalLM

from draftline_engine.models.weight_loader import WeightLoader
from draftline_engine.models.weights import UNSHARDED
from draftline_engine.startup.model_source import ModelSource
from draftline_kernels.reference.backend import ReferenceBackend
from support import published


class MetaBackend(ReferenceBackend):
    chunk_weights = 2**40

    def stack(self, count, weight_at):
        # Experts are alike, and each operation on the meta device is slow.
        return [weight_at(0), weight_at(count - 1)]


class MetaLoader(WeightLoader):
    def computed(self, count, make):
        return torch.empty(count, device="meta")  # Gemma 4's RoPE tables take seconds.


def build(checkpoint):
    weights = MetaLoader(UNSHARDED, lambda part: torch.empty(part.kept_size, device="meta"), MetaBackend())
    model = checkpoint.shape.build(weights)
    assert model.context_length == checkpoint.shape.config.max_position_embeddings
    return checkpoint.shape.for_shard(UNSHARDED).counter.tensors


def saved_sizes(model):
    """As `save_pretrained` writes them, which parts Qwen's experts."""
    for key, value in [
        *model.named_parameters(),
        *(each for each in model.named_buffers() if "scalar" in each[0]),
    ]:
        prefix, _, fused = key.partition(".mlp.experts.")
        if not (fused and model.config.model_type.startswith("qwen")):
            yield key, tuple(value.shape)
            continue
        names = fused.removesuffix("_proj").split("_")
        for expert, each in product(range(len(value)), names):
            yield (
                f"{prefix}.mlp.experts.{expert}.{each}_proj.weight",
                (value.shape[1] // len(names), value.shape[2]),
            )


@pytest.mark.parametrize("name", [name for name in published.CONFIGS if name != "DeepSeek-V3"])
def test_every_tensor_that_transformers_has_is_read(tmp_path, name):
    checkpoint = ModelSource(published.write_config(tmp_path, name))
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(checkpoint.shape.config)
    assert build(checkpoint) == dict(saved_sizes(theirs))
    if total := published.WITH_PREDICTION_LAYER.get(name):
        assert (
            checkpoint.shape.parameters + sum(map(math.prod, build(checkpoint.mtp_layer()).values())) == total
        )
    elif not name.startswith("Gemma"):  # The hub counts their vision towers too.
        assert checkpoint.shape.parameters == published.PARAMETERS[name]


def test_every_tensor_in_deepseeks_files_is_accounted_for(tmp_path):
    files = published.deepseek_weights()
    narrow = [size for name, size in files.items() if "_proj" in name and "eh_proj" not in name]
    scales = [[math.ceil(length / 128) for length in size] for size in narrow]
    assert len(files) + len(scales) == published.DEEPSEEK_TENSORS
    assert sum(map(math.prod, [*files.values(), *scales])) == published.DEEPSEEK_ELEMENTS

    checkpoint = ModelSource(published.write_config(tmp_path, "DeepSeek-V3"))
    del files["model.layers.61.embed_tokens.weight"], files["model.layers.61.shared_head.head.weight"]
    assert build(checkpoint) | build(checkpoint.mtp_layer()) == files
    assert checkpoint.shape.parameters == published.PARAMETERS["DeepSeek-V3"]
    assert checkpoint.shape.cache_layouts[0].values_per_slot == 61 * 576
