"""The candidate trees of all the requests in one step, held as arrays."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import compress
from typing import NamedTuple

import numpy as np

from draftline_engine.constraints.guide import Guide
from draftline_engine.runner.work import Work
from draftline_engine.scheduling.request_state import RequestState
from draftline_engine.speculation.arrays import Flags, Floats, Ints, pack, unpack
from draftline_engine.speculation.calibration import Calibration, Siblings
from draftline_engine.speculation.contexts import CONTEXT_LENGTH, contexts_of
from draftline_engine.tree import ROOT, Tree
from draftline_kernels.draw import NO_TOKEN, Draw, noise_of


class Guesses(NamedTuple):
    """A drafter's confidence that each token follows its parent node. Repeats of a pair add up."""

    parents: Ints
    tokens: Ints
    confidences: Floats
    work: Work = Work()  # Of the forward pass that made them, if any.

    @classmethod
    def of(cls, entries: Iterable[tuple[int, int, float]]) -> "Guesses":
        parents, tokens, confidences = np.array(list(entries), float).reshape(-1, 3).T
        return cls(parents.astype(np.int64), tokens.astype(np.int64), confidences)


class Chains(NamedTuple):
    """A draft model's guesses after some roots, then after each root's first guess, and so on."""

    roots: Ints
    tokens: Ints  # [roots, depth, guesses], with `NO_TOKEN` past a chain's end.
    confidences: Floats
    work: Work  # Of the mean pass.


NO_GUESSES = Guesses.of([])
OF_MODEL = 1  # The column of `is_asked` for the draft model. The other is for the lookups.


