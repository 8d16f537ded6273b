"""Linear layers, for tensor parallelism: each rank holds some of their outputs, or some of their inputs."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate

from draftline_engine.checkpoint.weight_slice import WeightSlice
from draftline_engine.models.weights import Weights
from draftline_kernels import Ops, Rows


class ColumnParallelLinear:
    """Linear layers that have one input, fused where their formats allow. Each rank computes some outputs."""

    def __init__(self, weights: Weights, parts: Sequence[WeightSlice], has_bias: bool = False) -> None:
        self._fused = [
            (*weights.linear(run), weights.constant(*(part.bias for part in run)) if has_bias else None)
            for run in weights.fusible(parts)
        ]

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        results = (
            ops.linear(x if order is None else ops.take_columns(x, order), matrix, bias)
            for matrix, order, bias in self._fused
        )
        return reduce(ops.join, results)


class RowParallelLinear(ColumnParallelLinear):
    """Each rank multiplies some of the inputs, and an all-reduce sums the results."""

    def __init__(self, weights: Weights, part: WeightSlice, has_bias: bool = False) -> None:
        super().__init__(weights, [part], has_bias and weights.shard.rank == 0)
        self._shard = weights.shard

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        return self._shard.reduced(ops, super().__call__(ops, x))


def by_part(fused: WeightSlice, sizes: Sequence[int], heads: range) -> list[WeightSlice]:
    """For a weight in which each head has parts of these sizes in turn: each part's rows, for those heads."""
    return [
        fused.cut([head * sum(sizes) + start + row for head in heads for row in range(size)])
        for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)
    ]
