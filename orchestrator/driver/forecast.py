"""Estimates how long a sweep has left. It has no clock and no I/O: the caller gives the time, and the jobs' state.

A sweep asks the same of each checkpoint, so the best guide to one is how long those before it took from the same point.
That holds however much the tasks differ in speed. The pauses between checkpoints are measured apart, and added.
"""

import bisect
import math
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

_FIRST_SECONDS = 2
"""Nothing is estimated from less computing than this."""
_REMEMBERED = 5
"""This many of the latest checkpoints, or of the latest pauses of each worker, are averaged."""
_MARKS = 200
"""A checkpoint's course is noted at about this many points."""
_EASING = 0.1
"""A change of the estimate is spread over this share of the time so far, or of the time left if that is shorter."""


class Work(NamedTuple):
    """This is a job that has requests left to compute."""

    model: str
    tokens_left: int
    workers: int = 0
    """This many compute it now. It has none while it waits or loads."""
    swaps: bool = True
    """An engine that runs can take its weights, which is much quicker than starting one."""


@dataclass(slots=True)
class _Course:
    """It tells how one job's tokens went down as workers spent time on it."""

    model: str
    tokens: int
    seconds: float = 0
    marks: list[tuple[int, float]] = field(default_factory=lambda: [(0, 0.0)])
    """Each has the tokens that were answered, and the workers' seconds by then."""

    def note(self, tokens_left: int) -> None:
        answered = self.tokens - tokens_left
        if answered <= self.marks[-1][0]:
            return
        if self.marks[1:] and self.marks[-1][0] - self.marks[-2][0] < self.tokens / _MARKS:
            self.marks.pop()
        self.marks.append((answered, self.seconds))

    def seconds_for_last(self, tokens: int, pace: float) -> float:
        """Returns what a finished job's last `tokens` took. Any beyond its own take `pace` seconds each."""
        if tokens >= self.tokens:
            return self.seconds + (tokens - self.tokens) * pace
        place = bisect.bisect_left(self.marks, (answered := self.tokens - tokens, 0.0))
        (before, began), (after, ended) = self.marks[place - 1 : place + 1]
        return self.seconds - began - (ended - began) * (answered - before) / (after - before)


class Forecast:
    def __init__(self) -> None:
        self.seconds_left: float | None = None
        """It is the time until the last request is answered, or None while there is nothing to tell that from."""
        self.seconds_left_of: dict[int, float] = {}
        """It has the same for each job that is being computed, by its number."""
        self._began: float | None = None
        self._time = 0.0
        self._running: dict[int, _Course] = {}
        self._finished: dict[str, deque[_Course]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        self._starts = 0
        self._first_pause = 0.0
        self._pauses: list[float] = []
        self._paused = 0.0
        """The workers that are between two jobs have been so for this long, together."""

    def update(self, now: float, jobs: Mapping[int, Work], workers: int, failed: Collection[int] = ()) -> None:
        """Takes the jobs that are left, by their numbers. One that is no longer among them has finished or `failed`."""
        elapsed = 0 if self._began is None else now - self._time
        self._began, self._time = now if self._began is None else self._began, now
        workers = max(1, workers, sum(work.workers for work in jobs.values()))
        self._follow_pauses(elapsed, jobs, workers)
        self._follow_courses(elapsed, jobs, failed)
        estimate = self._estimate(jobs, workers)
        if estimate is None or self.seconds_left is None:
            self.seconds_left = estimate
            return
        expected = max(0, self.seconds_left - elapsed)
        easing = max(_FIRST_SECONDS, _EASING * min(now - self._began, max(expected, estimate)))
        self.seconds_left = estimate + (expected - estimate) * math.exp(-elapsed / easing)

    def _follow_pauses(self, elapsed: float, jobs: Mapping[int, Work], workers: int) -> None:
        """A pause has all that keeps a worker from its next job: fetching, hashing and loading."""
        new = [work for number, work in jobs.items() if work.workers and number not in self._running]
        pausing = _pausing(jobs, workers) + len(new)
        self._paused = self._paused + elapsed * pausing if pausing else 0
        for _ in new:
            pause = self._paused / pausing
            self._paused, pausing, self._starts = self._paused - pause, pausing - 1, self._starts + 1
            # A worker's first pause has its engine's start.
            if self._starts <= workers:
                self._first_pause = pause
            else:
                self._pauses = [*self._pauses, pause][-_REMEMBERED * workers :]

    def _follow_courses(self, elapsed: float, jobs: Mapping[int, Work], failed: Collection[int]) -> None:
        for number, course in list(self._running.items()):
            if work := jobs.get(number):
                course.seconds += elapsed * work.workers
                course.note(work.tokens_left)
                continue
            del self._running[number]
            course.seconds += elapsed
            course.note(0)
            if course.tokens and number not in failed:
                self._finished[course.model].append(course)
        for number, work in jobs.items():
            if work.workers and number not in self._running:
                self._running[number] = _Course(work.model, work.tokens_left)

    def _estimate(self, jobs: Mapping[int, Work], workers: int) -> float | None:
        self.seconds_left_of = {}
        paces = self._paces()
        if not (jobs and paces):
            return None
        alike = Counter((work.model, work.tokens_left) for work in jobs.values())
        seconds = {(model, tokens): self._seconds_for(model, tokens, paces) for model, tokens in alike}
        for number, work in jobs.items():
            if work.workers:
                self.seconds_left_of[number] = seconds[work.model, work.tokens_left] / work.workers
        pauses = [self._pause_before(work) for work in jobs.values() if not work.workers]
        spent = min(self._paused, sum(pauses[: _pausing(jobs, workers)]))
        return (sum(seconds[kind] * count for kind, count in alike.items()) + sum(pauses) - spent) / workers

    def _paces(self) -> dict[str | None, float]:
        """Returns the seconds that a token has taken, for each model, and under None for all together."""
        answered: dict[str | None, int] = defaultdict(int)
        seconds: dict[str | None, float] = defaultdict(float)
        for course in (*self._running.values(), *(one for courses in self._finished.values() for one in courses)):
            for model in (course.model, None):
                answered[model] += course.marks[-1][0]
                seconds[model] += course.marks[-1][1]
        return {model: seconds[model] / answered[model] for model in answered if seconds[model] >= _FIRST_SECONDS}

    def _seconds_for(self, model: str, tokens: int, paces: Mapping[str | None, float]) -> float:
        pace = paces.get(model, paces[None])
        if tokens and (courses := self._finished.get(model)):
            return statistics.fmean(course.seconds_for_last(tokens, pace) for course in courses)
        return tokens * pace

    def _pause_before(self, work: Work) -> float:
        if self._pauses:
            return sum(self._pauses) / len(self._pauses)
        return 0 if work.swaps else self._first_pause


def _pausing(jobs: Mapping[int, Work], workers: int) -> int:
    """Counts the workers that compute nothing, though a job waits for them."""
    return min(workers - sum(work.workers for work in jobs.values()), sum(not work.workers for work in jobs.values()))
