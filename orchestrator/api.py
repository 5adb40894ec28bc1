"""Runs a sweep from start to end."""

import contextlib
import functools
import math
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal

from evalsweep.orchestrator.checkpoints.discovery import NothingThere
from evalsweep.orchestrator.cluster import Cluster
from evalsweep.orchestrator.driver.display import Progress
from evalsweep.orchestrator.driver.loop import Driver, Parts
from evalsweep.orchestrator.driver.progress import Display, Tally
from evalsweep.orchestrator.dry_run import fetch, preview
from evalsweep.orchestrator.outcome import Outcome, Problems
from evalsweep.orchestrator.plan import advice
from evalsweep.orchestrator.plan.engine_choice import engine_name
from evalsweep.orchestrator.plan.jobs import Job, about
from evalsweep.orchestrator.plan.planner import Planner
from evalsweep.orchestrator.plan.preparer import Preparer
from evalsweep.orchestrator.plan.selection import Candidate, Selection
from evalsweep.orchestrator.scoring.recorder import Recorder
from evalsweep.orchestrator.signals import Interrupted, Signals
from evalsweep.orchestrator.store import new_log, queries, results, runs, sightings, store_folder
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.memory import Memory
from evalsweep.orchestrator.sweep.spec import Sweep
from evalsweep.orchestrator.task_process import TaskProcess
from evalsweep.orchestrator.trackers.publisher import Publisher
from evalsweep.orchestrator.watch import staging
from evalsweep.orchestrator.watch.converting import Converter
from evalsweep.orchestrator.watch.intake import Intake
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.redaction import redact
from evalsweep.workers import devices
from evalsweep.workers.engines import engine_class
from evalsweep.workers.messages import Deadlines, Notice

Mode = Literal["run", "dry-run", "prepare"]


def run(
    sweep: Sweep,
    *,
    store: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
    force: bool = False,
    progress: bool = False,
) -> Outcome:
    """Evaluate what the store does not have yet.

    Raises `InputError` if nothing can run. On Ctrl-C, SIGTERM or SIGUSR1 it saves, and then passes the signal on.
    """
    with Progress(enabled=progress) as display:
        outcome, received = Run(sweep, store_folder(store), display, force=force).execute(
            "dry-run" if dry_run else "run"
        )
    if received:
        signal.raise_signal(received)
    return outcome


