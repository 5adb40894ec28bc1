"""Keeps the requests that dialogues have made of one job's engine, from when they are asked until they are answered."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from evalsweep.orchestrator.scheduler.queue import Costs
from evalsweep.orchestrator.scoring.asking import Ask
from evalsweep.tasks.dialogues.protocol import Thread
from evalsweep.workers.batches import Asked

T = TypeVar("T")


@dataclass(slots=True)
class _Open(Generic[T]):
    ask: Ask
    askers: list[tuple[T, Thread]] = field(default_factory=list)


class Desk(Generic[T]):
    """Numbers requests for the scheduler as they come. One that several ask at once is computed once."""

    def __init__(self) -> None:
        self._tokens, self._samples = [0], list[int]()
        self.costs = Costs(self._tokens, self._tokens, self._samples)
        self._numbers: dict[str, int] = {}
        self._open: dict[int, _Open[T]] = {}

    def take(self, asker: T, ask: Ask) -> int | None:
        """Returns the request's number, or None if it is already on its way."""
        number = self._numbers.setdefault(ask.key, len(self._samples))
        if is_new := number not in self._open:
            self._open[number] = _Open(ask)
            self._tokens.append(self._tokens[-1] + ask.tokens)
            self._samples.append(number)
        self._open[number].askers.append((asker, ask.thread))
        return number if is_new else None

    def requests(self, ranges: Iterable[range]) -> list[Asked]:
        asks = ((number, self._open[number].ask) for numbers in ranges for number in numbers)
        return [Asked(number, ask.key, ask.request) for number, ask in asks]

    def place(self, number: int) -> int:
        """Returns the place of the first sample that made the request."""
        return self._open[number].ask.thread.place

    def key(self, number: int) -> str:
        return self._open[number].ask.key

    def close(self, key: str) -> Iterator[tuple[T, Thread]]:
        """Forgets the request, and returns those who wait for it."""
        return iter(self._open.pop(self._numbers.pop(key)).askers)
