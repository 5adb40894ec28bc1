"""Decides what each worker does next. It has no Ray, no clock and no I/O: callers tell it what happened."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from evalsweep.orchestrator.scheduler.suspects import Suspects

MAX_HASHING = 4
"""At most this many checkpoints are hashed at once, which bounds the reads across the cluster."""
MAX_IN_FLIGHT = 8192
"""A worker holds at most this many requests, however short they are."""


class PendingRequest(NamedTuple):
    """It says where a request lies in the shards. The text is read only when it is sent."""

    key: str
    shard: str
    row: int
    sample: int
    tokens: int
    shared: int = 0
    """About this many of its tokens are those of the request before, as the choices of one question are."""


class Hash(NamedTuple):
    """Hash the job's files on this worker's node, then call `hashed` or `close`."""

    job: int
    worker: int


class Open(NamedTuple):
    """Work out what the job has pending, and call `opened`, `postpone` or `close` before scheduling again."""

    job: int


class Load(NamedTuple):
    worker: int
    job: int


class Send(NamedTuple):
    worker: int
    job: int
    requests: list[PendingRequest]


Action = Hash | Open | Load | Send


@dataclass(slots=True)
class _Worker:
    job: int | None = None
    capacity: int | None = None
    """Its engine takes this many tokens at a time. It is None until the engine is loaded."""
    in_flight: dict[str, PendingRequest] = field(default_factory=dict)
    tokens: int = 0
    shared: int = 0
    """This many of those tokens cost its engine nothing."""
    next: int | None = None
    """This job is reserved for it, and is hashed while the present one runs."""
    suspended: bool = False
    absent: bool = False
    """An absent worker is waiting for a node."""
    on_trial: bool = False
    """While it holds suspect requests, nothing may be added to them."""
    last_load_seconds: float | None = None

    @property
    def usable(self) -> bool:
        return not (self.suspended or self.absent)

    def fullness(self, share: int) -> float:
        """Returns 1 when it has its share of its job's tokens, or as much as its engine takes."""
        distinct = (self.tokens - self.shared) / (self.capacity or 1)
        return max(distinct, self.tokens / max(share, 1), len(self.in_flight) / MAX_IN_FLIGHT)


@dataclass(slots=True)
class _JobQueue:
    queue: deque[PendingRequest]
    tokens: int
    """It counts the requests that are queued and those in flight."""
    workers: set[int] = field(default_factory=set)
    answered: int = 0
    seconds: float = 0
    """The answered tokens took this long, summed over workers."""
    suspects: Suspects[PendingRequest] = field(default_factory=Suspects)
    joinable: bool = True

    @property
    def has_more(self) -> bool:
        return bool(self.queue or self.suspects.trials)


