"""Adds up a run's progress in its `Outcome`, and keeps its display and its row in the store up to date."""

import functools
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, get_args

from evalsweep.orchestrator.driver.display import Display
from evalsweep.orchestrator.driver.forecast import Forecast, Work
from evalsweep.orchestrator.driver.jobs import JobState, Stage
from evalsweep.orchestrator.driver.meter import Meter
from evalsweep.orchestrator.outcome import Outcome, Wait
from evalsweep.orchestrator.plan.jobs import Job
from evalsweep.orchestrator.store import runs
from evalsweep.orchestrator.store.database import Database
from evalsweep.workers import messages
from evalsweep.workers.batches import size
from evalsweep.workers.engines import engine_class
from evalsweep.workers.engines.base import Shortcut


class Progress:
    def __init__(self, database: Database, run_id: int, outcome: Outcome, display: Display) -> None:
        self._database = database
        self._run_id = run_id
        self._outcome = outcome
        self._display = display
        self._nodes: dict[str, dict[str, Any]] = {}
        self._unshared_tokens = 0
        self._forecast = Forecast()
        self._whole_work = functools.cache(_whole_work)
        outcome.seconds |= {"hashing": 0, "loading": 0, "computing": 0, "waiting": 0}
        outcome.waits = dict.fromkeys(get_args(Wait), 0)

    def _both(self, meter: Meter) -> tuple[Outcome, Outcome]:
        """What a job does counts for the run, and for the job itself."""
        return self._outcome, meter.outcome

    def _spent(self, meter: Meter, activity: str, seconds: float) -> None:
        for outcome in self._both(meter):
            outcome.seconds[activity] = outcome.seconds.get(activity, 0) + seconds

    def admitted(self, meter: Meter) -> None:
        for outcome in self._both(meter):
            outcome.requests.total += meter.total

    def hashed(self, meter: Meter, seconds: float) -> None:
        self._spent(meter, "hashing", seconds)

    def opened(self, state: JobState, *, reused: int, foreseen: int, tokens: int) -> None:
        """Its dialogues are `foreseen` to make this many requests, of which some may turn out to be stored."""
        state.meter.done = reused
        state.meter.asked = state.meter.total - foreseen
        state.meter.tokens_left = tokens
        for outcome in self._both(state.meter):
            outcome.requests.reused += 0 if state.is_repeat else reused

    def asked(self, meter: Meter, owner: Meter, *, is_foreseen: bool) -> None:
        """A dialogue has made a request that the store lacks. The total has those that were foreseen.

        `meter` is of the job that will answer, which may be the judge of the dialogue's `owner`.
        """
        self._outcome.requests.total += not is_foreseen
        meter.asked += 1
        meter.total = max(meter.total, meter.asked)
        owner.outcome.requests.total += not is_foreseen
        owner.outcome.requests.computed += meter is not owner

    def settled(self, meter: Meter, foreseen: int, computed: int, asked: int, *, is_whole: bool) -> None:
        """A dialogue's end shows how many of its requests were reused, and if it is whole, how many it has."""
        counted, known = max(foreseen, computed), max(asked, computed)
        for outcome in self._both(meter):
            outcome.requests.reused += known - computed
            outcome.requests.total += known - counted if is_whole else max(0, known - counted)

    def rejected(self, meter: Meter, verdicts: int) -> None:
        for outcome in self._both(meter):
            outcome.requests.computed -= verdicts
            outcome.requests.failed += verdicts

    def started(self, event: messages.Started) -> None:
        self._nodes.setdefault(event.node, {"hardware": event.hardware, "versions": dict(event.versions)})

    def loaded(self, state: JobState, event: messages.Loaded, node: str | None) -> None:
        if node is not None:
            self._nodes[node]["versions"] |= event.versions
        for outcome in self._both(state.meter):
            outcome.engines.starts += not event.swapped
            outcome.engines.swaps += event.swapped
        self._spent(state.meter, "loading", event.seconds)
        state.meter.take_reading()
        for shortcut, reason in event.fallbacks.items():
            self.fell_back(shortcut, state.label, reason)

    def waited(self, cause: Wait, seconds: float) -> None:
        self._outcome.waits[cause] += seconds

    def fell_back(self, shortcut: Shortcut, checkpoint: str, reason: str) -> None:
        fallback = {"shortcut": shortcut, "checkpoint": checkpoint, "reason": reason}
        if fallback not in self._outcome.fallbacks:
            self._outcome.fallbacks.append(fallback)

    def fallbacks_of(self, checkpoint: str) -> list[dict[str, str]]:
        return [fallback for fallback in self._outcome.fallbacks if fallback["checkpoint"] == checkpoint]

    def received(self, meter: Meter, output: messages.Output, tokens_left: int) -> None:
        self._unshared_tokens += output.unshared
        meter.tokens_unshared += output.unshared
        answered = size(output.answered)
        for outcome, unshared in zip(self._both(meter), (self._unshared_tokens, meter.tokens_unshared), strict=True):
            outcome.requests.computed += answered
            outcome.tokens.computed += output.tokens
            outcome.tokens.saved = max(0, unshared - outcome.tokens.computed)
            outcome.tokens.answered += meter.tokens_left - tokens_left
        self._spent(meter, "computing", output.seconds)
        meter.done += answered
        self.failed(meter, len(output.failures), tokens_left)
        meter.take_reading()

    def lost(self, responses: int) -> None:
        """Takes back the responses that could not be saved, which the next run has to compute again."""
        self._outcome.requests.computed -= responses

    def failed(self, meter: Meter, requests: int, tokens_left: int) -> None:
        meter.failed += requests
        meter.tokens_left = tokens_left
        for outcome in self._both(meter):
            outcome.requests.failed += requests

    def given_up(self, meter: Meter) -> None:
        self.failed(meter, meter.total - meter.done - meter.failed, 0)

    def show(self, jobs: Sequence[JobState], workers: list[dict[str, Any]], held_seconds: float) -> None:
        """Updates the display and the store. `held_seconds` is how long workers have held their devices, in all."""
        self._update_forecast(jobs, workers)
        self._display.show(jobs, self._forecast)
        seconds = self._outcome.seconds
        seconds["waiting"] = max(0, held_seconds - seconds["loading"] - seconds["computing"])
        waits = self._outcome.waits
        waits["requests"] = max(0, seconds["waiting"] - sum(waits.values()) + waits["requests"])
        self.save("running", workers)

    def _update_forecast(self, jobs: Sequence[JobState], workers: list[dict[str, Any]]) -> None:
        workers_of = Counter(worker["checkpoint"] for worker in workers)
        left: dict[int, Work] = {}
        for state in (state for state in jobs if not state.has_ended):
            if state.is_visit or state.is_partner or (work := self._whole_work(state.job)) is None:
                left.clear()
                break
            if state.stage is not Stage.SCORING:
                computing = max(1, workers_of[state.label]) if state.stage is Stage.RUNNING else 0
                left[state.number] = work._replace(tokens_left=state.meter.tokens_left, workers=computing)
        failed = {state.number for state in jobs if state.meter.failed}
        self._forecast.update(time.monotonic(), left, len(workers), failed)

    def save(self, state: str, workers: Sequence[dict[str, Any]] = ()) -> None:
        outcome = self._outcome
        runs.update(
            self._database,
            self._run_id,
            state=state,
            requests=asdict(outcome.requests) | {"done": outcome.requests.done},
            tokens=asdict(outcome.tokens),
            engines=asdict(outcome.engines),
            workers=list(workers),
            nodes=self._nodes,
            seconds=outcome.seconds,
            problems=outcome.problems,
        )


def _whole_work(job: Job) -> Work | None:
    """Returns None for a job with dialogues, whose requests follow from answers that are yet to come."""
    if any(planned.dialogue for planned in job.results):
        return None
    swaps = engine_class(job.engine.name).swaps and not job.swap_obstacle
    return Work(job.checkpoint.model, job.tokens, swaps=swaps)
