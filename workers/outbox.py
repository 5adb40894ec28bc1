"""Gathers what an engine reports, and tells when the pool should have it."""

import dataclasses
import itertools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Mapping

from evalsweep.tasks.requests import NOT_A_NUMBER, Failure, Response, well_formed
from evalsweep.workers import batches
from evalsweep.workers.messages import Event, Notice, Output

Place = tuple[str, int]
"""Holds a request's shard and its number."""

_DUE_SHARE = 0.25
"""When this share of its requests is finished, the scheduler has room to send a worker more."""
_GATHER_SECONDS = 0.02


@dataclasses.dataclass(slots=True)
class _Finished:
    """This becomes an `Output`, on another thread than the engine's."""

    serial: int
    outcomes: dict[Place, Response | Failure] = dataclasses.field(default_factory=dict)
    tokens: int = 0
    unshared: int = 0
    seconds: float = 0
    has_advanced: bool = False

    def as_output(self, worker: int) -> Output:
        by_shard: dict[str, dict[int, Response]] = defaultdict(dict)
        failures = {}
        for (shard, number), outcome in self.outcomes.items():
            if isinstance(checked := _checked(outcome), Response):
                by_shard[shard][number] = checked
            else:
                failures[number] = checked.reason
        answers = [_answers(shard, responses) for shard, responses in by_shard.items()]
        return Output(worker, self.serial, answers, failures, self.tokens, self.unshared, self.seconds)


class Outbox:
    def __init__(self, worker: int) -> None:
        self._worker = worker
        self._lock = threading.Lock()
        self._is_due = threading.Event()
        self._is_urgent = threading.Event()
        self._events: list[Event | _Finished] = []
        self._places: dict[str, Place] = {}
        self._finished = _Finished(0)
        self._busy_since = 0.0

    @property
    def serial(self) -> int:
        return self._finished.serial

    @property
    def unfinished(self) -> int:
        return len(self._places)

    def begin(self, serial: int) -> None:
        """From here on, output is that of a new engine."""
        with self._lock:
            self._close_batch()
            self._finished, self._places = _Finished(serial), {}

    def expect(self, places: Mapping[str, Place]) -> None:
        with self._lock:
            if not self._places:
                self._busy_since = time.monotonic()
            self._places.update(places)

    def finish(self, outcome: Response | Failure) -> None:
        with self._lock:
            outcomes = self._finished.outcomes
            outcomes[self._places.pop(outcome.key)] = outcome
            if not self._places:
                self._close_batch()
                self._hurry()
            elif not self._is_due.is_set() and len(outcomes) >= _DUE_SHARE * (len(outcomes) + len(self._places)):
                self._is_due.set()

    def count(self, tokens: int) -> None:
        with self._lock:
            self._finished.tokens += tokens
            self._finished.has_advanced = True

    def count_unshared(self, tokens: int) -> None:
        with self._lock:
            self._finished.unshared += tokens

    def grow(self, answer: object, tokens: object) -> None:
        pass

    def notice(self, text: str) -> None:
        self.report(Notice(text))

    def report(self, event: Event) -> None:
        with self._lock:
            self._close_batch()
            self._events.append(event)
            self._hurry()

    def collect(self, patience: float) -> list[Event]:
        """Waits until the engine has room for more, or has something else to tell."""
        started = time.monotonic()
        if self._is_due.wait(patience):
            # An engine that holds few requests would otherwise be asked for each answer singly.
            self._is_urgent.wait(_GATHER_SECONDS - (time.monotonic() - started))
        with self._lock:
            self._is_due.clear()
            self._is_urgent.clear()
            self._close_batch()
            events, self._events = self._events, []
        return [event.as_output(self._worker) if isinstance(event, _Finished) else event for event in events]

    def _hurry(self) -> None:
        self._is_urgent.set()
        self._is_due.set()

    def _close_batch(self) -> None:
        if (finished := self._finished).outcomes or finished.has_advanced:
            now = time.monotonic()
            finished.seconds, self._busy_since = now - self._busy_since, now
            self._events.append(finished)
            self._finished = _Finished(finished.serial)


def _checked(outcome: Response | Failure) -> Response | Failure:
    if isinstance(outcome, Failure):
        return Failure(outcome.key, well_formed(outcome.reason))
    if outcome.text is not None:
        return dataclasses.replace(outcome, text=well_formed(outcome.text))
    if outcome.logprob is not None and math.isnan(outcome.logprob):
        return Failure(outcome.key, NOT_A_NUMBER)
    if outcome.logprob is None or not math.isfinite(outcome.logprob):
        return Failure(outcome.key, f"the log-probability is missing or not finite ({outcome.logprob})")
    return outcome


def _answers(shard: str, responses: Mapping[int, Response]) -> batches.Answers:
    numbers, ranges = sorted(responses), []
    for _, pairs in itertools.groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        neighbours = [number for _, number in pairs]
        ranges.append(range(neighbours[0], neighbours[-1] + 1))
    table = batches.response_table([responses[number] for number in numbers])
    return batches.Answers(shard, ranges, batches.pack(table).to_pybytes())
