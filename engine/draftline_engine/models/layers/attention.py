"""Grouped-query attention (GQA). Multi-head attention is the case with one query head in each group."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from draftline_engine.errors import Unsupported
from draftline_engine.models.layers.transforms import Transform
from draftline_engine.models.support import positive_int
from draftline_engine.models.weights import Shard
from draftline_kernels import CacheLayout, Ops, Rows


class Heads(NamedTuple):
    """One layer's heads, and the rows of their projections that this rank holds."""

    queries: int
    keys: int
    dim: int
    own_queries: range
    own_keys: range

    @classmethod
    def of(cls, queries: int, keys: int, dim: int, shard: Shard) -> "Heads":
        if queries % keys:
            raise Unsupported("a num_key_value_heads that does not divide num_attention_heads")
        dim = positive_int("head_dim", dim)
        own_queries = shard.split(queries, "num_attention_heads", dim)
        if shard.world_size % keys == 0:
            # With more ranks than KV heads, each head is held by all the ranks that have its queries.
            shard = Shard(shard.rank * keys // shard.world_size, keys)
        return cls(queries, keys, dim, own_queries, shard.split(keys, "num_key_value_heads", dim))

    def cache_layout(self, window: int) -> CacheLayout:
        keys, group = len(self.own_keys) // self.dim, len(self.own_queries) // len(self.own_keys)
        return CacheLayout(1, keys, self.dim, self.dim, group, window=window)


@dataclass(frozen=True)
class GQA:
    qkv: Transform
    output: Transform
    head_norms: Tensor | None  # For the queries, then the keys, and then any values that have one.
    rotary: Tensor
    head_dim: int
    epsilon: float
    cache_layer: int = 0
    scale: float | None = None  # By default, the inverse root of `head_dim`.
    sinks: Tensor | None = None
    borrows_cache: bool = False  # `qkv` yields only queries, for an earlier layer's keys and values.

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        x = self.qkv(ops, x)
        if self.head_norms is not None:
            x = ops.rms_norm_heads(x, self.head_norms, self.head_dim, self.epsilon)
        x = (ops.rotate if self.borrows_cache else ops.rotate_and_store)(x, self.cache_layer, self.rotary)
        return ops.attend(x, self.cache_layer, self.scale or self.head_dim**-0.5, self.sinks)
