"""The shape of a draft model's tree."""

import heapq
from collections.abc import Sequence

from draftline_engine.tree import ROOT, Tree
from draftline_kernels.draw import NO_TOKEN

BRANCHES = 2  # Nodes beside the chain of first choices.
RANKS = 1 + BRANCHES


class Growth:
    """Grows a tree by one level for each pass of the draft model.

    The tree is the chain of first choices, to the depth ordered, and the likeliest nodes off it.
    """

    def __init__(self, root_token: int, depth: int) -> None:
        self.fed = Tree(root_token)  # The nodes that the draft model runs, in the order of their slots.
        self.first_unfed = 0
        self._depth = depth
        self._candidates = Tree(root_token)
        self._path_probabilities = [1.0]
        self._chain = [ROOT]
        self._frontier = [ROOT]  # The candidates behind `fed`'s newest nodes.
        self._fed_nodes = {ROOT: ROOT}

    @property
    def is_done(self) -> bool:
        return not self._frontier

    def extend(self, token_ids: Sequence[Sequence[int]], confidences: Sequence[Sequence[float]]) -> None:
        """Take the draft model's ranking after each of the nodes that it has just run."""
        candidates, tip = self._candidates, self._chain[-1]
        level = candidates.depths[self._frontier[0]] + 1
        for parent, tokens, probabilities in zip(self._frontier, token_ids, confidences, strict=True):
            for token, probability in zip(tokens, probabilities, strict=True):
                if token == NO_TOKEN:
                    break
                node = candidates.add(parent, token, probability)
                self._path_probabilities.append(self._path_probabilities[parent] * probability)
                if parent == tip == self._chain[-1]:
                    self._chain.append(node)

        self.first_unfed = len(self.fed)
        self._frontier = [node for node in self._chosen() if candidates.depths[node] == level < self._depth]
        for node in self._frontier:
            parent = self._fed_nodes[candidates.parents[node]]
            self._fed_nodes[node] = self.fed.add(parent, candidates.tokens[node])

    def tree(self) -> Tree:
        return self._candidates.select(self._chosen())

    def _chosen(self) -> list[int]:
        # A parent is at least as likely as its child and wins a tie, so no node comes without it.
        others = (node for node in range(len(self._candidates)) if node not in self._chain)
        return self._chain + heapq.nlargest(BRANCHES, others, key=self._path_probabilities.__getitem__)
