"""What a pass of a model costs on this machine, learnt from the passes that really run."""

import math
import statistics
from bisect import bisect_left
from collections import deque

import numpy as np

from draftline_engine.runner.work import Work
from draftline_engine.speculation.arrays import Floats, Ints

# Between two of these numbers of rows, cost is a straight line.
KNOTS = np.array([1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 512, 1024, 2048, 2**31], float)
SEGMENTS = len(KNOTS) - 1

NOISE = 0.05  # Of one measurement, as a share of it.
KEPT_PASSES = 6  # For each segment, so that a rare size is not forgotten.
PACE_MEMORY = 8  # Passes.
PACE_RETURN = 48  # Passes. The pace decays to 1, or it and the weights could drift in opposite ways.
REFIT_EVERY = 16  # Passes, once their size is known.

# The first guess, as shares of a pass with one row: that pass, each further row, then `Work`'s others.
GUESS = np.array([1, *[1 / 24] * SEGMENTS, 1 / 200, 1 / 200, 1 / 20_000, 1 / 100_000])
# A GPU has far more arithmetic for each byte that it reads. With a CPU's guess, wide passes are never tried.
GPU_GUESS = np.array([1, *[1 / 200] * SEGMENTS, 1 / 1000, 1 / 200, 1 / 150_000, 1 / 3_000_000])


class CostModel:
    """A fixed cost, a slope for each segment of rows, and the other costs per unit, times the current pace.

    The fit takes neighbouring slopes to be alike, so a size that was never tried borrows from those that
    were. Until the first pass, everything is free.
    """

    def __init__(self, is_on_gpu: bool = False) -> None:
        self.passes = 0
        self._guess = GPU_GUESS if is_on_gpu else GUESS
        self._pace = 1.0  # Follows whatever else slows the machine down.
        self._usual_surprise = 0.0  # The fit's own bias, which must not be taken for a change of pace.
        self._weights = np.zeros(len(GUESS))
        self._curve = np.zeros(len(KNOTS))  # The cost of rows alone, at each knot.
        # The features of recent passes, each divided by its seconds at a pace of 1.
        self._kept: list[deque[Floats]] = [deque(maxlen=KEPT_PASSES) for _ in KNOTS]

    def seconds(self, work: Work) -> float:
        return self._pace * float(_features(work) @ self._weights)

    def extra_seconds(self, work: Work, count: int) -> Floats:
        """What each number of further nodes, from 0 to `count`, would add to that work."""
        nodes = np.arange(count + 1)
        per_output, _, _, per_pair = self._weights[1 + SEGMENTS :]
        per_node = per_output + per_pair * work.slots / max(1, work.requests)
        curve = np.interp(work.rows + nodes, KNOTS, self._curve)
        extra: Floats = self._pace * (curve - curve[0] + per_node * nodes)
        return extra

    def prefill_seconds(self, rows: Ints, lengths: Ints) -> Floats:
        """For each of some requests, what that many rows with no logits would add to a pass of one row."""
        curve = np.interp(1 + rows, KNOTS, self._curve)
        extra: Floats = self._pace * (curve - self._curve[0] + self._weights[-1] * rows * lengths)
        return extra

    def rows_within(self, multiple: float) -> int:
        """The most rows that cost that multiple of one row."""
        return int(np.interp(multiple * self._curve[0], self._curve, KNOTS))

    def learn(self, work: Work, seconds: float) -> None:
        if not work.rows or seconds <= 0:
            return
        kept = self._kept[bisect_left(KNOTS, work.rows)]
        is_known = len(kept) == KEPT_PASSES
        if len(kept) > 1:
            surprise = _surprise(self.seconds(work) / seconds) - self._usual_surprise
            self._pace *= math.exp(surprise / PACE_MEMORY - math.log(self._pace) / PACE_RETURN)
        kept.append(_features(work) * self._pace / seconds)
        self.passes += 1
        if not is_known or self.passes % REFIT_EVERY == 0:
            passes = np.array([row for rows in self._kept for row in rows])
            self._weights = _fit(passes, self._guess)
            self._usual_surprise = statistics.fmean(map(_surprise, passes @ self._weights))
            self._curve = np.cumsum(self._weights[: 1 + SEGMENTS] * np.diff(KNOTS, prepend=0))


def _features(work: Work) -> Floats:
    segments = np.minimum(np.maximum(work.rows, KNOTS[:-1]), KNOTS[1:]) - KNOTS[:-1]
    return np.concatenate([[1], segments, work[1:]])


def _surprise(expected_share: float) -> float:
    return min(max(-math.log(expected_share), -4 * NOISE), 4 * NOISE)


def _fit(passes: Floats, guess: Floats) -> Floats:
    """Weights, none negative, that make each of `passes @ weights` near 1, and stay close to the guess."""
    guess = guess / np.median(passes @ guess)
    guess[0] = min(guess[0], 1 / passes[:, 0].max())
    leeway = np.array([1 / passes[:, 0].max(), *guess[1:]])
    scaled, prior = passes * leeway, _PRIOR_PRECISION @ (guess / leeway)
    trust, floors = np.ones(len(passes)), np.zeros(len(GUESS))
    floors[0] = 0.01
    held = np.zeros(len(GUESS))
    for _ in range(5):
        weighted = scaled.T * trust / NOISE**2
        precision = weighted @ scaled + _PRIOR_PRECISION + np.diag(held)
        solution = np.linalg.solve(precision, weighted.sum(1) + prior + held * floors)
        held[solution < floors] = 1e6
        # Noise only ever slows a pass down, so one that is slower than the fit counts for less.
        trust = 1 / (1 + (np.maximum(1 - scaled @ solution, 0) / (3 * NOISE)) ** 2)
    weights: Floats = np.maximum(solution, floors) * leeway
    return weights


def _prior_precision() -> Floats:
    correlation, segments = np.eye(len(GUESS)), np.arange(SEGMENTS)
    correlation[1 : 1 + SEGMENTS, 1 : 1 + SEGMENTS] = np.exp(-abs(segments[:, None] - segments) / 4)
    return np.linalg.inv(correlation).astype(float)


_PRIOR_PRECISION = _prior_precision()
