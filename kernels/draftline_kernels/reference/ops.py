"""Every operation in fp32, written for clarity and not for speed."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from draftline_kernels.ops import PLAIN_EXPERTS, ExpertOptions, Gating, Ops, Routing
from draftline_kernels.recurrent import DeltaWeights
from draftline_kernels.reference.kv_cache import PagedStep, ReferenceKvCache
from draftline_kernels.reference.recurrent import ReferenceStates
from draftline_kernels.step import Step


class ReferenceOps(Ops[Tensor]):
    def __init__(
        self,
        step: Step,
        kv_cache: ReferenceKvCache,
        window_cache: ReferenceKvCache | None,
        states: ReferenceStates | None,
    ) -> None:
        self._step = step
        self._recurrent_layers = [states] * states.layout.layers if states else []
        self._layers = [
            (paged, layer)
            for paged in [
                PagedStep(step, kv_cache),
                *([PagedStep(step.windowed, window_cache)] if window_cache else []),
            ]
            for layer in range(paged.kv_cache.layout.layers)
        ]

    def embed(self, table: list[Tensor]) -> Tensor:
        return table[0][self._step.token_ids.tolist()]

    def embed_positions(self, table: list[Tensor]) -> Tensor:
        return table[0][self._step.positions.tolist()]

    def blank(self, width: int) -> Tensor:
        return torch.empty(len(self._step.token_ids), width)

    def linear(self, x: Tensor, weight: list[Tensor], bias: Tensor | None = None) -> Tensor:
        return functional.linear(x, weight[0], bias)

    def linear_by_head(self, x: Tensor, stack: list[Tensor]) -> Tensor:
        return torch.cat(list(map(functional.linear, x.chunk(len(stack), dim=1), stack)), dim=1)

    def mix_experts(
        self,
        x: Tensor,
        scores: Tensor,
        bias: Tensor,
        routing: Routing,
        gate_up: list[Tensor],
        down: list[Tensor],
        options: ExpertOptions = PLAIN_EXPERTS,
    ) -> Tensor:
        def project(x: Tensor, stack: list[Tensor], biases: Tensor | None, expert: int) -> Tensor:
            return functional.linear(
                x, stack[expert], None if biases is None else biases.view(len(stack), -1)[expert]
            )

        y = torch.zeros(len(x), len(down[0]))
        for expert, weights in enumerate(_route(scores, bias, routing, options).T):
            rows = weights != 0
            inner = self.gated(project(x[rows], gate_up, options.gate_up_bias, expert), options.gating)
            y[rows] += weights[rows, None] * project(inner, down, options.down_bias, expert)
        return y

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return self.rms_norm(residual.add_(x), weight, epsilon)

    def rms_norm_heads(self, x: Tensor, weight: Tensor, head_width: int, epsilon: float) -> Tensor:
        heads = x[:, : len(weight)].unflatten(1, (-1, head_width))
        heads[:] = self.rms_norm(heads, weight.view(-1, head_width), epsilon)
        return x

    def add_layer_norm(
        self, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, epsilon: float
    ) -> Tensor:
        return functional.layer_norm(residual.add_(x), weight.shape, weight, bias, epsilon)

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x, approximate="tanh")

    def gated(self, x: Tensor, gating: Gating) -> Tensor:
        slope, cubic, limit, shift = gating
        gate, up = x.clamp(max=limit).chunk(2, dim=-1)
        return gate * torch.sigmoid(slope * (gate + cubic * gate**3)) * (up.clamp(min=-limit) + shift)

    def add(self, x: Tensor, residual: Tensor) -> Tensor:
        return residual + x

    def scale(self, x: Tensor, factors: Tensor) -> Tensor:
        return x * factors

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return x * gates.sigmoid()

    def softcap(self, x: Tensor, cap: float) -> Tensor:
        return cap * (x / cap).tanh()

    def rotate_and_store(self, qkv: Tensor, layer: int, rotary: Tensor) -> Tensor:
        paged, index = self._layers[layer]
        layout = paged.kv_cache.layout
        values_start = qkv.shape[1] - layout.heads * (layout.head_width - layout.key_width)
        # Queries, then keys.
        heads = self.rotate(qkv[:, :values_start], layer, rotary).unflatten(1, (-1, layout.key_width))
        values = qkv[:, values_start:].unflatten(1, (layout.heads, layout.head_width - layout.key_width))
        paged.kv_cache.store(index, paged.step.slots.tolist(), heads[:, -layout.heads :], values)
        return torch.flatten(heads[:, : -layout.heads], 1)

    def rotate(self, queries: Tensor, layer: int, rotary: Tensor) -> Tensor:
        heads = queries.unflatten(1, (-1, self._layers[layer][0].kv_cache.layout.key_width))
        cos, sin = rotary[self._step.positions.tolist()].split(1, dim=1)  # [rows, 1, n]
        n = rotary.shape[-1]
        first, second, nope = heads[..., :n], heads[..., n : 2 * n], heads[..., 2 * n :]
        return torch.cat([first * cos - second * sin, second * cos + first * sin, nope], dim=-1).flatten(1)

    def attend(self, queries: Tensor, layer: int, scale: float, sinks: Tensor | None = None) -> Tensor:
        paged, index = self._layers[layer]
        return paged.attend(queries, index, scale, sinks)

    def delta_rule(self, x: Tensor, gates: Tensor, layer: int, weights: DeltaWeights) -> Tensor:
        return self._recurrent_layers[layer].delta_rule(self._step, x, gates, layer, weights)

    def outputs(self, x: Tensor) -> Tensor:
        return x[self._step.output_rows.tolist()]

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return x[:, start:stop].clone()

    def take_columns(self, x: Tensor, order: Tensor) -> Tensor:
        return x[:, order.int()]

    def join(self, first: Tensor, second: Tensor, heads: int = 1) -> Tensor:
        return torch.cat([x.unflatten(1, (heads, -1)) for x in (first, second)], dim=2).flatten(1)

    def apply(self, x: Tensor, function: Callable[[Tensor], object]) -> None:
        function(x)


def _route(scores: Tensor, bias: Tensor, routing: Routing, options: ExpertOptions) -> Tensor:
    """The MoE routing weights, [rows, experts]. An expert that a row does not take has weight 0."""
    affinities = (scores + bias).softmax(1) if options.softmax else scores.sigmoid()
    selection_scores = ((scores if options.softmax else affinities) + bias).unflatten(1, (routing.groups, -1))
    is_chosen_group = _is_among_best(selection_scores.topk(2).values.sum(2), routing.chosen_groups)
    selection_scores = selection_scores.masked_fill(~is_chosen_group[..., None], -torch.inf).flatten(1)
    weights = affinities * _is_among_best(selection_scores, routing.chosen)
    if routing.normalizes:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    if options.scales is not None:
        weights *= options.scales
    return functional.pad(weights * routing.scale, (0, routing.shared), value=1)


def _is_among_best(values: Tensor, count: int) -> Tensor:
    """A mask of each row's `count` largest values. The lower index wins a tie."""
    return values.argsort(dim=1, descending=True, stable=True).argsort(dim=1) < count
