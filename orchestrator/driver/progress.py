"""Counts a run's progress, and keeps its display and its row in the store up to date."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from evalsweep.orchestrator.outcome import Outcome
from evalsweep.orchestrator.plan.jobs import Job
from evalsweep.orchestrator.store import runs
from evalsweep.orchestrator.store.database import Database
from evalsweep.workers import messages
from evalsweep.workers.engines.base import Shortcut

_RATE_SECONDS = 30
_FIRST_RATE_SECONDS = 2


@dataclass(slots=True)
class JobProgress:
    label: str
    total: int
    tokens_left: int
    """With an allowance for each answer."""
    state: str = "waiting"
    done: int = 0
    failed: int = 0
    tokens: int = 0
    """Computed so far."""
    recent: deque[tuple[float, int, int]] = field(default_factory=deque)
    """The time, `tokens` and `tokens_left`, over the last moments."""

    def note(self) -> None:
        now = time.monotonic()
        self.recent.append((now, self.tokens, self.tokens_left))
        while len(self.recent) > 2 and now - self.recent[1][0] > _RATE_SECONDS:
            self.recent.popleft()

    def rates(self) -> tuple[float, float]:
        """Per second: the tokens computed, and the tokens of requests that were answered."""
        if self.state != "running" or len(self.recent) < 2:
            return 0, 0
        then, tokens, left = self.recent[0]
        if (seconds := time.monotonic() - then) < _FIRST_RATE_SECONDS:
            return 0, 0
        return (self.tokens - tokens) / seconds, (left - self.tokens_left) / seconds


class Display(Protocol):
    def announce(self, activity: str) -> None: ...

    def notice(self, text: str) -> None: ...

    def problem(self, text: str) -> None: ...

    def show(self, jobs: Sequence[JobProgress]) -> None: ...


class Tally:
    def __init__(self, database: Database, run_id: int, outcome: Outcome, display: Display) -> None:
        self._database = database
        self._outcome = outcome
        self._workers: dict[int, dict[str, Any]] = {}
        self._assigned: dict[int, int] = {}
        self._nodes: dict[str, dict[str, Any]] = {}
        self._unshared = 0
        self._engaged: dict[int, float] = {}
        """When each worker that holds its devices was first given a job."""
        self._engaged_before = 0.0
        self.run_id = run_id
        self.display = display
        self.jobs: list[JobProgress] = []
        outcome.seconds |= {"hashing": 0, "loading": 0, "computing": 0}

    def admitted(self, job: Job) -> None:
        self.jobs.append(JobProgress(job.checkpoint.label, job.requests, job.tokens))
        self._outcome.requests.total += job.requests

    def hashed(self, job: int, seconds: float) -> None:
        self.jobs[job].state = "waiting"
        self._outcome.seconds["hashing"] += seconds

    def opened(self, job: int, *, reused: int, tokens: int) -> None:
        self.jobs[job].done, self.jobs[job].tokens_left = reused, tokens
        self._outcome.requests.reused += reused

    def started(self, event: messages.Started) -> None:
        self._workers[event.worker] = {"node": event.node, "pid": event.pid}
        self._nodes.setdefault(event.node, {"hardware": event.hardware, "versions": dict(event.versions)})

    def assigned(self, worker: int, job: int) -> None:
        self._assigned[worker] = job
        self._engaged.setdefault(worker, time.monotonic())
        if self.jobs[job].state != "running":
            self.jobs[job].state = "loading"

    def loaded(self, job: int, event: messages.Loaded) -> None:
        if event.worker in self._workers:
            self._nodes[self._workers[event.worker]["node"]]["versions"] |= event.versions
        self._outcome.engines.starts += not event.swapped
        self._outcome.engines.swaps += event.swapped
        self._outcome.seconds["loading"] += event.seconds
        self.jobs[job].state = "running"
        self.jobs[job].note()
        for shortcut, reason in event.fallbacks.items():
            self.fell_back(shortcut, self.jobs[job].label, reason)

    def fell_back(self, shortcut: Shortcut, checkpoint: str, reason: str) -> None:
        fallback = {"shortcut": shortcut, "checkpoint": checkpoint, "reason": reason}
        if fallback not in self._outcome.fallbacks:
            self._outcome.fallbacks.append(fallback)

    def received(self, job: int, output: messages.Output, tokens_left: int) -> None:
        progress, requests = self.jobs[job], self._outcome.requests
        requests.computed += len(output.responses)
        requests.failed += len(output.failures)
        self._outcome.seconds["computing"] += output.seconds
        progress.done += len(output.responses)
        progress.failed += len(output.failures)
        progress.tokens += output.tokens
        tokens = self._outcome.tokens
        self._unshared += output.unshared
        tokens.computed += output.tokens
        tokens.saved = max(0, self._unshared - tokens.computed)
        tokens.answered += progress.tokens_left - tokens_left
        progress.tokens_left = tokens_left
        progress.note()

    def failed(self, job: int, requests: int, tokens_left: int) -> None:
        self.jobs[job].failed += requests
        self.jobs[job].tokens_left = tokens_left
        self._outcome.requests.failed += requests

    def lost(self, worker: int) -> None:
        self._workers.pop(worker, None)
        self._assigned.pop(worker, None)
        if worker in self._engaged:
            self._engaged_before += time.monotonic() - self._engaged.pop(worker)

    def abandoned(self, job: int) -> None:
        progress = self.jobs[job]
        self.failed(job, progress.total - progress.done - progress.failed, 0)

    def closed(self, job: int) -> None:
        progress = self.jobs[job]
        progress.state, progress.tokens_left = "failed" if progress.failed else "done", 0
        progress.recent.clear()
        self._assigned = {worker: own for worker, own in self._assigned.items() if own != job}

    def publish(self, state: str = "running") -> None:
        self.display.show(self.jobs)
        workers = [
            place | {"checkpoint": self.jobs[self._assigned[number]].label if number in self._assigned else None}
            for number, place in sorted(self._workers.items())
        ]
        outcome = self._outcome
        engaged = self._engaged_before + sum(time.monotonic() - since for since in self._engaged.values())
        outcome.seconds["waiting"] = max(0, engaged - outcome.seconds["loading"] - outcome.seconds["computing"])
        runs.update(
            self._database,
            self.run_id,
            state=state,
            requests=asdict(outcome.requests) | {"done": outcome.requests.done},
            tokens=asdict(outcome.tokens),
            engines=asdict(outcome.engines),
            workers=workers if state == "running" else [],
            nodes=self._nodes,
            seconds=outcome.seconds,
            problems=outcome.problems,
        )
