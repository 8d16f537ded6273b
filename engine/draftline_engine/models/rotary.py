"""Rotary position tables."""

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from draftline_engine.models.shape import Unsupported

# The kinds whose frequencies do not change with the length of the text.
KINDS = ("default", "linear", "llama3")


class Rotary:
    def __init__(self, config: PreTrainedConfig, width: int) -> None:
        parameters = config.rope_parameters
        kind = parameters.get("rope_type", "default")
        if kind not in KINDS:
            raise Unsupported(f"the rotary type {kind!r}")
        if parameters.get("partial_rotary_factor", 1.0) != 1.0:
            raise Unsupported("partial_rotary_factor")
        if kind == "default":
            self._frequencies = 1.0 / parameters["rope_theta"] ** (torch.arange(0, width, 2).float() / width)
        else:
            self._frequencies, _ = ROPE_INIT_FUNCTIONS[kind](config)

    def table(self, positions: int) -> Tensor:
        """[positions, 2, pairs]: cosines, then sines."""
        angles = torch.outer(torch.arange(positions).float(), self._frequencies)
        # In fp64, so that the vector width and the threads that computed them leave no trace.
        return torch.stack([angles.double().cos(), angles.double().sin()], dim=1).float()
