"""Weighs the evidence that a mean of differences is below a bound, in a way that may be looked at again and again.

It is the wealth of someone who bets against the bound on every sample. If the bound holds, the game is fair, and by
Ville's inequality the wealth ever reaches 1 / p with a chance of at most p. By Hoeffding's theorem that also holds for
a block of samples that is drawn without replacement. The wealth is split between bets of several sizes.

A block's gain is bounded from below in two ways, which need only its sums, and the better bound counts. Chords of the
logarithm are exact for marks of 0 and 1, and Fan's inequality is close for small differences.

Where differences have no bounds, no test is exact. The bets then assume a normal mean, which holds as samples add up.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from evalsweep.orchestrator.policies.policy import Array

_BETS = np.array([0.9, 0.7, 0.5, 0.33, 0.2, 0.1, 0.04])
_BETS_OF_ANY_SCALE = 3.0 ** np.arange(-8, 9)
LEAST_UNBOUNDED = 32
"""Without bounds, only this many differences other than 0 say how large the next may be."""


class Block(NamedTuple):
    """Sums up some samples' differences. Each sum is a number, or an array with one for each test."""

    samples: int
    differing: Any
    total: Any
    magnitudes: Any
    squares: Any


class Evidence:
    """Holds one test, or an array of them. A difference is at most `reach` either way."""

    def __init__(self, reach: float | None, shape: tuple[int, ...] = ()) -> None:
        self._reach = reach
        self._differing = np.zeros(shape)
        self._bets = (_BETS_OF_ANY_SCALE if reach is None else _BETS).reshape(-1, *[1] * len(shape))
        self._wealth = np.zeros((len(self._bets), *shape))
        """It is the log of each bet's wealth."""

    def add(self, block: Block, bound: Any) -> None:
        """`bound` is the least mean that the differences are claimed to have."""
        self._differing += block.differing
        bets, reach = self._bets, self._reach
        if reach is not None:
            bound = np.minimum(bound, reach / 2)  # To refute a lower bound refutes a higher one too.
        gain = block.samples * bound - block.total
        spread = np.maximum(0, block.samples * bound**2 - 2 * bound * block.total + block.squares)
        if reach is None:
            self._wealth += bets * gain - bets**2 / 2 * spread
            return
        scale = reach - bound
        by_fan = bets * gain / scale + (np.log1p(-bets) + bets) * spread / scale**2
        ups, downs = ((block.magnitudes + way * block.total) / (2 * reach) for way in (1, -1))
        counts = ((ups, reach), (block.samples - ups - downs, 0), (downs, -reach))
        by_chords = sum(count * np.log1p(bets * (bound - difference) / scale) for count, difference in counts)
        self._wealth += np.maximum(by_fan, by_chords)

    def keep(self, places: Sequence[int]) -> None:
        """Keeps these rows and columns of a square of tests."""
        self._wealth = self._wealth[:, places][:, :, places]
        self._differing = self._differing[np.ix_(places, places)]

    def log_wealth(self) -> Array:
        mixed: Array = np.logaddexp.reduce(self._wealth, axis=0) - math.log(len(self._bets))
        return mixed * (self._reach is not None or self._differing >= LEAST_UNBOUNDED)
