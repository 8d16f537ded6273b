"""Reads tensors from safetensors files, sharded or not."""

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftline_engine.errors import LoadError, first_line

FLOAT_TYPES = ("BF16", "F16", "F32", "F64")


class WeightFiles:
    def __init__(self, folder: Path, expected: Mapping[str, tuple[int, ...]]) -> None:
        """Checks the files' headers against the names and sizes that the config calls for."""
        self._files: dict[str, Path] = {}
        for file in _list_files(folder):
            try:
                with safe_open(file, "pt") as tensors:
                    for name in expected.keys() & tensors.keys():
                        header = tensors.get_slice(name)
                        _check(file, name, tuple(header.get_shape()), header.get_dtype(), expected[name])
                        self._files[name] = file
            except (SafetensorError, OSError) as error:
                raise LoadError(
                    f"{file} is missing, cut short or damaged ({first_line(error)}): "
                    f"delete {file.resolve()} and download the model again"
                ) from error
        if missing := expected.keys() - self._files.keys():
            raise LoadError(
                f"the weights in {folder} lack {min(missing)}, which config.json calls for: "
                "check that both come from the same model"
            )

    def read(self, name: str) -> Tensor:
        # Opened for each tensor: the pages of a file that stayed mapped would count as resident.
        with safe_open(self._files[name], "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(name)
        return tensor


def _list_files(folder: Path) -> list[Path]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists():
        return [whole]
    if not index.exists():
        raise LoadError(f"{folder} has no {whole.name}: only safetensors weights are read, so convert others")
    try:
        return sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise LoadError(f"{index} is damaged ({first_line(error)}): download the model again") from error


def _check(file: Path, name: str, size: tuple[int, ...], dtype: str, expected: tuple[int, ...]) -> None:
    if dtype not in FLOAT_TYPES:
        raise LoadError(f"{name} in {file} holds {dtype}: use a checkpoint that is not quantized")
    if size != expected:
        raise LoadError(
            f"{name} in {file} is {list(size)}, and config.json calls for {list(expected)}: "
            "check that both come from the same model"
        )
