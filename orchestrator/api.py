"""Runs a sweep from start to end: finds its checkpoints, plans a job for each, and hands the jobs to the driver."""

import contextlib
import functools
import math
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Literal

from evalsweep.orchestrator.checkpoints.discovery import Checkpoint, NothingThere
from evalsweep.orchestrator.cluster import Cluster
from evalsweep.orchestrator.driver.context import RunContext
from evalsweep.orchestrator.driver.display import Display
from evalsweep.orchestrator.driver.head_start import HeadStart
from evalsweep.orchestrator.driver.loop import Driver, Supply
from evalsweep.orchestrator.driver.progress import Progress
from evalsweep.orchestrator.driver.registration import Registration
from evalsweep.orchestrator.dry_run import fetch, preview
from evalsweep.orchestrator.helpers import Helpers
from evalsweep.orchestrator.history import scores
from evalsweep.orchestrator.outcome import Outcome, Problems
from evalsweep.orchestrator.plan import advice, gone, renaming
from evalsweep.orchestrator.plan.clashes import NameClash
from evalsweep.orchestrator.plan.engine_choice import engine_name
from evalsweep.orchestrator.plan.jobs import Job
from evalsweep.orchestrator.plan.planner import Planner
from evalsweep.orchestrator.plan.preparer import Preparer
from evalsweep.orchestrator.plan.selection import Candidate, Selection
from evalsweep.orchestrator.scoring.recorder import Recorder
from evalsweep.orchestrator.scoring.scorer import WarmScorer
from evalsweep.orchestrator.signals import Interrupted, Signals
from evalsweep.orchestrator.store import new_log, renames, results, runs, sightings, store_folder
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.memory import Memory
from evalsweep.orchestrator.sweep.spec import CheckpointSpec, Sweep
from evalsweep.orchestrator.task_process import TaskProcess
from evalsweep.orchestrator.trackers.publisher import Publisher
from evalsweep.orchestrator.upkeep import garbage
from evalsweep.orchestrator.watch import staging
from evalsweep.orchestrator.watch.converting import Converter
from evalsweep.orchestrator.watch.intake import Intake
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.redaction import redact
from evalsweep.workers import devices
from evalsweep.workers.engines import engine_class
from evalsweep.workers.messages import Deadlines, Notice

if TYPE_CHECKING:
    from evalsweep.orchestrator.driver.steering import Steering

Mode = Literal["run", "dry-run", "prepare"]


def run(
    sweep: Sweep,
    *,
    store: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
    force: bool = False,
    progress: bool = False,
) -> Outcome:
    """Evaluates what the store does not have yet.

    Raises `InputError` if nothing can run. On Ctrl-C, SIGTERM or SIGUSR1 it saves, and then passes the signal on.
    After `evalsweep cancel` it saves, and returns an outcome that is `interrupted`.
    """
    mode: Mode = "dry-run" if dry_run else "run"
    with Display(enabled=progress) as display:
        outcome, received = Run(sweep, store_folder(store), display, force=force).execute(mode)
    if received:
        signal.raise_signal(received)
    return outcome


