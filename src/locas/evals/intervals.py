"""Confidence intervals for a difference between two methods on the same items."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

_RESAMPLES = 4000


class Difference(TypedDict):
    mean: float
    low: float | None  # None where there is too little to resample
    high: float | None


def paired(ours: Sequence[float], theirs: Sequence[float], seed: int, block: int = 1) -> Difference:
    """The mean of `ours - theirs`, with a 95% bootstrap interval.

    Neighbouring tokens' losses aren't independent, so those are resampled in whole blocks.
    """
    differences = np.array([a - b for a, b in zip(ours, theirs, strict=True)], dtype=float)
    starts = np.arange(0, len(differences), block)
    mean = float(differences.mean())
    if len(starts) < 2:
        return Difference(mean=mean, low=None, high=None)
    sums, sizes = np.add.reduceat(differences, starts), np.diff(starts, append=len(differences))
    draw = np.random.default_rng(seed)
    picks = (draw.integers(len(sums), size=len(sums)) for _ in range(_RESAMPLES))
    low, high = np.quantile([sums[p].sum() / sizes[p].sum() for p in picks], [0.025, 0.975])
    return Difference(mean=mean, low=float(low), high=float(high))
