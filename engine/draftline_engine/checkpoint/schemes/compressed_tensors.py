"""compressed-tensors, as llm-compressor writes it. Activations keep their precision, whatever it asks for."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from draftline_engine.checkpoint.levels import from_levels, held_bytes
from draftline_engine.checkpoint.safetensors import TensorFiles
from draftline_engine.checkpoint.schemes.base import (
    WORD,
    Scheme,
    ceil_div,
    fields_at,
    finite_scales,
    input_groups,
    module_glob,
    packed_words,
    sibling,
    unsupported,
)
from draftline_engine.checkpoint.schemes.fp8 import FP8_TYPE, read_fp8
from draftline_engine.checkpoint.stored import Stored
from draftline_engine.checkpoint.weight_slice import WeightSlice
from draftline_kernels.quantization import GROUP

FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
WHOLE = 2**31  # As the side of a block: all the rows, or all the columns.


class CompressedTensors(Scheme):
    """A layer's own tensors say which of the config's groups it is in, so no pattern of targets is read."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        if config.get("format") not in FORMATS:
            raise unsupported("format", config.get("format"))
        if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise unsupported("sparsity_config.format", sparsity)
        if config.get("transform_config"):
            raise unsupported("transform_config", "a rotation")
        groups = [group["weights"] for group in config["config_groups"].values() if group.get("weights")]
        for weights in groups:
            if (weights["type"], weights["num_bits"]) not in (("int", 4), ("int", 8), ("float", 8)):
                raise unsupported("weights", f"{weights['num_bits']}-bit {weights['type']}")
        self._blocks = list(map(_block, groups))
        self._is_symmetric = all(weights.get("symmetric", True) for weights in groups)
        self._needs_zero_points = not any(weights.get("symmetric", True) for weights in groups)
        widest = max(groups, key=lambda weights: weights["num_bits"])
        self.fp8_group = GROUP if any(weights["type"] == "float" for weights in groups) else 0
        self.name = "fp8" if widest["type"] == "float" else f"compressed-tensors int{widest['num_bits']}"
        self.bytes_per_weight = held_bytes(
            widest["num_bits"], _block(widest)[1], not self._is_symmetric or bool(self.fp8_group)
        )
        self.skipped = [module_glob(each) for each in config.get("ignore") or ()]

    def _holds(self, files: TensorFiles, name: str) -> bool:
        return name.endswith(".weight") and sibling(name, "weight_scale") in files

    def _check(self, files: TensorFiles, name: str, size: tuple[int, ...]) -> None:
        (outputs, inputs), bits = size, _packed_bits(files, name, size)
        if bits:
            files.check(sibling(name, "weight_packed"), (outputs, ceil_div(inputs * bits, 32)), WORD)
        else:
            files.check(name, size, ("I8", FP8_TYPE))
        blocks = tuple(map(ceil_div, size, self._block_of(files, name, size)))
        scales, zeros, index = (sibling(name, f"weight_{part}") for part in ("scale", "zero_point", "g_idx"))
        files.check(
            scales, files.size(scales) if blocks == (1, 1) == _as_matrix(files.size(scales)) else blocks
        )
        if zeros in files or self._needs_zero_points:
            is_packed = bits and files.entry(zeros).dtype in WORD
            size = (ceil_div(blocks[0] * bits, 32), blocks[1]) if is_packed else files.size(scales)
            files.check(zeros, size, WORD if is_packed else ("I8", FP8_TYPE))
        if index in files:
            files.check(index, (inputs,), ("I32", "I64"))

    def _read(self, files: TensorFiles, part: WeightSlice) -> Stored:
        block, bits = self._block_of(files, part.name, part.size), _packed_bits(files, part.name, part.size)
        scales_name = sibling(part.name, "weight_scale")
        scales = files.read_small(scales_name).view(_as_matrix(files.size(scales_name)))
        if bits:
            words = files.read(
                sibling(part.name, "weight_packed"), part.rows, packed_words(part.kept_columns, bits)
            )
            levels = fields_at(words, part.kept_columns, bits)
        elif files.entry(part.name).dtype == FP8_TYPE:
            return read_fp8(files, part, finite_scales(files, scales_name, scales), block)
        else:
            levels, bits = _unsigned(files.read(part.name, part.rows, part.columns), 8), 8
        rows = [row // block[0] for row in part.kept_rows]
        groups = input_groups(files, sibling(part.name, "weight_g_idx"), part, block[1])
        zero_points = _zero_points(files, sibling(part.name, "weight_zero_point"), rows, bits)
        return from_levels(levels, finite_scales(files, scales_name, scales[rows]), zero_points, bits, groups)

    def _block_of(self, files: TensorFiles, name: str, size: tuple[int, ...]) -> tuple[int, int]:
        stored = _as_matrix(files.size(sibling(name, "weight_scale")))
        return next(
            (each for each in self._blocks if tuple(map(ceil_div, size, each)) == stored), self._blocks[0]
        )


def _block(weights: Mapping[str, Any]) -> tuple[int, int]:
    """The outputs and inputs that share a scale."""
    match weights["strategy"], weights.get("group_size"), weights.get("block_structure"):
        case "tensor", _, _:
            return WHOLE, WHOLE
        case "channel", _, _:
            return 1, WHOLE
        case "group", int(group), _ if group > 0:
            return 1, group
        case "block", _, [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    raise unsupported("strategy", weights["strategy"])


def _as_matrix(size: tuple[int, ...]) -> tuple[int, ...]:
    """One scale for a whole tensor is stored with fewer dimensions."""
    return (*size, 1, 1)[: max(2, len(size))]


def _packed_bits(files: TensorFiles, name: str, size: tuple[int, ...]) -> int:
    """0 for a weight that is not packed into words."""
    if (packed := sibling(name, "weight_packed")) not in files:
        return 0
    return 8 if files.size(packed)[-1:] == (ceil_div(size[1], 4),) else 4


def _zero_points(files: TensorFiles, name: str, rows: list[int], bits: int) -> Tensor | None:
    if name not in files:
        return None
    if files.entry(name).dtype in WORD:
        return fields_at(files.read(name, packed_words(rows, bits)).T, rows, bits).T
    return _unsigned(files.read_small(name).view(_as_matrix(files.size(name)))[rows], bits)


def _unsigned(levels: Tensor, bits: int) -> Tensor:
    return levels.to(torch.int16).add(1 << (bits - 1)).byte()
