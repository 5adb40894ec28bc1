"""Says what a policy is given, and what it answers.

All checkpoints take the samples in one order, so what is known of one is a number of its first marks. A policy looks at
them only at fixed numbers of samples. Its verdict therefore depends on the marks alone, and not on how they arrived.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

Marks = Mapping[int, Array]
"""It has the first marks of each checkpoint that has not failed. They are weighted, and higher is better."""


@dataclass(frozen=True, slots=True)
class Need:
    """The policy can go on when these checkpoints have this many marks. With no checkpoints, it has its verdict."""

    checkpoints: Sequence[int] = field(default_factory=tuple)
    samples: int = 0


class Policy(Protocol):
    size: int
    """There are this many samples."""
    is_broad: bool
    """It is set if the checkpoints that are needed now are likely to be needed for more samples together."""

    def advance(self, marks: Marks, reach: float | None) -> Need:
        """Two marks of one sample differ by at most `reach`, which is None for a metric without bounds."""


def next_look(seen: int, size: int) -> int:
    return min(size, seen + max(8, seen // 16))
