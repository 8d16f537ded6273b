"""Work for a model, with no scheduler."""

import random

from draftline_engine.kv_cache.block_pool import BlockPool
from draftline_engine.runner.forward_batch import Span
from draftline_engine.runner.model_runner import new_table
from draftline_engine.tree import Tree

TOKENS = 50  # Every vocabulary has these.


def random_tokens(count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(TOKENS), k=count)


def binary_tree(nodes: int) -> Tree:
    tree = Tree(0)
    for node in range(1, nodes):
        tree.add((node - 1) // 2, node)
    return tree


def span_after(pool: BlockPool, cached: int, new: int, nodes: int) -> Span:
    """Rows that follow `cached` slots, whatever those hold."""
    table = new_table(pool, "")
    if not table.reserve(cached + new + nodes):
        raise MemoryError("the pool is too small for this measurement")
    table.num_computed_tokens = cached
    return Span(table, random_tokens(new), binary_tree(nodes) if nodes else None)
