"""What a quantization scheme says about a safetensors checkpoint."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from draftline_engine.checkpoint.levels import unpacked
from draftline_engine.checkpoint.quantization import Quantization
from draftline_engine.checkpoint.safetensors import WRAPPERS, TensorFiles
from draftline_engine.checkpoint.stored import Stored
from draftline_engine.checkpoint.weight_slice import WeightSlice
from draftline_engine.errors import LoadError, Unsupported, damaged

NEAREST = "choose the model in 16 bits, GGUF, AWQ, GPTQ, compressed-tensors with 4 or 8 bits, or FP8"
WORD = ("I32",)


class Scheme(Quantization):
    """As it stands, it reads plain tensors. A subclass also reads those that it `holds`."""

    bytes_per_weight = 0.0
    skipped: Sequence[str] = ()  # Globs for the weights that its config leaves unquantized.

    def held_bytes(self, name: str) -> float | None:
        """From the config alone."""
        is_quantized = "proj" in name and not self._is_skipped(name)
        return self.bytes_per_weight if is_quantized else None

    @cached_property
    def _is_skipped(self) -> Callable[[str], object]:
        return re.compile("|".join(map(fnmatch.translate, self.skipped)) or "$^").match

    def check(self, files: TensorFiles, name: str, size: tuple[int, ...]) -> None:
        if len(size) > 1 and self._holds(files, name):
            self._check(files, name, size)
        else:
            files.check(name, size)

    def read(self, files: TensorFiles, part: WeightSlice) -> Stored:
        if len(part.size) > 1 and self._holds(files, part.name):
            return self._read(files, part)
        cuts = (part.rows, part.columns)[: len(part.size)]
        values = files.read(part.name, *cuts, index=part.expert[0] if part.expert else None)
        if values.ndim == 1 and part.name.endswith(".weight") and not (part.may_be_zero or values.any()):
            # A downloader may fill a file with zeros first. Norms lie all through it, and none is zero.
            raise damaged(files.entry(part.name).file, ValueError(f"{part.name} is all zeros"))
        return values

    def _holds(self, files: TensorFiles, name: str) -> bool:
        return False

    def _check(self, files: TensorFiles, name: str, size: tuple[int, ...]) -> None:
        raise NotImplementedError

    def _read(self, files: TensorFiles, part: WeightSlice) -> Stored:
        raise NotImplementedError


def module_glob(entry: str) -> str:
    """For a module's name, or a pattern after `re:`.

    A file's pattern could take for ever to match, so it is never run. Only its `.*` and its anchors are read.
    """
    pattern = str(entry).removeprefix("re:").strip("^$").replace(".*", "*").replace("\\.", ".")
    return "*" + WRAPPERS.sub(r"\1", pattern) + ("" if pattern.endswith("*") else ".*")


def unsupported(key: str, value: object) -> Unsupported:
    return Unsupported(f"a quantization_config with {key} = {value!r}", NEAREST)


def sibling(name: str, suffix: str) -> str:
    """Another tensor of the same module."""
    return name.removesuffix("weight") + suffix


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def packed_words(indices: Sequence[int], bits: int) -> range:
    """The 32-bit words that hold the fields with these indices."""
    return range(min(indices) * bits // 32, max(indices) * bits // 32 + 1)


def fields_at(words: Tensor, indices: Sequence[int], bits: int) -> Tensor:
    """From the `packed_words` of those indices, along the last dimension."""
    first = packed_words(indices, bits).start * 32 // bits
    return unpacked(words, bits)[:, torch.tensor(indices) - first]


def input_groups(files: TensorFiles, index_name: str, part: WeightSlice, group: int) -> Tensor:
    """The group of each of the slice's columns. With act-order, a tensor lists them."""
    if index_name not in files:
        return torch.tensor(part.kept_columns) // group
    groups = files.read(index_name, part.kept_columns).long()
    if groups.min() < 0 or groups.max() >= ceil_div(part.size[1], group):
        raise damaged(
            files.entry(index_name).file, ValueError(f"{index_name} names a group that has no scale")
        )
    return groups


def finite_scales(files: TensorFiles, name: str, scales: Tensor) -> Tensor:
    if not scales.half().isfinite().all():
        raise LoadError(
            f"{name} in {files.entry(name).file} holds a NaN or a number past 65504: quantize the model again"
        )
    return scales
