"""Finds the request that fails an engine, among the thousands that the engine held, in a few restarts."""

from collections import Counter, deque
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)

_GROUPS = 16


class Suspects(Generic[T]):
    """One failure proves nothing. Requests that have been in two are split into groups, each tried on its own."""

    def __init__(self) -> None:
        self._involved: set[T] = set()
        self._alone: Counter[T] = Counter()
        self.trials: deque[list[T]] = deque()
        """A group that passes costs no restart."""

    def blame(self, held: Sequence[T]) -> tuple[list[T], list[T]]:
        """Returns the requests to send again as usual, and the one to give up, if it has failed twice alone."""
        if len(held) == 1:
            self._alone.update(held)
            if self._alone[held[0]] > 1:
                return [], list(held)
            self.trials.append(list(held))
            return [], []
        fresh = [request for request in held if request not in self._involved]
        again = [request for request in held if request in self._involved]
        self._involved.update(fresh)
        size = max(1, -(-len(again) // _GROUPS))
        # Engines work roughly in order, so the last groups are the likeliest to pass, which shows that others can.
        self.trials.extend(again[start : start + size] for start in reversed(range(0, len(again), size)))
        return fresh, []