class Run:
    def __init__(self, sweep: Sweep, store: Path, display: Display, *, force: bool) -> None:
        self._sweep = sweep
        self._store = store
        self._display = display
        self._force = force
        self._spec = redact(sweep.model_dump(mode="json", exclude_unset=True))
        self._log = new_log(store)
        self._started = time.monotonic()
        self._problems = Problems()
        self._outcome = Outcome(problems=self._problems.messages)
        self._signals = Signals()
        self._events: SimpleQueue[Any] = SimpleQueue()

    def execute(self, mode: Mode) -> tuple[Outcome, int | None]:
        """Returns the outcome, and the signal that interrupted the run, if one did."""
        with self._signals.handled(), contextlib.ExitStack() as self._resources:
            try:
                self._execute(mode)
            except Interrupted:
                self._outcome.status = "interrupted"
            finally:
                self._signals.defer(lambda: None)
        return self._outcome, self._signals.received

    @functools.cached_property
    def _database(self) -> Database:
        """Made only when the sweep is known to name something."""
        return self._resources.enter_context(contextlib.closing(Database(self._store, create=True)))

    def _execute(self, mode: Mode) -> None:
        sweep = self._sweep
        self._selection = Selection(sweep)
        candidates = self._find(watching=sweep.watch and mode == "run")
        self._since = self._first_counted_run()
        deadlines = Deadlines(sweep.load_timeout, sweep.stall_timeout)
        address = None if mode == "prepare" else sweep.ray
        patience = 0 if mode != "run" else math.inf if sweep.watch else sweep.load_timeout
        self._cluster = Cluster(address, sweep.workers, deadlines, self._log, self._events.put, patience)
        self._process = TaskProcess(self._log, trust_remote_code=sweep.trust_remote_code)
        self._converter = Converter(self._store, sweep.stage, sweep.load_timeout, self._log)
        for part in (self._cluster, self._process, self._converter):
            self._resources.callback(part.close)

        candidates = [own._replace(checkpoint=self._converter.recall(own.checkpoint)) for own in candidates]
        slow = sweep.watch or sweep.stage or any(self._converter.wanted(own.checkpoint) for own in candidates)
        if slow and any(entry.spec.engine == "server" for entry in self._selection.entries):
            raise InputError("a server keeps the weights that it has.", "Leave out --watch, --stage and --convert.")
        if mode == "run" and slow:
            return self._drive(candidates, None)
        warm = functools.cache(lambda: self._warm_workers(candidates) if mode == "run" and not address else None)

        def announce(activity: str) -> None:
            warm()
            self._display.announce(activity)

        planner = self._planner(self._database, announce, self._display.notice)
        jobs = planner.plan(self._converted(candidates, mode), self._problems)
        if not jobs and self._problems.messages:
            raise self._problems.as_error()
        if mode == "run":
            return self._drive(candidates, jobs)
        self._report_planning(candidates)
        if mode == "prepare":
            fetch(jobs, self._outcome, self._problems, self._display)
        else:
            preview(self._database, jobs, self._since, self._outcome, self._problems, self._display)
        self._outcome.status = "prepared" if mode == "prepare" else "dry-run"
        return None

    def _find(self, *, watching: bool) -> list[Candidate]:
        def failed(error: InputError) -> None:
            if not (watching and isinstance(error, NothingThere)):
                self._problems.add(error)

        stored = Database.exists(self._store)
        found = self._selection.find(lambda spec: staging.survivors(self._database, spec) if stored else [], failed)
        if not found and self._problems.messages:
            raise self._problems.as_error()
        return found

    def _converted(self, candidates: list[Candidate], mode: Mode) -> list[Candidate]:
        ready = []
        for candidate in candidates:
            checkpoint = candidate.checkpoint
            if not self._converter.wanted(checkpoint):
                ready.append(candidate)
            elif mode == "dry-run":
                self._display.notice(f"{checkpoint.label} is yet to be converted, and is not counted.")
            else:
                self._display.announce(f"converting {checkpoint.label}")
                try:
                    ready.append(candidate._replace(checkpoint=self._converter.convert(self._database, checkpoint)))
                except InputError as error:
                    self._problems.add(about(checkpoint, error))
        return ready

    def _planner(self, database: Database, announce: Callable[[str], None], notice: Callable[[str], None]) -> Planner:
        data_dir = self._sweep.data_dir
        preparer = Preparer(Memory(database), self._store, self._process, data_dir, announce, force=self._force)
        return Planner(self._selection, database, preparer, self._cluster, self._since, notice)

    def _report_planning(self, candidates: list[Candidate]) -> None:
        checkpoints = [own.checkpoint for own in candidates]
        doubts = advice.notices(self._database, self._sweep, checkpoints, self._selection.leaves)
        for text in (*self._selection.notices, *doubts):
            self._display.notice(text)
        self._outcome.seconds["preparing"] = time.monotonic() - self._started
        self._problems.release(self._display.problem)

    def _drive(self, candidates: list[Candidate], jobs: list[Job] | None) -> None:
        """Without jobs, the candidates are taken in while the first of them already run."""
        sweep, database, outcome, problems = self._sweep, self._database, self._outcome, self._problems
        if sweep.stage:
            staging.check_folder(sweep.stage)
        self._report_planning(candidates)
        self._signals.defer(lambda: self._events.put(None))
        run_id = runs.start(database, self._spec, devices.versions(), devices.hardware(), forced=self._force)
        sightings.see(database, run_id, (own.checkpoint for own in candidates))
        recorder = Recorder(
            database, self._process, run_id, sweep.score_timeout, problems, self._events.put, self._display.notice
        )
        tally = Tally(database, run_id, outcome, self._display)
        publisher = Publisher(database, sweep, self._log, self._display.notice)
        self._resources.callback(publisher.finish, lambda: self._signals.received)
        self._resources.callback(self._cluster.close)  # The GPUs need not wait for a tracker.
        parts = Parts(
            database, self._cluster, recorder, publisher, tally, problems, self._signals, self._events, self._log
        )
        try:
            intake = self._start_intake(candidates, run_id) if jobs is None else None
            if not Driver(parts, sweep, self._since).run(jobs or [], intake):
                outcome.status = "interrupted"
            elif not problems.messages:
                outcome.status = "complete"
        except InputError as error:
            problems.add(error)
            if not outcome.requests.computed:
                raise
        finally:
            outcome.seconds["total"] = time.monotonic() - self._started
            with contextlib.suppress(InputError):  # On a full disk, which the problems already tell of.
                tally.publish(outcome.status)
        outcome.scores = queries.public(queries.scores_of(database, recorder.result_ids))
        if outcome.status == "incomplete" and problems.all_input and not outcome.requests.done:
            raise problems.as_error()

    def _start_intake(self, candidates: list[Candidate], run_id: int) -> Intake:
        announce, deliver = self._display.announce, self._events.put

        def planner(database: Database) -> Planner:
            return self._planner(database, announce, lambda text: deliver(Notice(text)))

        intake = Intake(self._sweep, self._selection, self._converter, planner, run_id, announce, deliver)
        self._resources.callback(intake.stop)
        intake.start(self._store, candidates)
        return intake

    def _warm_workers(self, candidates: list[Candidate]) -> None:
        """Start Ray while tasks are prepared, if work is all but certain, and so is the kind of worker."""
        if not self._force and all(results.has_task(self._database, task.name) for task in self._selection.leaves):
            return
        needs = set()
        for checkpoint, arguments, *_ in candidates:
            for has_own_code in {False, arguments.trust_remote_code}:
                name = engine_name(checkpoint, has_own_code, devices.can_run_vllm)
                engine = engine_class(name)
                try:
                    engine.check(arguments.engine_args)
                except InputError:
                    return
                needs.add((name, engine.gpus(arguments.engine_args), engine.workers(arguments.engine_args)))
        if len(needs) == 1:
            ((name, gpus, workers),) = needs
            self._cluster.plan_workers(gpus, workers)
            self._cluster.warm(name)

    def _first_counted_run(self) -> int:
        if not self._force:
            return 0
        first, resumes = runs.unfinished_forced(self._database, self._spec)
        if resumes:
            self._display.notice(f"resuming the forced run {first}. To start over, first run once without --force.")
        return first
