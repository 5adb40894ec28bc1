"""Holds a job's unanswered requests as ranges of their numbers, and cuts a worker's next supply from them."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from evalsweep.orchestrator.scheduler.suspects import Suspects


@dataclass(frozen=True, slots=True)
class Amount:
    """Measures some requests in the three ways in which a worker's supply is bounded."""

    requests: int = 0
    tokens: int = 0
    distinct: int = 0
    """Here a prompt that the choices of one question share counts once."""

    def __add__(self, other: Self) -> "Amount":
        return Amount(self.requests + other.requests, self.tokens + other.tokens, self.distinct + other.distinct)

    def __sub__(self, other: Self) -> "Amount":
        return Amount(self.requests - other.requests, self.tokens - other.tokens, self.distinct - other.distinct)

    @property
    def least(self) -> int:
        return min(self.requests, self.tokens, self.distinct)


class Costs(NamedTuple):
    """Says what requests cost. Those in `range(a, b)` have `tokens[b] - tokens[a]` tokens."""

    tokens: Sequence[int]
    distinct: Sequence[int]
    samples: Sequence[int]
    """It has a number for each request's sample, which grows from each sample to the next."""

    def of(self, ranges: Iterable[range]) -> Amount:
        requests = tokens = distinct = 0
        for numbers in ranges:
            requests += len(numbers)
            tokens += self.tokens[numbers.stop] - self.tokens[numbers.start]
            distinct += self.distinct[numbers.stop] - self.distinct[numbers.start]
        return Amount(requests, tokens, distinct)

    def cut(self, numbers: range, room: Amount) -> int:
        """Returns where to cut a range: after the sample that fills the room, in any of its measures."""
        start, stop = numbers.start, numbers.stop
        full = min(
            start + max(1, room.requests),
            bisect_left(self.tokens, self.tokens[start] + room.tokens, start + 1, stop),
            bisect_left(self.distinct, self.distinct[start] + room.distinct, start + 1, stop),
        )
        return bisect_right(self.samples, self.samples[full - 1], full, stop)


def singly(numbers: Iterable[int]) -> list[range]:
    return [range(number, number + 1) for number in numbers]


class JobQueue:
    def __init__(self, ranges: Sequence[range], costs: Costs) -> None:
        self._ranges = deque(ranges)
        self.costs = costs
        self.queued = costs.of(ranges)
        self.tokens = self.queued.tokens
        """It counts the requests that are queued, suspected or in flight."""
        self.workers: set[int] = set()
        self.answered = 0
        self.seconds = 0.0
        """The answered tokens took this long, summed over workers."""
        self.suspects: Suspects[int] = Suspects()
        self.joinable = True
        self.is_fed = False
        """Further requests may follow from the answers, so its workers stay even when it has none."""

    @property
    def has_more(self) -> bool:
        return bool(self._ranges or self.suspects.trials)

    def take(self, room: Amount) -> list[range]:
        """Takes requests until the room is full. A sample's share their prompt, so they go to one worker together."""
        taken: list[range] = []
        samples = self.costs.samples
        while self._ranges:
            if taken and room.least <= 0 and samples[self._ranges[0].start] != samples[taken[-1][-1]]:
                break
            numbers = self._ranges.popleft()
            if (cut := self.costs.cut(numbers, room)) < numbers.stop:
                self._ranges.appendleft(range(cut, numbers.stop))
            taken.append(range(numbers.start, cut))
            room -= self.costs.of(taken[-1:])
        self.queued -= self.costs.of(taken)
        return taken

    def extend(self, ranges: Sequence[range]) -> None:
        self._ranges.extend(ranges)
        self.queued += (amount := self.costs.of(ranges))
        self.tokens += amount.tokens

    def put_back(self, numbers: Iterable[int]) -> None:
        ranges = singly(sorted(numbers, reverse=True))
        self._ranges.extendleft(ranges)
        self.queued += self.costs.of(ranges)
