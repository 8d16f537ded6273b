"""Records a forward pass as a native program, so that a step costs one call from Python."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftline_kernels.cpu import _native
from draftline_kernels.ops import PLAIN_EXPERTS, ExpertOptions, Gating, Ops, Routing
from draftline_kernels.recurrent import DeltaWeights


@dataclass(frozen=True)
class Buffer:
    """A placeholder for activations while a pass is recorded. Each step sets the number of rows."""

    index: int
    width: int
    outputs_only: bool

    @property
    def view(self) -> tuple[int, int, bool]:
        return self.index, self.width, self.outputs_only


class Recorder(Ops[Buffer]):
    def __init__(
        self,
        program: _native.Program,
        kv_caches: Sequence[_native.KvCache],
        states: _native.StateCache | None,
    ) -> None:
        self._recurrent_width = states.value_width if states else 0
        self._program = program
        self._cache_by_layer = [kv_cache for kv_cache in kv_caches for _ in range(kv_cache.layers)]
        self._new_indices = itertools.count()
        self._free_indices: list[int] = []

    def _buffer(self, width: int, outputs_only: bool) -> Buffer:
        index = self._free_indices.pop() if self._free_indices else next(self._new_indices)
        buffer = Buffer(index, width, outputs_only)
        # Once the model drops a value, no later call can read it, so its buffer is reused by later layers.
        weakref.finalize(buffer, self._free_indices.append, index)
        return buffer

    def embed(self, table: _native.Matrix) -> Buffer:
        y = self.blank(table.inputs)
        self._program.embed(table, False, y.view)
        return y

    def embed_positions(self, table: _native.Matrix) -> Buffer:
        y = self.blank(table.inputs)
        self._program.embed(table, True, y.view)
        return y

    def blank(self, width: int) -> Buffer:
        return self._buffer(width, outputs_only=False)

    def linear(self, x: Buffer, weight: _native.Matrix, bias: Tensor | None = None) -> Buffer:
        y = self._buffer(weight.outputs, x.outputs_only)
        self._program.linear(x.view, weight, _optional(bias), y.view)
        return y

    def linear_by_head(self, x: Buffer, stack: _native.Matrix) -> Buffer:
        y = self._buffer(stack.count * stack.outputs, x.outputs_only)
        self._program.linear(x.view, stack, None, y.view)
        return y

    def mix_experts(
        self,
        x: Buffer,
        scores: Buffer,
        bias: Tensor,
        routing: Routing,
        gate_up: _native.Matrix,
        down: _native.Matrix,
        options: ExpertOptions = PLAIN_EXPERTS,
    ) -> Buffer:
        widths = gate_up.count, max(x.width, gate_up.outputs), max(x.width, gate_up.outputs), down.outputs
        weights, first_temp, second_temp, y = (self._buffer(width, x.outputs_only) for width in widths)
        self._program.route(
            scores.view, bias.numpy(), routing, options.softmax, _optional(options.scales), weights.view
        )
        temporaries = first_temp.view, second_temp.view
        biases = _optional(options.gate_up_bias), _optional(options.down_bias)
        self._program.mix_experts(
            x.view, weights.view, gate_up, down, options.gating, *biases, temporaries, y.view
        )
        return y

    def rms_norm(self, x: Buffer, weight: Tensor, epsilon: float) -> Buffer:
        y = self._buffer(x.width, x.outputs_only)
        self._program.rms_norm(x.view, None, weight.numpy(), epsilon, y.view)
        return y

    def add_rms_norm(self, x: Buffer, residual: Buffer, weight: Tensor, epsilon: float) -> Buffer:
        y = self._buffer(x.width, x.outputs_only)
        self._program.rms_norm(residual.view, x.view, weight.numpy(), epsilon, y.view)
        return y

    def rms_norm_heads(self, x: Buffer, weight: Tensor, head_width: int, epsilon: float) -> Buffer:
        self._program.rms_norm_heads(x.view, weight.numpy(), head_width, epsilon)
        return x

    def add_layer_norm(
        self, x: Buffer, residual: Buffer, weight: Tensor, bias: Tensor, epsilon: float
    ) -> Buffer:
        y = self._buffer(x.width, x.outputs_only)
        self._program.layer_norm(residual.view, x.view, weight.numpy(), bias.numpy(), epsilon, y.view)
        return y

    def gelu(self, x: Buffer) -> Buffer:
        y = self._buffer(x.width, x.outputs_only)
        self._program.gelu(x.view, y.view)
        return y

    def gated(self, x: Buffer, gating: Gating) -> Buffer:
        y = self._buffer(x.width // 2, x.outputs_only)
        self._program.gated(x.view, gating, y.view)
        return y

    def add(self, x: Buffer, residual: Buffer) -> Buffer:
        y = self._buffer(x.width, x.outputs_only)
        self._program.add(x.view, residual.view, y.view)
        return y

    def scale(self, x: Buffer, factors: Tensor) -> Buffer:
        y = self._buffer(x.width, x.outputs_only)
        self._program.scale(x.view, factors.numpy(), y.view)
        return y

    def sigmoid_gate(self, x: Buffer, gates: Buffer) -> Buffer:
        y = self._buffer(x.width, x.outputs_only)
        self._program.sigmoid_gate(x.view, gates.view, y.view)
        return y

    def softcap(self, x: Buffer, cap: float) -> Buffer:
        y = self._buffer(x.width, x.outputs_only)
        self._program.softcap(x.view, cap, y.view)
        return y

    def rotate_and_store(self, qkv: Buffer, layer: int, rotary: Tensor) -> Buffer:
        y = self.blank(qkv.width - self._cache_by_layer[layer].slot_width)
        self._program.rotate_and_store(qkv.view, layer, rotary.numpy(), y.view)
        return y

    def rotate(self, queries: Buffer, layer: int, rotary: Tensor) -> Buffer:
        y = self.blank(queries.width)
        self._program.rotate_and_store(queries.view, layer, rotary.numpy(), y.view)
        return y

    def attend(self, queries: Buffer, layer: int, scale: float, sinks: Tensor | None = None) -> Buffer:
        kv_cache = self._cache_by_layer[layer]
        y = self.blank(queries.width // kv_cache.key_dim * kv_cache.value_dim)
        self._program.attend(queries.view, layer, scale, _optional(sinks), y.view)
        return y

    def delta_rule(self, x: Buffer, gates: Buffer, layer: int, weights: DeltaWeights) -> Buffer:
        y = self.blank(self._recurrent_width)
        convolution, log_rates, step_biases, norm = (constant.numpy() for constant in weights[:4])
        self._program.delta_rule(
            x.view, gates.view, layer, convolution, log_rates, step_biases, norm, weights.epsilon, y.view
        )
        return y

    def outputs(self, x: Buffer) -> Buffer:
        y = self._buffer(x.width, outputs_only=True)
        self._program.outputs(x.view, y.view)
        return y

    def columns(self, x: Buffer, start: int, stop: int) -> Buffer:
        y = self._buffer(stop - start, x.outputs_only)
        self._program.columns(x.view, start, y.view)
        return y

    def take_columns(self, x: Buffer, order: Tensor) -> Buffer:
        y = self._buffer(len(order), x.outputs_only)
        self._program.take_columns(x.view, order.numpy(), y.view)
        return y

    def join(self, first: Buffer, second: Buffer, heads: int = 1) -> Buffer:
        y = self._buffer(first.width + second.width, first.outputs_only)
        self._program.join(first.view, second.view, heads, y.view)
        return y

    def apply(self, x: Buffer, function: Callable[[Tensor], object]) -> None:
        self._program.pause(x.view, lambda rows: function(torch.from_numpy(rows)))


def _optional(constant: Tensor | None) -> NDArray[np.float32] | None:
    return None if constant is None else constant.numpy()