class Scheduler:
    def __init__(self, jobs: Iterable[int] = (), hashed: Iterable[int] = ()) -> None:
        self._waiting = deque(jobs)
        self._hashed = set(hashed)
        self._hashing: set[int] = set()
        self._postponed: dict[int, list[int]] = {}
        self._open: dict[int, _JobQueue] = {}
        self._workers = [_Worker()]
        self._longest_load = 0.0

    @property
    def finished(self) -> bool:
        return not (self._waiting or self._open or any(worker.next is not None for worker in self._workers))

    @property
    def available(self) -> int:
        return sum(worker.usable for worker in self._workers)

    @property
    def unserved(self) -> int:
        """Counts the jobs that wait for a worker to become free."""
        return len(self._waiting) + sum(worker.next is not None and worker.job is not None for worker in self._workers)

    def add(self, job: int, *, hashed: bool, first: bool = False) -> None:
        if first:
            self._waiting.appendleft(job)
        else:
            self._waiting.append(job)
        if hashed:
            self._hashed.add(job)

    def departed(self, number: int) -> None:
        """The worker has no node. Its requests, and the job that was reserved for it, go to others."""
        self.requeue(number)
        worker = self._workers[number]
        if worker.next is not None:
            self._hashing.discard(worker.next)
            self._waiting.appendleft(worker.next)
        worker.next, worker.absent = None, True

    def arrived(self, number: int) -> None:
        self._workers[number].absent = False

    def suspend(self, number: int) -> None:
        """Give this worker no more jobs. The one that is reserved for it goes to another."""
        self._workers[number].suspended = True

    def resume(self, number: int) -> None:
        self._workers[number].suspended = False

    def grow(self, workers: int) -> None:
        self._workers += [_Worker() for _ in range(workers - len(self._workers))]

    def hashed(self, job: int) -> None:
        self._hashing.discard(job)
        self._hashed.add(job)

    def unhashed(self, job: int) -> int | None:
        """The job is to be hashed again. Returns the worker that it was reserved for, if it still was."""
        for number, worker in enumerate(self._workers):
            if worker.next == job:
                worker.next = None
                self._hashing.discard(job)
                self._waiting.appendleft(job)
                return number
        return None

    def opened(self, job: int, requests: Iterable[PendingRequest]) -> None:
        queue = deque(requests)
        self._open[job] = _JobQueue(queue, sum(request.tokens for request in queue))

    def postpone(self, job: int, until: int) -> None:
        """Open the job again when another is closed."""
        self._postponed.setdefault(until, []).append(job)

    def close(self, job: int) -> None:
        """The job needs no more work: it is done, or has failed."""
        self._hashing.discard(job)
        if self._open.pop(job, None) is None and job in self._waiting:
            self._waiting.remove(job)
        self._waiting.extendleft(reversed(self._postponed.pop(job, [])))
        for worker in self._workers:
            if worker.next == job:
                worker.next = None
            if worker.job == job:
                self._release(worker)

    def loaded(self, number: int, capacity: int, seconds: float = 0) -> None:
        self._workers[number].capacity = capacity
        self._workers[number].last_load_seconds = seconds
        self._longest_load = max(self._longest_load, seconds)

    def answered(self, number: int, keys: Iterable[str], seconds: float = 0) -> bool:
        """Returns whether the worker's job has nothing left."""
        worker = self._workers[number]
        assert worker.job is not None
        job = self._open[worker.job]
        job.seconds += seconds
        for key in keys:
            request = worker.in_flight.pop(key)
            worker.tokens -= request.tokens
            worker.shared -= request.shared
            job.tokens -= request.tokens
            job.answered += request.tokens
        return self.is_exhausted(worker.job)

    def is_exhausted(self, job: int) -> bool:
        state = self._open[job]
        return not state.has_more and not any(self._workers[number].in_flight for number in state.workers)

    def crashed(self, number: int) -> list[PendingRequest]:
        """Requeues the worker's requests, of which one may be to blame. Returns the one that is given up, if any."""
        worker = self._workers[number]
        assert worker.job is not None
        job = self._open[worker.job]
        cleared, blamed = job.suspects.blame(list(worker.in_flight.values()))
        job.tokens -= sum(request.tokens for request in blamed)
        worker.in_flight = {request.key: request for request in cleared}
        self.requeue(number)
        return blamed

    def is_loaded(self, job: int) -> bool:
        return any(self._workers[number].capacity for number in self._open[job].workers)

    def is_loading_or_loaded(self, job: int) -> bool:
        return job in self._open and bool(self._open[job].workers)

    def forbid_joining(self, job: int) -> None:
        self._open[job].joinable = False

    def requeue(self, number: int) -> None:
        """Takes the worker off its job, and puts its requests at the front of the queue, to be sent again."""
        worker = self._workers[number]
        if worker.job is not None:
            job = self._open[worker.job]
            job.queue.extendleft(reversed(worker.in_flight.values()))
            job.workers.remove(number)
        self._release(worker)

    def tokens_left(self, job: int) -> int:
        return self._open[job].tokens

    def job_of(self, number: int) -> int | None:
        return self._workers[number].job

    def is_idle(self, number: int) -> bool:
        worker = self._workers[number]
        return worker.job is None and (worker.next is None or worker.suspended)

    def schedule(self) -> list[Action]:
        """Returns what is to be done now. Call it again after an `Open`, which always comes last."""
        actions: list[Action] = []
        for number, worker in enumerate(self._workers):
            drained = worker.capacity and not worker.in_flight
            if worker.job is not None and drained and not self._open[worker.job].has_more:
                self.requeue(number)  # The others hold all that is left of its job.
        idle = [number for number, worker in enumerate(self._workers) if worker.job is None and worker.usable]
        for number in idle:
            actions += self._reserve(number)
        for number in idle:
            if (job := next((job for job, state in self._open.items() if not state.workers), None)) is not None:
                actions.append(self._assign(number, job))
            elif (job := self._take_hashed(number)) is not None:
                return [*actions, Open(job)]
            elif (
                self._workers[number].next is None and not self._waiting and (job := self._to_join(number)) is not None
            ):
                actions.append(self._assign(number, job))
        for number, worker in enumerate(self._workers):
            actions += self._reserve(number)
            if worker.job is not None and (requests := self._supply(worker, self._open[worker.job])):
                actions.append(Send(number, worker.job, requests))
        return actions

    def _reserve(self, number: int) -> list[Hash]:
        """Give the worker a next job, and have it hashed while this one runs."""
        worker = self._workers[number]
        if worker.next is not None or not worker.usable or not self._waiting:
            return []
        if self._waiting[0] in self._hashed:
            worker.next = self._waiting.popleft()
        elif len(self._hashing) < MAX_HASHING:
            worker.next = self._waiting.popleft()
            self._hashing.add(worker.next)
            return [Hash(worker.next, number)]
        return []

    def _take_hashed(self, number: int) -> int | None:
        """Takes the job that is reserved for the worker or, if there is none, one that a busy worker has waiting."""
        busy = [worker for worker in self._workers if worker.job is not None or worker.suspended]
        for worker in busy if self._workers[number].next is None else [self._workers[number]]:
            if worker.next is not None and worker.next in self._hashed:
                job, worker.next = worker.next, None
                return job
        return None

    def _to_join(self, number: int) -> int | None:
        """Picks the job with the most tokens per worker, among those that will still have some to give after a load.

        Among equals it is the one opened last, which would finish last.
        """
        load_seconds = self._workers[number].last_load_seconds
        if load_seconds is None:
            load_seconds = self._longest_load
        tokens_each = {}
        for job, state in reversed(self._open.items()):
            queued = state.tokens - sum(self._workers[worker].tokens for worker in state.workers)
            # Before its first answers a job's pace is unknown, and an idle worker has nothing better to do.
            lasts = queued * state.seconds / state.answered / len(state.workers) if state.answered else math.inf
            if state.joinable and len(state.queue) > len(state.workers) and lasts >= load_seconds:
                tokens_each[job] = state.tokens / len(state.workers)
        return max(tokens_each, key=lambda job: tokens_each[job], default=None)

    def _assign(self, number: int, job: int) -> Load:
        self._workers[number].job = job
        self._open[job].workers.add(number)
        return Load(number, job)

    def _release(self, worker: _Worker) -> None:
        worker.job = worker.capacity = None
        worker.in_flight = {}
        worker.tokens = worker.shared = 0

    def _supply(self, worker: _Worker, job: _JobQueue) -> list[PendingRequest]:
        """Takes from the job's queue the requests that the worker has room for."""
        if worker.capacity is None or (worker.on_trial and worker.in_flight):
            return []
        # Suspects come last, so that they hold up no other task's result.
        worker.on_trial = bool(job.suspects.trials) and not job.queue and not worker.in_flight
        if worker.on_trial:
            trial = job.suspects.trials.popleft()
            worker.in_flight = {request.key: request for request in trial}
            worker.tokens = sum(request.tokens for request in trial)
            worker.shared = sum(request.shared for request in trial)
            return trial
        share = -(-job.tokens // len(job.workers))
        # Topping up in large steps gives the engine enough at a time to sort into batches.
        if worker.in_flight and worker.fullness(share) > 0.75:
            return []
        requests: list[PendingRequest] = []
        while job.queue:
            request = job.queue[0]
            full = worker.in_flight and worker.fullness(share) >= 1
            # A sample's requests share their prompt, so they go to one worker together.
            if full and not (requests and (requests[-1].shard, requests[-1].sample) == (request.shard, request.sample)):
                break
            requests.append(job.queue.popleft())
            worker.in_flight[request.key] = request
            worker.tokens += request.tokens
            worker.shared += request.shared
        return requests
