"""Decides what each worker does next. It has no Ray, no clock and no I/O: callers tell it what happened."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from evalsweep.orchestrator.scheduler.queue import Amount, Costs, JobQueue, singly

MAX_HASHING = 4
"""At most this many checkpoints are hashed at once, or one for each node, which bounds the reads of the cluster."""
MAX_IN_FLIGHT = 8192
"""A worker holds at most this many requests, however short they are."""
_TOP_UP = 0.75
"""A worker gets more when it is no fuller than this. Large steps give its engine enough to sort into batches."""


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
    requests: list[range]


Action = Hash | Open | Load | Send


@dataclass(slots=True)
class _Worker:
    job: int | None = None
    capacity: int | None = None
    """Its engine takes this many tokens at a time. It is None until the engine is loaded."""
    in_flight: set[int] = field(default_factory=set)
    held: Amount = field(default_factory=Amount)
    """It measures the requests in flight."""
    next: int | None = None
    """This job is reserved for it, and is hashed while the present one runs."""
    suspended: bool = False
    absent: bool = False
    """An absent worker is waiting for a node."""
    on_trial: bool = False
    """While it holds suspect requests, nothing may be added to them."""
    last_load_seconds: float | None = None
    can_swap: bool = False

    @property
    def usable(self) -> bool:
        return not (self.suspended or self.absent)

    @property
    def is_occupied(self) -> bool:
        return self.job is not None or self.suspended

    @property
    def may_have_room(self) -> bool:
        if self.capacity is None or (self.on_trial and self.in_flight):
            return False
        return self.held.distinct <= _TOP_UP * self.capacity and self.held.requests <= _TOP_UP * MAX_IN_FLIGHT


class Scheduler:
    def __init__(self, jobs: Iterable[int] = (), hashed: Iterable[int] = ()) -> None:
        self._waiting = deque(jobs)
        self._hashed = set(hashed)
        self._hashing: set[int] = set()
        self._postponed: dict[int, list[int]] = {}
        self._open: dict[int, JobQueue] = {}
        self._workers = [_Worker()]
        self._longest_load = self._last_swap = 0.0
        self.nodes = 1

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

    @property
    def has_queue(self) -> bool:
        """Tells whether some job can begin only when another ends."""
        return bool(self.unserved or self._postponed)

    def add(self, job: int, *, hashed: bool, first: bool = False) -> None:
        if first:
            self._waiting.appendleft(job)
        else:
            self._waiting.append(job)
        if hashed:
            self._hashed.add(job)

    def promote(self, job: int) -> None:
        """Moves the job to the head of the queue, if it is in it."""
        if job in self._waiting:
            self._waiting.remove(job)
            self._waiting.appendleft(job)

    def unreserve(self) -> None:
        """Puts the jobs that are reserved for busy workers back at the head of the queue, the newest first."""
        busy = [worker for worker in self._workers if worker.job is not None]
        self._waiting.extendleft(sorted(worker.next for worker in busy if worker.next is not None))
        for worker in busy:
            worker.next = None

    def departed(self, number: int) -> None:
        """The worker has no node. Its requests, and the job that was reserved for it, go to others."""
        self.requeue(number)
        self._hashing.difference_update(self._waiting)  # It may have been hashing one that was then overtaken.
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
        if job in self._waiting:
            self._hashing.discard(job)
        return None

    def opened(self, job: int, requests: Sequence[range], costs: Costs) -> None:
        self._open[job] = JobQueue(requests, costs)

    def extend(self, job: int, requests: Sequence[range]) -> None:
        """Gives an open job further requests. Its workers keep their engines."""
        self._open[job].extend(requests)

    def feed(self, job: int, costs: Costs) -> None:
        """Keeps the job open until it is closed, for requests with these costs. It must have answered all others."""
        queue = JobQueue([], costs)
        queue.is_fed = True
        if earlier := self._open.get(job):
            queue.workers, queue.joinable = earlier.workers, earlier.joinable
        self._open[job] = queue

    def hand(self, number: int, job: int, requests: Sequence[range]) -> bool:
        """Gives new requests to the worker that has their prefix, if it still has the job. The caller sends them.

        They take the room that the turns before them have left.
        """
        worker, queue = self._workers[number], self._open[job]
        if worker.job != job or worker.capacity is None or (worker.on_trial and worker.in_flight):
            return False
        worker.on_trial = False
        worker.in_flight.update(*requests)
        worker.held += (amount := queue.costs.of(requests))
        queue.tokens += amount.tokens
        return True

    def postpone(self, job: int, until: int) -> None:
        """Open the job again when another is closed."""
        self._postponed.setdefault(until, []).append(job)

    def close(self, job: int) -> None:
        """The job needs no more work: it is done, or has failed."""
        self._hashing.discard(job)
        if self._open.pop(job, None) is None and job in self._waiting:
            self._waiting.remove(job)
        self._waiting.extendleft(reversed(self._postponed.pop(job, [])))
        for postponed in (postponed for postponed in self._postponed.values() if job in postponed):
            postponed.remove(job)
        for worker in self._workers:
            if worker.next == job:
                worker.next = None
            if worker.job == job:
                self._release(worker)

    def loaded(
        self, number: int, capacity: int, seconds: float = 0, *, swapped: bool = False, can_swap: bool = False
    ) -> None:
        worker = self._workers[number]
        worker.capacity, worker.last_load_seconds, worker.can_swap = capacity, seconds, can_swap
        self._longest_load = max(self._longest_load, seconds)
        if swapped:
            self._last_swap = seconds

    def answered(self, number: int, requests: Sequence[range], seconds: float = 0) -> bool:
        """Returns whether the worker's job has nothing left."""
        worker = self._workers[number]
        assert worker.job is not None
        job = self._open[worker.job]
        amount = job.costs.of(requests)
        worker.in_flight.difference_update(*requests)
        worker.held -= amount
        assert worker.held.requests == len(worker.in_flight), "a request was answered that the worker did not hold"
        job.seconds += seconds
        job.tokens -= amount.tokens
        job.answered += amount.tokens
        return self.is_exhausted(worker.job)

    def is_exhausted(self, job: int) -> bool:
        state = self._open[job]
        return not state.has_more and not any(self._workers[number].in_flight for number in state.workers)

    def crashed(self, number: int) -> list[int]:
        """Requeues the worker's requests, of which one may be to blame. Returns the one that is given up, if any."""
        worker = self._workers[number]
        assert worker.job is not None
        job = self._open[worker.job]
        cleared, blamed = job.suspects.blame(sorted(worker.in_flight))
        job.tokens -= job.costs.of(singly(blamed)).tokens
        worker.in_flight = set(cleared)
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
            job.put_back(worker.in_flight)
            job.workers.remove(number)
        self._release(worker)

    def tokens_left(self, job: int) -> int:
        return self._open[job].tokens

    def job_of(self, number: int) -> int | None:
        return self._workers[number].job

    def is_idle(self, number: int) -> bool:
        worker = self._workers[number]
        return worker.job is None and (worker.next is None or worker.suspended)

    def waits_for(self, number: int) -> Literal["hashing", "idle"] | None:
        """Says why the worker has no job, or returns None if it has one."""
        worker = self._workers[number]
        if worker.job is not None:
            return None
        return "hashing" if worker.usable and (worker.next is not None or self._waiting) else "idle"

    def schedule(self) -> list[Action]:
        """Returns what is to be done now. Call it again after an `Open`, which always comes last."""
        for number, worker in enumerate(self._workers):
            drained = worker.capacity and not worker.in_flight
            if worker.job is not None and drained and not (queue := self._open[worker.job]).has_more:
                is_needed = queue.is_fed and (len(queue.workers) == 1 or not self.has_queue)
                if not is_needed:
                    self.requeue(number)  # The others hold all that is left of its job.
        idle = [number for number, worker in enumerate(self._workers) if worker.job is None and worker.usable]
        actions: list[Action] = [action for number in idle for action in self._reserve(number)]
        actions += self._employ(idle) if idle else []
        if actions and isinstance(actions[-1], Open):
            return actions
        for number, worker in enumerate(self._workers):
            if worker.next is None and self._waiting:
                actions += self._reserve(number)
            if worker.job is not None and worker.may_have_room and (requests := self._supply(worker)):
                actions.append(Send(number, worker.job, requests))
        return actions

    def _employ(self, idle: Sequence[int]) -> list[Load | Open]:
        """Gives each idle worker a job that has no worker, or else a job to open, or else one to join."""
        actions: list[Load | Open] = []
        unserved = deque(job for job, queue in self._open.items() if not queue.workers)
        # This worker cannot begin its next job yet, so another may.
        holder = next((worker for worker in self._workers if worker.is_occupied and worker.next in self._hashed), None)
        too_long = math.inf
        for number in idle:
            worker = self._workers[number]
            owner = holder if worker.next is None else worker
            load_seconds = self._load_seconds(worker)
            if unserved:
                actions.append(self._assign(number, unserved.popleft()))
                holder = holder or (worker if worker.next in self._hashed else None)
            elif owner and (job := owner.next) is not None and job in self._hashed:
                owner.next = None
                return [*actions, Open(job)]
            elif worker.next is None and not self._waiting and load_seconds < too_long:
                if (job := self._to_join(load_seconds)) is None:
                    too_long = load_seconds
                else:
                    actions.append(self._assign(number, job))
        return actions

    def _load_seconds(self, worker: _Worker) -> float:
        """Estimates the worker's next load. Until a swap has been timed, one is taken to be worth trying."""
        if worker.can_swap:
            return self._last_swap
        return self._longest_load if worker.last_load_seconds is None else worker.last_load_seconds

    def _reserve(self, number: int) -> list[Hash]:
        """Give the worker a next job, and have it hashed while this one runs."""
        worker = self._workers[number]
        if worker.next is not None or not worker.usable or not self._waiting:
            return []
        if self._waiting[0] in self._hashed or self._waiting[0] in self._hashing:
            worker.next = self._waiting.popleft()
        elif len(self._hashing) < max(MAX_HASHING, self.nodes):
            worker.next = self._waiting.popleft()
            self._hashing.add(worker.next)
            return [Hash(worker.next, number)]
        return []

    def _to_join(self, load_seconds: float) -> int | None:
        """Picks the job with the most tokens per worker, among those that will still have some to give after a load.

        Among equals it is the one opened last, which would finish last.
        """
        tokens_each = {}
        for job, queue in reversed(self._open.items()):
            workers = len(queue.workers)
            # Before its first answers a job's pace is unknown, and an idle worker has nothing better to do.
            lasts = queue.queued.tokens * queue.seconds / queue.answered / workers if queue.answered else math.inf
            if queue.joinable and queue.queued.requests > workers and lasts >= load_seconds:
                tokens_each[job] = queue.tokens / workers
        return max(tokens_each, key=lambda job: tokens_each[job], default=None)

    def _assign(self, number: int, job: int) -> Load:
        self._workers[number].job = job
        self._open[job].workers.add(number)
        return Load(number, job)

    def _release(self, worker: _Worker) -> None:
        worker.job = worker.capacity = None
        worker.in_flight, worker.held = set(), Amount()

    def _supply(self, worker: _Worker) -> list[range]:
        """Takes from its job's queue the requests that the worker has room for."""
        assert worker.job is not None and worker.capacity
        job, held = self._open[worker.job], worker.held
        share = -(-job.tokens // len(job.workers))
        # Suspects come last, so that they hold up no other task's result.
        worker.on_trial = bool(job.suspects.trials) and not job.queued.requests and not worker.in_flight
        if worker.on_trial:
            requests = singly(job.suspects.trials.popleft())
        elif job.queued.requests and held.tokens <= _TOP_UP * share:
            requests = job.take(Amount(MAX_IN_FLIGHT, share, worker.capacity) - held)
        else:
            return []
        worker.in_flight.update(*requests)
        worker.held += job.costs.of(requests)
        return requests