class DraftBatch:
    """Each request's draft is a tree of candidates, far larger than the part that the target will check.

    Node `i` is the root of draft `i`, and its own parent. Any other node comes after its parent.
    """

    def __init__(
        self, depths: Mapping[RequestState, int], calibration: Calibration, is_shown: bool = False
    ) -> None:
        self.is_shown = is_shown  # Proposals: callers see them, so they may not draw on other requests.
        self._calibration = calibration

        # For each draft.
        self.states = list(depths)
        self.max_depths: Ints = np.array(list(depths.values()), np.int64)
        self.lengths: Ints = np.array([len(state.tokens) for state in depths], np.int64)
        self.is_declined: Flags = np.zeros(len(depths), bool)  # The draft model has no guesses in this step.
        self.is_waiting: Flags = np.zeros(len(depths), bool)  # But it is catching up, for a later one.
        self.is_guided: Flags = np.array([state.guide is not None for state in depths], bool)
        self._seeds: Ints = np.array([state.sampler.seed for state in depths], np.int64)
        self._temperatures: Floats = np.array([state.sampler.temperature for state in depths], float)

        # For each node.
        self.owners: Ints = np.arange(len(depths))
        self.parents: Ints = np.arange(len(depths))
        self.depths: Ints = np.zeros(len(depths), np.int64)
        self.contexts: Ints = contexts_of(state.tokens for state in depths)  # Each ends with its own token.
        self.probabilities: Floats = np.ones(len(depths))  # That a node is accepted if its parent is.
        self.path_probabilities: Floats = np.ones(len(depths))  # That it and its ancestors are accepted.
        self.is_asked: Flags = np.zeros((len(depths), 2), bool)
        self._confidences: Floats = np.zeros((len(depths), len(calibration.drafters)))
        self._noise: Floats = np.zeros(len(depths))

    def __len__(self) -> int:
        return len(self.parents)

    @property
    def tokens(self) -> Ints:
        return self.contexts[:, -1]

    def tokens_to(self, node: int) -> list[int]:
        """The drafted tokens from below the root down to the node."""
        path: list[int] = self.contexts[node, CONTEXT_LENGTH - self.depths[node] :].tolist()
        return path

    def state_at(self, node: int) -> RequestState:
        return self.states[int(self.owners[node])]

    def guide_at(self, node: int) -> Guide | None:
        return self.state_at(node).guide_after(self.tokens_to(node))

    def draw_at(self, node: int) -> Draw:
        """How the target will pick the token that follows the node."""
        state, path = self.state_at(node), self.tokens_to(node)
        return state.draw(Tree.chain([state.tokens[-1], *path]), len(path))

    def states_of_model(self) -> list[RequestState]:
        """Those that the draft model was asked about."""
        return list(compress(self.states, self.is_asked[:, OF_MODEL]))

    def by_draft(self, nodes: Ints) -> dict[int, list[int]]:
        grouped = defaultdict(list)
        for draft, node in zip(self.owners[nodes].tolist(), nodes.tolist(), strict=True):
            grouped[draft].append(node)
        return grouped

    def children_of(self, nodes: Ints) -> Ints:
        is_given = np.zeros(len(self), bool)
        is_given[nodes] = True
        return np.flatnonzero(is_given[self.parents[len(self.states) :]]) + len(self.states)

    def best_child_probabilities(self) -> Floats:
        """For each node. It is 0 for a leaf."""
        best, roots = np.zeros(len(self)), len(self.states)
        np.maximum.at(best, self.parents[roots:], self.probabilities[roots:])
        return best

    def likeliest_first(self, nodes: Ints) -> Ints:
        """Given in ascending order, a parent still comes before its children."""
        return nodes[np.argsort(-self.path_probabilities[nodes], kind="stable")]

    def merge(self, guesses: Mapping[str, Guesses]) -> None:
        """Add some drafters' guesses, and estimate anew the chances of every node that they bear on."""
        parents, tokens, confidences = (
            np.concatenate([each[field] for each in guesses.values()]) for field in range(3)
        )
        columns = np.repeat(
            [self._calibration.drafters.index(name) for name in guesses],
            [len(each.parents) for each in guesses.values()],
        )
        if not (is_kept := self._are_allowed(parents, tokens)).any():
            return
        siblings, guessed = self._find_or_add(parents[is_kept], tokens[is_kept])
        self._confidences[guessed, columns[is_kept]] = 0
        np.add.at(self._confidences, (guessed, columns[is_kept]), confidences[is_kept])
        self.probabilities[siblings] = self._calibration.probabilities(self._describe(siblings))
        for _ in range(self.depths[siblings].min(), self.depths.max() + 1):
            self.path_probabilities = self.path_probabilities[self.parents] * self.probabilities

    def guesses_along(self, chains: Chains) -> Guesses:
        """Adds the nodes that the guesses follow, and marks them as asked."""
        roots, tokens, confidences, _ = chains
        is_asked = np.logical_and.accumulate(tokens[:, :, 0] != NO_TOKEN, axis=1)
        nodes = np.full(is_asked.shape, -1)
        nodes[:, 0], firsts = roots, tokens[:, :-1, 0]
        if len(self) > len(self.states):
            self._follow(nodes, firsts)
        rows, depths = np.nonzero(is_asked & (nodes < 0))
        nodes[rows, depths] = len(self) + np.arange(len(rows))
        texts = np.concatenate([self.contexts[roots], firsts], axis=1)
        contexts = texts[rows[:, None], depths[:, None] + np.arange(CONTEXT_LENGTH)]
        self._add(roots[rows], nodes[rows, depths - 1], depths, contexts)
        self.is_asked[asked := nodes[is_asked], OF_MODEL] = True
        return Guesses(asked.repeat(tokens.shape[2]), tokens[is_asked].ravel(), confidences[is_asked].ravel())

    def trees(self, nodes: Ints) -> dict[RequestState, Tree]:
        """For each draft with some of the nodes, a tree of those. Each must come after its parent."""
        trees: dict[RequestState, Tree] = {}
        if not len(nodes):
            return trees
        names, places = self._calibration.drafters, {}
        sources = self._confidences[nodes].argmax(1)
        columns = nodes, self.owners[nodes], self.parents[nodes], self.tokens[nodes], sources
        for node, draft, parent, token, source, probability in zip(
            *(column.tolist() for column in columns), self.probabilities[nodes].tolist(), strict=True
        ):
            if (state := self.states[draft]) not in trees:
                trees[state], places[draft] = Tree(state.tokens[-1]), ROOT
            places[node] = trees[state].add(places[parent], token, probability, names[source])
        return trees

    def outcomes(self) -> tuple[Siblings, Flags]:
        """After the commit: the guesses that were made for each new token, and which of them were right."""
        truths = np.full((len(self.states), CONTEXT_LENGTH + 2), NO_TOKEN)
        for row, state, length in zip(truths, self.states, self.lengths.tolist(), strict=True):
            row[: len(state.tokens) - length + 1] = state.tokens[length - 1 :]
        truth = truths[self.owners, self.depths]
        is_right = is_on_path = self.tokens == truth
        for _ in range(self.depths.max()):
            is_on_path = is_on_path[self.parents] & is_right
        nodes = np.flatnonzero(is_on_path[self.parents] & (truth != NO_TOKEN) & (self.depths > 0))
        return self._describe(nodes), is_right[nodes]

    def _are_allowed(self, parents: Ints, tokens: Ints) -> Flags:
        is_allowed: Flags = tokens != NO_TOKEN
        if self.is_guided.any():
            entries = np.flatnonzero(self.is_guided[self.owners[parents]] & is_allowed)
            guides = {parent: self.guide_at(parent) for parent in set(parents[entries].tolist())}
            pairs = zip(map(guides.get, parents[entries].tolist()), tokens[entries].tolist(), strict=True)
            is_allowed[entries] = [guide is not None and guide.allows(token) for guide, token in pairs]
        return is_allowed

    def _find_or_add(self, parents: Ints, tokens: Ints) -> tuple[Ints, Ints]:
        """All the children of these parents, and the node of each token. Missing nodes are added."""
        old = self.children_of(parents)
        given = np.concatenate([pack(self.parents[old], self.tokens[old]), pack(parents, tokens)])
        pairs, places = np.unique(given, return_inverse=True)
        children = np.full(len(pairs), -1)
        children[places[: len(old)]] = old
        new = np.flatnonzero(children < 0)
        children[new] = len(self) + np.arange(len(new))
        parents, tokens = unpack(pairs[new])
        contexts = np.concatenate([self.contexts[parents, 1:], tokens[:, None]], axis=1)
        self._add(self.owners[parents], parents, self.depths[parents] + 1, contexts)
        return children, children[places[len(old) :]]

    def _follow(self, paths: Ints, tokens: Ints) -> None:
        """Fill in each path after its root, as far as there are nodes with its tokens."""
        known = pack(self.parents, self.tokens)
        known[: len(self.states)] = np.iinfo(np.int64).max
        order = np.argsort(known)
        for depth, column in enumerate(tokens.T):
            found = order[np.searchsorted(known, wanted := pack(paths[:, depth], column), sorter=order)]
            paths[:, depth + 1] = np.where(known[found] == wanted, found, -1)

    def _add(self, owners: Ints, parents: Ints, depths: Ints, contexts: Ints) -> None:
        noise = blank = np.zeros(len(parents))
        if self._temperatures.any():
            noise = noise_of(self._seeds[owners], self.lengths[owners] + depths - 1, contexts[:, -1])
        self.owners = np.concatenate([self.owners, owners])
        self.parents = np.concatenate([self.parents, parents])
        self.depths = np.concatenate([self.depths, depths])
        self.contexts = np.concatenate([self.contexts, contexts])
        self.probabilities = np.concatenate([self.probabilities, blank])
        self.path_probabilities = np.concatenate([self.path_probabilities, blank])
        self.is_asked = np.concatenate([self.is_asked, np.zeros((len(parents), 2), bool)])
        self._confidences = np.concatenate([self._confidences, 0 * self._confidences[owners]])
        self._noise = np.concatenate([self._noise, noise])

    def _describe(self, nodes: Ints) -> Siblings:
        temperatures = self._temperatures[self.owners[nodes]]
        return Siblings(self.parents[nodes], self._confidences[nodes], temperatures, self._noise[nodes])
