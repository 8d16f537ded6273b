"""Records a forward pass as a native program, so that a step costs one call from Python."""

import itertools
import weakref
from dataclasses import dataclass

from torch import Tensor

from draftline_kernels.backend import Ops
from draftline_kernels.cpu import _native


@dataclass(frozen=True)
class Buffer:
    """Stands for activations while a pass is recorded. The rows are counted at each step."""

    index: int
    width: int
    outputs_only: bool

    @property
    def view(self) -> tuple[int, int, bool]:
        return self.index, self.width, self.outputs_only


class Recorder(Ops[Buffer]):
    def __init__(self, program: _native.Program, cache: _native.Cache) -> None:
        self._program = program
        self._cache = cache
        self._new_indices = itertools.count()
        self._free_indices: list[int] = []

    def _buffer(self, width: int, outputs_only: bool) -> Buffer:
        index = self._free_indices.pop() if self._free_indices else next(self._new_indices)
        buffer = Buffer(index, width, outputs_only)
        # Once the model drops a value, no later call reads it: a few buffers serve every layer.
        weakref.finalize(buffer, self._free_indices.append, index)
        return buffer

    def embed(self, table: _native.Matrix) -> Buffer:
        y = self._buffer(table.inputs, outputs_only=False)
        self._program.embed(table, y.view)
        return y

    def linear(self, x: Buffer, weight: _native.Matrix, bias: Tensor | None = None) -> Buffer:
        y = self._buffer(weight.outputs, x.outputs_only)
        self._program.linear(x.view, weight, None if bias is None else bias.numpy(), y.view)
        return y

    def rms_norm(self, x: Buffer, weight: Tensor, epsilon: float) -> Buffer:
        y = self._buffer(x.width, x.outputs_only)
        self._program.rms_norm(x.view, None, weight.numpy(), epsilon, y.view)
        return y

    def add_rms_norm(self, x: Buffer, residual: Buffer, weight: Tensor, epsilon: float) -> Buffer:
        y = self._buffer(x.width, x.outputs_only)
        self._program.rms_norm(residual.view, x.view, weight.numpy(), epsilon, y.view)
        return y

    def gated_silu(self, x: Buffer) -> Buffer:
        y = self._buffer(x.width // 2, x.outputs_only)
        self._program.gated_silu(x.view, y.view)
        return y

    def rotate_and_store(self, qkv: Buffer, layer: int, rotary: Tensor) -> Buffer:
        cache = self._cache
        y = self._buffer(qkv.width - cache.heads * (cache.key_width + cache.value_width), False)
        self._program.rotate_and_store(qkv.view, layer, rotary.numpy(), y.view)
        return y

    def attend(self, queries: Buffer, layer: int, scale: float) -> Buffer:
        y = self._buffer(queries.width // self._cache.key_width * self._cache.value_width, False)
        self._program.attend(queries.view, layer, scale, y.view)
        return y

    def outputs(self, x: Buffer) -> Buffer:
        y = self._buffer(x.width, outputs_only=True)
        self._program.outputs(x.view, y.view)
        return y
