"""GPTQ and AWQ, which pack levels into 32-bit words, with a scale and a zero point for each group."""

from collections.abc import Mapping, Sequence
from typing import Any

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
from draftline_engine.checkpoint.stored import Stored
from draftline_engine.checkpoint.weight_slice import WeightSlice

AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # Where each of eight outputs lies in their word.


class Gptq(Scheme):
    """`qweight` is [inputs in words, outputs], and `qzeros` is [groups, outputs in words]."""

    def __init__(self, config: Mapping[str, Any], zero_offset: int = 1) -> None:
        """The first format stores each zero point less 1."""
        self._bits, self._group = (
            config.get("bits", config.get("w_bit")),
            config.get("group_size", config.get("q_group_size")),
        )
        if self._bits not in (4, 8):
            raise unsupported("bits", self._bits)
        if not isinstance(self._group, int) or not (self._group > 0 or self._group == -1):
            raise unsupported("group_size", self._group)
        if config.get("rotation"):
            raise unsupported("rotation", config["rotation"])
        self._zero_offset = zero_offset
        self._needs_index = config.get("desc_act") and not config.get("static_groups") and self._group > 0
        self.name = f"{type(self).__name__.lower()} int{self._bits}"
        self.bytes_per_weight = held_bytes(self._bits, max(0, self._group), has_zero_points=True)
        excluded = [rule.removeprefix("-:") for rule in config.get("dynamic") or () if rule.startswith("-:")]
        self.skipped = [
            module_glob(each) for each in (*(config.get("modules_to_not_convert") or ()), *excluded)
        ]

    def _holds(self, files: TensorFiles, name: str) -> bool:
        return name.endswith(".weight") and sibling(name, "qweight") in files

    def _check(self, files: TensorFiles, name: str, size: tuple[int, ...]) -> None:
        (outputs, inputs), (bits, group) = size, self._format(files, name, size)
        groups = ceil_div(inputs, group)
        files.check(sibling(name, "qweight"), self._packed_size(outputs, inputs, bits), WORD)
        files.check(sibling(name, "qzeros"), (groups, ceil_div(outputs * bits, 32)), WORD)
        files.check(sibling(name, "scales"), (groups, outputs))
        if (index_name := sibling(name, "g_idx")) in files or self._needs_index:
            files.check(index_name, (inputs,), ("I32", "I64"))

    def _read(self, files: TensorFiles, part: WeightSlice) -> Stored:
        (bits, group), scales_name = self._format(files, part.name, part.size), sibling(part.name, "scales")
        scales = finite_scales(files, scales_name, files.read(scales_name, None, part.kept_rows).T)
        zeros = self._by_output(files, sibling(part.name, "qzeros"), None, part, bits) + self._zero_offset
        groups = input_groups(files, sibling(part.name, "g_idx"), part, group)
        return from_levels(self._levels(files, part, bits), scales, zeros & (2**bits - 1), bits, groups)

    def _format(self, files: TensorFiles, name: str, size: tuple[int, ...]) -> tuple[int, int]:
        """A layer's bits and group. A config may give some layers their own, which their sizes then tell."""
        outputs, inputs = size
        packed, scales = files.size(sibling(name, "qweight")), files.size(sibling(name, "scales"))
        bits = next((n for n in (4, 8) if self._packed_size(outputs, inputs, n) == packed), self._bits)
        sizes = (self._group if self._group > 0 else inputs, inputs, 256, 128, 64, 32, 16)
        return bits, next((n for n in sizes if (ceil_div(inputs, n), outputs) == scales), sizes[0])

    def _packed_size(self, outputs: int, inputs: int, bits: int) -> tuple[int, int]:
        return ceil_div(inputs * bits, 32), outputs

    def _levels(self, files: TensorFiles, part: WeightSlice, bits: int) -> Tensor:
        words = files.read(
            sibling(part.name, "qweight"), packed_words(part.kept_columns, bits), part.kept_rows
        )
        return fields_at(words.T, part.kept_columns, bits)

    def _by_output(
        self, files: TensorFiles, name: str, rows: range | None, part: WeightSlice, bits: int
    ) -> Tensor:
        """Reads a tensor whose words hold several outputs, as [outputs, rows]."""
        places = self._places(part.kept_rows)
        return fields_at(files.read(name, rows, packed_words(places, bits)), places, bits).T.contiguous()

    def _places(self, outputs: Sequence[int]) -> Sequence[int]:
        return outputs


class Awq(Gptq):
    """Its `qweight` is [inputs, outputs in words], and the outputs of a word are shuffled."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config, zero_offset=0)
        self._needs_index = False
        if self._bits != 4:
            raise unsupported("bits", self._bits)
        for key in ("version", "format"):
            if str(config.get(key) or "gemm").lower() != "gemm":
                raise unsupported(key, config[key])

    def _packed_size(self, outputs: int, inputs: int, bits: int) -> tuple[int, int]:
        return inputs, ceil_div(outputs * 4, 32)

    def _levels(self, files: TensorFiles, part: WeightSlice, bits: int) -> Tensor:
        return self._by_output(files, sibling(part.name, "qweight"), part.kept_columns, part, bits)

    def _places(self, outputs: Sequence[int]) -> Sequence[int]:
        return [output // 8 * 8 + AWQ_PLACES[output % 8] for output in outputs]


def gptq_scheme(config: Mapping[str, Any]) -> Gptq:
    layout = config.get("checkpoint_format") or config.get("format") or "gptq"
    if layout not in ("gptq", "gptq_v2") or config.get("is_marlin_format"):
        raise unsupported("checkpoint_format", "marlin" if config.get("is_marlin_format") else layout)
    return Gptq(config, zero_offset=int(layout == "gptq"))


def auto_round_scheme(config: Mapping[str, Any]) -> Gptq:
    """auto-round's own format is one of the others under another name."""
    if config.get("data_type", "int") != "int":
        raise unsupported("data_type", config["data_type"])
    match layout := config.get("packing_format", "auto_round:auto_gptq"):
        case "auto_round:auto_gptq":
            return Gptq(config)
        case "auto_round" | "auto_round:gptqmodel":
            return Gptq(config, zero_offset=0)
        case "auto_round:auto_awq":
            return Awq(config)
    raise unsupported("packing_format", layout)
