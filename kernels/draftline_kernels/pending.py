"""Results that a device may still be computing. The host goes on, and waits only when it reads one."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Result = TypeVar("Result")
Later = Callable[[], Result]


class PendingRanking(NamedTuple):
    best: Any  # Each row's best token, still on the device: for a step's `device_tokens`, or for `logprobs`.
    result: Later[tuple[NDArray[np.integer], NDArray[np.floating]]]  # The two parts of a `Ranking`.


# Takes a row's index. Gives the log probability of its token, and the likeliest tokens with theirs.
RowLogprobs = Callable[[int], tuple[float, list[tuple[int, float]]]]
