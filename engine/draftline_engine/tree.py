"""Trees of drafted tokens."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from draftline_kernels import MASK_BITS

ROOT = 0
MAX_NODES = MASK_BITS  # With the root.


class Candidates(NamedTuple):
    """A tree as callers see it: no root, and -1 for a parent that is the root."""

    tokens: Sequence[int]
    parents: Sequence[int]
    probabilities: Sequence[float] = ()

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "Candidates":
        return cls(tokens, range(-1, len(tokens) - 1))

    def paths(self) -> list[tuple[int, ...]]:
        """For each candidate, the indices that lead from the root to it."""
        paths: list[tuple[int, ...]] = []
        for index, parent in enumerate(self.parents):
            paths.append((*paths[parent], index) if parent >= 0 else (index,))
        return paths

    @property
    def depth(self) -> int:
        return max(map(len, self.paths()), default=0)

    def mask_of(self, accepted: Sequence[int]) -> list[bool]:
        """Marks one path that spells the accepted tokens."""
        spelling = (path for path in self.paths() if [self.tokens[i] for i in path] == list(accepted))
        path = next(spelling, ())
        return [index in path for index in range(len(self.tokens))]


class Tree:
    """Node 0 is the root, which holds the newest committed token. Parents come before children."""

    __slots__ = ("_children", "depths", "masks", "parents", "probabilities", "sources", "tokens")

    def __init__(self, root_token: int) -> None:
        self.tokens = [root_token]
        self.parents = [-1]
        self.depths = [0]
        self.probabilities = [1.0]  # The estimated chance that a node is accepted if its parent is.
        self.sources = [""]  # The drafter that was surest of each node.
        self.masks = [1]  # One bit for the node, and one for each ancestor.
        self._children: dict[tuple[int, int], int] = {}

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "Tree":
        """The first token is the root's."""
        tree = cls(tokens[0])
        for parent, token in enumerate(tokens[1:]):
            tree.add(parent, token)
        return tree

    @classmethod
    def from_candidates(cls, root_token: int, candidates: Candidates) -> "Tree":
        tree = cls(root_token)
        nodes = [ROOT]
        for token, parent in zip(candidates.tokens, candidates.parents, strict=True):
            nodes.append(tree.add(nodes[parent + 1], token))
        return tree

    def to_candidates(self) -> Candidates:
        return Candidates(self.tokens[1:], [node - 1 for node in self.parents[1:]], self.probabilities[1:])

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def depth(self) -> int:
        return max(self.depths)

    def add(self, parent: int, token: int, probability: float = 1.0, source: str = "") -> int:
        """The parent's child that holds the token, made if there is none."""
        size = len(self.tokens)
        if (node := self._children.setdefault((parent, token), size)) == size:
            self.tokens.append(token)
            self.parents.append(parent)
            self.depths.append(self.depths[parent] + 1)
            self.probabilities.append(probability)
            self.sources.append(source)
            self.masks.append(self.masks[parent] | 1 << node)
        return node

    def child(self, parent: int, token: int) -> int | None:
        return self._children.get((parent, token))

    def tokens_to(self, node: int) -> list[int]:
        """The drafted tokens from below the root down to the node."""
        return [self.tokens[n] for n in range(1, node + 1) if self.masks[node] >> n & 1]

    def walk(self, chosen: Sequence[int]) -> list[int]:
        """The root and the accepted nodes, given the target's token after each node."""
        path = [ROOT]
        while (node := self._children.get((path[-1], chosen[path[-1]]))) is not None:
            path.append(node)
        return path

    def select(self, nodes: Iterable[int], root: int = ROOT) -> "Tree":
        """A tree of those of `nodes` that lead up to `root` through each other."""
        tree, renumbered = Tree(self.tokens[root]), {root: ROOT}
        for node in sorted(nodes):
            if (parent := renumbered.get(self.parents[node])) is not None:
                renumbered[node] = tree.add(
                    parent, self.tokens[node], self.probabilities[node], self.sources[node]
                )
        return tree

    def below(self, node: int) -> "Tree":
        return self.select(range(len(self)), node)

    def cut(self, depth: int, size: int) -> "Tree":
        """The first `size` nodes, root included, among those at most `depth` deep."""
        if self.depth <= depth and len(self) <= size:
            return self
        return self.select([node for node in range(len(self)) if self.depths[node] <= depth][:size])
