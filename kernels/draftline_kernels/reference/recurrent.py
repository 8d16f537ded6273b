"""Recurrent states in fp32, and the gated delta rule over them, one token at a time."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from draftline_kernels.block_bytes import BlockBytes
from draftline_kernels.recurrent import NONE, NORM_EPSILON, TAPS, DeltaWeights, StateLayout
from draftline_kernels.step import Step


class ReferenceStates:
    def __init__(self, layout: StateLayout, states: int, entries: int) -> None:
        self.layout = layout
        self.states = torch.empty(states, layout.layers, layout.value_heads, layout.state_size)
        self.entries = torch.empty(entries, layout.layers, layout.value_heads, layout.entry_size)
        self._bytes = BlockBytes([self.states[None]], block_size=1)

    def update(self, updates: Sequence[int]) -> None:
        for source, destination, entry in zip(updates[::3], updates[1::3], updates[2::3], strict=True):
            self.states[destination] = 0 if source == NONE else self.states[source]
            if entry != NONE:
                self._update(self.states[destination], self.entries[entry])

    def read_state(self, state: int) -> NDArray[np.uint8]:
        return self._bytes.read(state)

    def write_state(self, state: int, data: NDArray[np.uint8]) -> None:
        self._bytes.write(state, data)

    def delta_rule(self, step: Step, x: Tensor, gates: Tensor, layer: int, weights: DeltaWeights) -> Tensor:
        states, entries, results = self.states[:, layer], self.entries[:, layer], []
        for request, rows in enumerate(pairwise(step.row_starts.tolist())):
            own, nodes = states[int(step.states[request])], step.node_entries[request].tolist()
            for row in range(*rows):
                mask = int(step.masks[row])
                path = [entry for node, entry in enumerate(nodes) if mask >> node & 1]
                state = own.clone()
                for ancestor in path[:-1]:
                    self._update(state, entries[ancestor])
                result, entry = self._evaluate(state, x[row], gates[row], weights)
                results.append(result)
                if path:
                    entries[path[-1], :, : entry.shape[1]] = entry
                else:
                    self._update(own, entry)
                if (saved := int(step.saved_states[row])) != NONE:
                    states[saved] = own
        return torch.stack(results).flatten(1)

    def _evaluate(
        self, state: Tensor, x: Tensor, gates: Tensor, weights: DeltaWeights
    ) -> tuple[Tensor, Tensor]:
        """A token's result and its log entry, each [value_heads, ...]."""
        key_dim, value_dim = self.layout.key_dim, self.layout.value_dim
        matrix, window = self._parts(state)
        x, z = x.tensor_split([weights.convolution.shape[1]])
        inputs, taps = self._by_value_head(x), self._by_value_head(weights.convolution).transpose(0, 1)
        mixed = functional.silu((torch.cat([window, inputs[:, None]], dim=1) * taps).sum(1))
        query, key, value = mixed.split([key_dim, key_dim, value_dim], dim=1)
        query, key = (
            each * (each.square().sum(1, keepdim=True) + NORM_EPSILON).rsqrt() for each in (query, key)
        )

        b, a = gates.chunk(2)
        decay = (-weights.log_rates.exp() * functional.softplus(a + weights.step_biases)).exp()[:, None]
        delta = b.sigmoid()[:, None] * (value - decay * torch.einsum("hk,hkv->hv", key, matrix))
        result = (
            decay * torch.einsum("hk,hkv->hv", query, matrix) + (query * key).sum(1, keepdim=True) * delta
        )
        result = functional.rms_norm(result * key_dim**-0.5, [value_dim], weights.norm, weights.epsilon)
        return result * functional.silu(z.view_as(result)), torch.cat([inputs, key, delta, decay], dim=1)

    def _update(self, state: Tensor, entry: Tensor) -> None:
        sizes = [self.layout.channels, self.layout.key_dim, self.layout.value_dim, 1]
        inputs, key, delta, decay = entry[..., : sum(sizes)].split(sizes, dim=-1)
        matrix, window = self._parts(state)
        matrix[:] = decay[..., None] * matrix + key[..., None] * delta[..., None, :]
        window[:] = torch.cat([window[..., 1:, :], inputs[..., None, :]], dim=-2)

    def _parts(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the matrices and the windows."""
        key_dim, size = self.layout.key_dim, self.layout.key_dim * self.layout.value_dim
        window = state[..., size : size + (TAPS - 1) * self.layout.channels]
        return state[..., :size].unflatten(-1, (key_dim, -1)), window.unflatten(-1, (TAPS - 1, -1))

    def _by_value_head(self, x: Tensor) -> Tensor:
        """From [..., queries + keys + values] to [..., value_heads, channels]."""
        layout, keys = self.layout, self.layout.key_heads * self.layout.key_dim
        *shared, values = x.tensor_split([keys, 2 * keys], dim=-1)
        group = layout.value_heads // layout.key_heads
        repeated = (
            each.unflatten(-1, (layout.key_heads, -1)).repeat_interleave(group, -2) for each in shared
        )
        return torch.cat([*repeated, values.unflatten(-1, (layout.value_heads, -1))], dim=-1)
