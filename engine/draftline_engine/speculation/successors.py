"""A bounded table of the tokens that the target found likeliest after short contexts."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import repeat
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftline_engine.speculation.arrays import Floats, Ints, pack, ranks_within, unpack
from draftline_engine.speculation.contexts import PADDING
from draftline_engine.speculation.draft import Guesses
from draftline_kernels import Backend
from draftline_kernels.pending import Later

if TYPE_CHECKING:
    from torch import Tensor

KEY_LENGTH = 3  # There are entries for a context's last token, its last two, and so on up to this many.
SUCCESSORS = 8  # In each entry.
MIN_PROBABILITY = 0.004
# Odd, and otherwise arbitrary. A saved table's keys depend on them.
MULTIPLIERS = np.array([0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85])
# An entry that has been seen so often counts as much as all the shorter ones together.
EVEN_COUNTS = np.array([1.0, 1.0, 1.0])
SHARPNESS = 1.5


class Successors(NamedTuple):
    """Both are [rows, SUCCESSORS]."""

    tokens: Ints
    probabilities: Floats

    @classmethod
    def of(cls, logits: Tensor, backend: Backend) -> Later[Successors]:
        top = backend.top_logits(logits, min(SUCCESSORS, logits.shape[1]))

        def result() -> Successors:
            tokens, values = top()
            with np.errstate(invalid="ignore"):  # A damaged model's logits give NaN, which no table keeps.
                odds = np.exp(SHARPNESS * (values.astype(float) - values[:, :1]))
                return cls(tokens, odds / odds.sum(1, keepdims=True))

        return result


class SuccessorTable:
    """When it is full, the oldest entries go. A `scope` is a number, and shares no entry with another."""

    def __init__(self, capacity: int, memory: float) -> None:
        """An entry is a mean over about `memory` rows of logits at most."""
        self.capacity = capacity
        self._memory = memory
        self._rows: dict[int, int] = {}  # By key.
        self._next_row = 0
        # The last row stays empty, and stands for any key that is missing.
        self._keys = np.zeros(capacity + 1, np.int64)
        self._counts = np.zeros(capacity + 1, np.float32)
        self._tokens = np.zeros((capacity + 1, SUCCESSORS), np.int32)
        self._probabilities = np.zeros((capacity + 1, SUCCESSORS), np.float16)

    def __len__(self) -> int:
        return len(self._rows)

    def knows(self, contexts: Ints, scopes: Ints) -> NDArray[np.bool_]:
        """Whether there is an entry for each context's last token."""
        is_known: NDArray[np.bool_] = self._find(_keys_of(contexts, scopes)[:, 0]) < self.capacity
        return is_known

    def guess(self, nodes: Ints, contexts: Ints, scopes: Ints) -> Guesses:
        """Each entry takes a share by its count, and leaves the rest to the shorter ones."""
        rows = self._find(_keys_of(contexts, scopes))[:, ::-1]
        counts = self._counts[rows]
        left = np.cumprod(EVEN_COUNTS / (EVEN_COUNTS + counts), axis=1)
        confidences = self._probabilities[rows] * (left * counts / EVEN_COUNTS)[..., None]
        kept = np.nonzero(confidences >= MIN_PROBABILITY)
        return Guesses(nodes[kept[0]], self._tokens[rows][kept].astype(np.int64), confidences[kept])

    def learn(self, contexts: Ints, scopes: Ints, successors: Successors) -> None:
        most = self.capacity // KEY_LENGTH
        sources, lengths = np.nonzero(contexts[:most, : -KEY_LENGTH - 1 : -1] != PADDING)
        keys, entries = np.unique(_keys_of(contexts, scopes)[sources, lengths], return_inverse=True)
        rows = self._find_or_add(keys)
        old_counts = np.minimum(self._counts[rows], self._memory)
        counts = old_counts + np.bincount(entries)

        old = self._tokens[rows], self._probabilities[rows] * old_counts[:, None]
        new = successors.tokens[sources], successors.probabilities[sources]
        owners, tokens, sums = _sum_by_token((np.arange(len(rows)), *old), (entries, *new))
        ranks = ranks_within(owners, sums)
        kept = ranks < SUCCESSORS
        places = rows[owners[kept]], ranks[kept]
        self._counts[rows], self._probabilities[rows] = counts, 0
        self._tokens[places], self._probabilities[places] = tokens[kept], (sums / counts[owners])[kept]

    def to_arrays(self) -> dict[str, NDArray[np.generic]]:
        """A copy of the entries."""
        rows = np.flatnonzero(self._counts)
        return {name: column[rows] for name, column in self._columns().items()}

    def fill(self, arrays: Mapping[str, NDArray[np.generic]], vocabulary_size: int) -> None:
        """Take what `to_arrays` gave, into an empty table. Raises `ValueError` if it could not have."""
        size, columns = len(arrays.get("keys", ())), self._columns()
        for name, column in columns.items():
            if name not in arrays or (arrays[name].dtype, arrays[name].shape) != (
                column.dtype,
                column[: min(size, self.capacity)].shape,
            ):
                raise ValueError(f"its {name} are missing or have the wrong size")
        ranges = {"counts": (1, 2**32), "tokens": (0, vocabulary_size - 1), "probabilities": (0, 1)}
        for name, (low, high) in ranges.items():
            values = arrays[name].astype(float)
            if not ((low <= values) & (values <= high)).all():
                raise ValueError(f"its {name} are out of range")
        for name, column in columns.items():
            column[:size] = arrays[name]
        self._rows = dict(zip(self._keys[:size].tolist(), range(size), strict=True))
        self._next_row = size

    def _columns(self) -> dict[str, NDArray[np.generic]]:
        return {
            "keys": self._keys,
            "counts": self._counts,
            "tokens": self._tokens,
            "probabilities": self._probabilities,
        }

    def _find(self, keys: Ints) -> Ints:
        rows = map(self._rows.get, keys.ravel().tolist(), repeat(self.capacity))
        return np.fromiter(rows, np.int64, keys.size).reshape(keys.shape)

    def _find_or_add(self, keys: Ints) -> Ints:
        # Rows are emptied before the search, or a new key could take the row in which another was found.
        spare = (self._next_row + np.arange(len(keys))) % self.capacity
        for key in self._keys[spare[self._counts[spare] > 0]].tolist():
            self._rows.pop(key, None)
        self._counts[spare] = 0
        rows = self._find(keys)
        missing = np.flatnonzero(rows == self.capacity)
        rows[missing] = taken = spare[: len(missing)]
        self._keys[taken] = keys[missing]
        self._rows.update(zip(keys[missing].tolist(), taken.tolist(), strict=True))
        self._next_row += len(missing)
        return rows


def _keys_of(contexts: Ints, scopes: Ints) -> Ints:
    """[contexts, KEY_LENGTH], shortest first. The sums wrap around."""
    keys: Ints = np.cumsum((contexts[:, : -KEY_LENGTH - 1 : -1] + 1) * MULTIPLIERS, axis=1) + scopes[:, None]
    return keys


def _sum_by_token(
    *parts: tuple[Ints, NDArray[np.integer], NDArray[np.floating]],
) -> tuple[Ints, Ints, Floats]:
    """Each part has rows of tokens and of weights, and an owner for each row."""
    pairs = np.concatenate(
        [pack(owners[:, None], tokens.astype(np.int64)).ravel() for owners, tokens, _ in parts]
    )
    weights = np.concatenate([weights.ravel() for *_, weights in parts])
    kept = weights >= MIN_PROBABILITY
    distinct, places = np.unique(pairs[kept], return_inverse=True)
    return *unpack(distinct), np.bincount(places, weights[kept]).astype(float)