class Run:
    takes_submissions = False
    """A session's run does, and so needs no checkpoint to begin with."""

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
        return self._outcome, self._signals.from_outside

    @functools.cached_property
    def _database(self) -> Database:
        """Opens the store on first use, so that a sweep which names nothing leaves no folder behind."""
        return self._resources.enter_context(contextlib.closing(Database(self._store, create=True)))

    @functools.cached_property
    def _registration(self) -> Registration:
        """Enters the run in the store on first use."""
        registration = Registration(self._database, self._spec, self._log, self._display, self._signals, self._force)
        return self._resources.enter_context(contextlib.closing(registration))

    def _execute(self, mode: Mode) -> None:
        sweep = self._sweep
        self._selection = Selection(sweep, takes_submissions=self.takes_submissions)
        candidates = self._narrowed(self._find(watching=sweep.watch and mode == "run"))
        self._since = self._first_counted_run()
        if mode == "run":
            # A run that is refused meanwhile gives its id back, and this one must count its own results.
            self._since = min(self._since, self._registration.run_id)
        self._make_processes(mode)
        unconverted = [candidate for candidate in candidates if self._converter.is_due(candidate.checkpoint)]
        self._needs_intake = bool(sweep.watch or sweep.stage or unconverted)
        if self._needs_intake and any(entry.spec.engine == "server" for entry in self._selection.entries):
            raise InputError("a server keeps the weights that it has.", "Leave out --watch, --stage and --convert.")
        if mode == "run":
            self._compute(candidates)
        elif mode == "prepare":
            jobs = self._plan(candidates)
            self._report_planning(candidates)
            fetch(jobs, self._outcome, self._problems, self._display)
            self._outcome.status = "prepared"
        else:
            for candidate in unconverted:
                self._display.notice(f"{candidate.checkpoint.label} is yet to be converted, and is not counted.")
            jobs = self._plan([candidate for candidate in candidates if candidate not in unconverted])
            self._report_planning(candidates)
            preview(self._database, jobs, self._since, self._outcome, self._problems, self._display)
            self._outcome.status = "dry-run"

    def _narrowed(self, candidates: list[Candidate]) -> list[Candidate]:
        """A plain sweep wants them all. A search replaces this method and the next."""
        return candidates

    def _compute(self, candidates: list[Candidate]) -> None:
        self._drive(candidates, None if self._needs_intake else self._plan(candidates, will_run=True))

    def _find(self, *, watching: bool) -> list[Candidate]:
        has_store = Database.exists(self._store)
        if has_store:
            garbage.finish_deleting(self._database)
            self._selection.known_paths.update(results.paths(self._database))
            self._selection.renames = renames.read(self._store)
        candidates, errors = self._selection.find(self._kept if has_store else lambda _: [], skip_clashes=watching)
        for error in errors:
            # A watch looks again, and tells of these itself for as long as they last.
            may_pass = isinstance(error, NothingThere) or (isinstance(error, NameClash) and candidates)
            if not (watching and may_pass):
                self._problems.add(error)
        if not candidates and self._problems.errors:
            raise self._problems.as_error()
        return candidates

    def _kept(self, entry: CheckpointSpec) -> list[Checkpoint]:
        """Returns the entry's deleted checkpoints of which there is a copy, or of which a judge can score answers."""
        copies = staging.survivors(self._database, entry)
        if not self._sweep.judge or self._sweep.watch:
            return copies
        dialogues = [task.name for task in self._selection.leaves if task.is_dialogue]
        recorded = gone.checkpoints(self._database, entry, dialogues)
        recorded = [checkpoint for checkpoint in recorded if all(checkpoint.path != copy.path for copy in copies)]
        self._selection.gone.update(checkpoint.path for checkpoint in recorded)
        return copies + recorded

    def _make_processes(self, mode: Mode) -> None:
        """Makes the handles of the run's other processes. Each process starts only when it is first needed."""
        sweep = self._sweep
        deadlines = Deadlines(sweep.load_timeout, sweep.stall_timeout)
        address = None if mode == "prepare" else sweep.ray
        patience = 0.0
        if mode == "run":
            patience = math.inf if sweep.watch else sweep.load_timeout
        self._head_start = HeadStart(self._store, self._since, self._events.put)
        self._cluster = Cluster(address, sweep.workers, deadlines, self._log, self._head_start.receive, patience)
        self._process = TaskProcess(self._log, trust_remote_code=sweep.trust_remote_code, parallel=devices.cores())
        self._converter = Converter(self._store, sweep.stage, sweep.load_timeout, self._log, self._display.announce)
        for part in (self._cluster, self._process, self._converter):
            self._resources.callback(part.close)
        if address and mode == "run":
            helpers = Helpers(self._process, self._cluster, WarmScorer(), self._display.notice)
            self._resources.callback(helpers.close)

    def _plan(self, candidates: list[Candidate], *, will_run: bool = False) -> list[Job]:
        """Plans all jobs at once. If they `will_run`, workers start while planning has something slow to do."""
        warm_once = functools.cache(lambda: self._warm_workers(candidates))

        def announce(activity: str) -> None:
            if will_run and not self._sweep.ray:
                warm_once()
            self._display.announce(activity)

        start_first = functools.partial(self._head_start.begin, self._cluster) if will_run else None
        planner = self._planner(self._database, announce, self._display.notice)
        jobs = planner.plan(candidates, self._problems, start_first)
        if not jobs and self._problems.errors:
            raise self._problems.as_error()
        return jobs

    def _planner(self, database: Database, announce: Callable[[str], None], notice: Callable[[str], None]) -> Planner:
        data_dir = self._sweep.data_dir
        preparer = Preparer(Memory(database), self._store, self._process, data_dir, announce, force=self._force)
        convert = functools.partial(self._converter.loadable, database)
        return Planner(self._selection, database, preparer, self._cluster, convert, self._since, notice, announce)

    def _report_planning(self, candidates: list[Candidate]) -> None:
        checkpoints = [candidate.checkpoint for candidate in candidates]
        doubts = advice.notices(self._database, self._sweep, checkpoints, self._selection.leaves)
        for text in dict.fromkeys((*self._selection.notices, *doubts)):
            self._display.notice(text)
        self._selection.notices.clear()
        self._outcome.seconds["preparing"] = time.monotonic() - self._started
        self._problems.release(self._display.problem)

    def _drive(self, candidates: list[Candidate], jobs: list[Job] | None, steering: "Steering | None" = None) -> int:
        """Runs the jobs, and those that `steering` admits, and returns the run's id.

        If `jobs` is None, the candidates are taken in while the first of them already run.
        """
        sweep, database, outcome, problems = self._sweep, self._database, self._outcome, self._problems
        if sweep.stage:
            staging.check_folder(sweep.stage)
        self._report_planning(candidates)
        self._signals.defer(lambda: self._events.put(None))
        run_id = self._registration.hand_to_driver()
        renaming.follow(database, [candidate.checkpoint for candidate in candidates], self._display.notice)
        if not steering:  # A checkpoint that a policy passes over lacks nothing.
            present = (one.checkpoint for one in candidates if one.checkpoint.path not in self._selection.gone)
            sightings.see(database, run_id, present)
        recorder = Recorder(
            database, self._process, run_id, sweep.score_timeout, problems, self._events.put, self._display.notice
        )
        progress = Progress(database, run_id, outcome, self._display)
        publisher = Publisher(database, sweep, self._log, self._display.notice)
        self._resources.callback(publisher.finish, lambda: self._signals.received)
        self._resources.callback(self._cluster.close)  # The GPUs need not wait for a tracker.
        context = RunContext(
            run_id=run_id,
            database=database,
            cluster=self._cluster,
            head_start=self._head_start,
            process=self._process,
            recorder=recorder,
            publisher=publisher,
            progress=progress,
            display=self._display,
            problems=problems,
            signals=self._signals,
            events=self._events,
            log=self._log,
        )
        driver = Driver(context, sweep, self._since, steering)
        try:
            intake = self._start_intake(candidates, run_id, driver) if jobs is None else None
            if not driver.run(jobs or [], intake):
                outcome.status = "interrupted"
            elif not problems.messages:
                outcome.status = "complete"
        except InputError as error:
            has_worked = bool(outcome.requests.computed or outcome.tokens.computed)
            problems.add(error, of_input=not has_worked)
            if not has_worked:
                raise
        finally:
            outcome.seconds["total"] = time.monotonic() - self._started
            with contextlib.suppress(InputError):  # On a full disk, which the problems already tell of.
                progress.save(outcome.status)
        outcome.scores = scores.public(scores.of_results(database, driver.jobs.result_ids()))
        for text in advice.undefined_scores(outcome.scores):
            self._display.notice(text)
        if outcome.status == "incomplete" and problems.all_input and not outcome.requests.done:
            raise problems.as_error()
        return run_id

    def _start_intake(self, candidates: list[Candidate], run_id: int, driver: Driver) -> Supply:
        """A session replaces this, to bring its submissions too."""
        return self._intake(candidates, run_id)

    def _intake_planner(self, database: Database) -> Planner:
        return self._planner(database, self._display.announce, lambda text: self._events.put(Notice(text)))

    def _intake(self, candidates: list[Candidate], run_id: int) -> Intake:
        intake = Intake(self._sweep, self._selection, self._converter, self._intake_planner, run_id, self._events.put)
        self._resources.callback(intake.stop)
        intake.start(self._store, candidates)
        return intake

    def _warm_workers(self, candidates: list[Candidate]) -> None:
        """Starts Ray while tasks are prepared, if work is all but certain, and so is the kind of worker."""
        if not self._force and all(results.has_task(self._database, task.name) for task in self._selection.leaves):
            return
        judges = []
        with contextlib.suppress(InputError):  # Planning will meet the same fault, and report it.
            judges = [self._selection.only(self._selection.judge)] if self._selection.judge else []
        needs = set()
        for checkpoint, arguments, *_ in (*candidates, *judges):
            for has_custom_code in {False, arguments.trust_remote_code}:
                name = engine_name(checkpoint, has_custom_code, devices.can_run_vllm)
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
        """Returns the first run whose results are reused. Under --force that is this one, or one that it resumes."""
        if not self._force:
            return 0
        first, resumes = runs.unfinished_forced(self._database, self._spec)
        if resumes:
            self._display.notice(f"resuming the forced run {first}. To start over, first run once without --force.")
        return first
