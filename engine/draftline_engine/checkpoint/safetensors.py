"""Reads parts of tensors from safetensors files, sharded or not."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftline_engine.checkpoint.json_file import read_json_file
from draftline_engine.errors import LoadError, damaged

FLOAT_TYPES = ("BF16", "F16", "F32", "F64")
KEPT_TENSORS = 8  # Small ones, such as scales. The slices of one weight are read close together.
# What peft, GPT-2 and the multimodal checkpoints put into the text model's names.
WRAPPERS = re.compile(
    r"^(?:base_model\.model\.)?(?:transformer\.|language_model\.|(model\.)language_model\.)?"
)
EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


class Entry(NamedTuple):
    file: Path
    key: str
    size: tuple[int, ...]
    dtype: str
    expert: int | None = None  # If it is one matrix of a stack, or half of one.
    first_row: int = 0


class TensorFiles:
    def __init__(self, files: Sequence[Path], described_by: str = "config.json") -> None:
        self._described_by = described_by
        self._folder = files[0].parent
        self._entries = {name: entry for file in files for name, entry in _list(file)}
        self.read_small = lru_cache(KEPT_TENSORS)(self._read_whole)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def entry(self, name: str) -> Entry:
        if not (entry := self._entries.get(name) or self._stacked_expert(name)):
            raise LoadError(
                f"the weights in {self._folder} lack {name}, which {self._described_by} calls for: "
                "check that both come from the same model"
            )
        return entry

    def size(self, name: str) -> tuple[int, ...]:
        return self.entry(name).size

    def check(self, name: str, size: tuple[int, ...], dtypes: Sequence[str] = FLOAT_TYPES) -> None:
        if (entry := self.entry(name)).size != size:
            raise LoadError(
                f"{name} in {entry.file} is {list(entry.size)}, "
                f"and {self._described_by} calls for {list(size)}: "
                "check that both come from the same model"
            )
        if entry.dtype not in dtypes:
            raise LoadError(
                f"{name} in {entry.file} holds {entry.dtype}, "
                f"and {self._described_by} calls for {dtypes[0]}: "
                "a quantized checkpoint needs its quantization_config there"
            )

    def read(self, name: str, *cuts: Sequence[int] | None, index: int | None = None) -> Tensor:
        """The indices that each cut lists, along the first dimensions. `index` first picks one of a stack."""
        if (entry := self.entry(name)).expert is None:
            return _read(entry, cuts, index)
        own = range(entry.first_row, entry.first_row + entry.size[0])
        rows = own if not cuts or cuts[0] is None else [own[row] for row in cuts[0]]
        return _read(entry, [rows, *cuts[1:]], entry.expert)

    def _stacked_expert(self, name: str) -> Entry | None:
        """Qwen's files hold a layer's experts apart, or in two stacks: `gate_up_proj` and `down_proj`."""
        if not (match := EXPERT.fullmatch(name)):
            return None
        prefix, expert, part = match[1], int(match[2]), match[3]
        stack = self._entries.get(f"{prefix}.down_proj" if part == "down" else f"{prefix}.gate_up_proj")
        if not stack or len(stack.size) != 3 or expert >= stack.size[0]:
            return None
        rows = stack.size[1] if part == "down" else stack.size[1] // 2
        return stack._replace(
            size=(rows, stack.size[2]), expert=expert, first_row=rows if part == "up" else 0
        )

    def _read_whole(self, name: str) -> Tensor:
        return self.read(name).clone()  # So that the file does not stay mapped.


def model_files(folder: Path) -> list[Path]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists():
        return [whole]
    if not index.exists():
        raise LoadError(
            f"{folder} has no {whole.name}: finish the download if it was cut short, "
            "or convert the weights, since only safetensors are read"
        )
    try:
        names = read_json_file(index, allows_bom=True)["weight_map"].values()
        return sorted({folder / name for name in names}) or [whole]
    except (KeyError, TypeError, AttributeError) as error:
        raise damaged(index, error) from error


def _read(entry: Entry, cuts: Sequence[Sequence[int] | None], index: int | None) -> Tensor:
    spans = [slice(None) if cut is None else _span(cut) for cut in cuts]
    # Opened for each slice: the pages of a file that stayed mapped would count as resident.
    with safe_open(entry.file, "pt") as tensors:
        place = (*([] if index is None else [index]), *spans)
        values: Tensor = tensors.get_slice(entry.key)[place] if place else tensors.get_tensor(entry.key)
    for dimension, (cut, span) in enumerate(zip(cuts, spans, strict=True)):
        if cut is not None and not _is_run(cut):
            values = values.index_select(dimension, torch.tensor(cut) - span.start)
    return values


def _is_run(indices: Sequence[int]) -> bool:
    return isinstance(indices, range) and indices.step == 1


def _span(indices: Sequence[int]) -> slice:
    return slice(indices[0], indices[-1] + 1) if _is_run(indices) else slice(min(indices), max(indices) + 1)


def _list(file: Path) -> Iterable[tuple[str, Entry]]:
    try:
        with safe_open(file, "pt") as tensors:
            headers = {key: tensors.get_slice(key) for key in tensors.keys()}  # noqa: SIM118  # Not a dict.
            return [
                (WRAPPERS.sub(r"\1", key), Entry(file, key, tuple(header.get_shape()), header.get_dtype()))
                for key, header in headers.items()
            ]
    except (SafetensorError, OSError) as error:
        raise damaged(file, error) from error
