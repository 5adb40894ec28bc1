"""Takes each submitted checkpoint through planning and the driver, and answers it.

Its methods run on the driver's loop. Planning and answering can be slow, so each has a thread of its own.
"""

import contextlib
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from evalsweep.orchestrator.checkpoints.discovery import Checkpoint, check_names, discover_one
from evalsweep.orchestrator.checkpoints.searching import holds_weights
from evalsweep.orchestrator.driver.display import Display
from evalsweep.orchestrator.driver.jobs import Stage
from evalsweep.orchestrator.driver.loop import Driver
from evalsweep.orchestrator.outcome import Problems
from evalsweep.orchestrator.plan.jobs import Job, about
from evalsweep.orchestrator.plan.planner import Planner
from evalsweep.orchestrator.plan.selection import Selection, renamed
from evalsweep.orchestrator.session import messages, securing
from evalsweep.orchestrator.session.answering import Answerer
from evalsweep.orchestrator.session.submissions import Ledger, Submission
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.text import size
from evalsweep.orchestrator.watch.intake import Admitted, Intake
from evalsweep.tasks.errors import InputError, summarise
from evalsweep.workers.messages import Notice

_DISK_SECONDS = 2
_SHARE_OF_DISK = 0.25
_MOST_UNJUDGED = 2
"""A checkpoint that waits for a judge holds its copy, and its trainer waits for its scores."""


@dataclass(frozen=True, slots=True)
class Surroundings:
    settings: messages.Begin
    database: Database
    driver: Driver
    selection: Selection
    problems: Problems
    display: Display
    deliver: Callable[[Any], None]
    """It gives the loop an event. None only wakes it."""
    planner: Callable[[Database], Planner]
    reply: Callable[[object], None]


@dataclass(frozen=True, slots=True)
class _Planned:
    submission: Submission
    job: Job | None
    errors: list[InputError]


class Reception:
    def __init__(self, run: Surroundings, ledger: Ledger, inbox: SimpleQueue[Any], intake: Intake) -> None:
        """`intake` brings the checkpoints that the sweep itself names."""
        self._run = run
        self._ledger = ledger
        self._inbox = inbox
        self._intake = intake
        self._held: list[Submission] = []
        """These are unanswered, or have failed and keep their copy for another try. The oldest is first."""
        self._latest: dict[str, Job] = {}
        self._origins: set[str] = set()
        self._is_finishing = False
        self._measured_at = 0.0
        self._unplanned: SimpleQueue[Submission] = SimpleQueue()
        self._answerer = Answerer(run.settings, run.reply, lambda text: run.deliver(Notice(text)))
        self._answering = ThreadPoolExecutor(1)
        run.driver.on_turn = self._attend
        run.driver.judge_after(_MOST_UNJUDGED)
        threading.Thread(target=self._plan_all, daemon=True).start()
        self._take(ledger.leftovers(run.database))

    def is_over(self, worked: float) -> bool:
        is_answered = all(submission.is_answered for submission in self._held)
        return self._intake.is_over(worked) and self._is_finishing and is_answered

    def close(self) -> None:
        self._answer_ended()
        self._answering.shutdown()
        # A failed checkpoint's copy is kept only if it is all that is left of it.
        for submission in self._held if self._is_finishing else ():
            if submission.is_answered and holds_weights(submission.path):
                with contextlib.suppress(InputError):
                    submission.discard(self._run.database)

    def _attend(self) -> None:
        for _ in range(self._inbox.qsize()):
            self._handle(self._inbox.get())
        if any(not state.results.scoring for state in self._run.driver.jobs.at(Stage.SCORING)):
            self._run.driver.save()  # It would end them only at its next tick.
        self._answer_ended()
        if time.monotonic() - self._measured_at > _DISK_SECONDS:
            self._bound_disk()

    def _handle(self, message: object) -> None:
        database = self._run.database
        match message:
            case messages.Securing():
                self._ledger.announced(message)
            case messages.Submitted(number, _, checkpoint):
                if checkpoint and checkpoint.origin not in self._origins:
                    self._origins.add(checkpoint.origin)
                    self._take(self._ledger.leftovers(database, checkpoint.origin))
                copy = checkpoint and checkpoint.copy
                is_known = copy and (any(one.copy == copy for one in self._held) or not Path(copy).is_dir())
                if number is not None or not is_known:
                    self._take([self._ledger.enter(database, message)])
            case messages.Finish():
                self._is_finishing = True
                if self._run.settings.sweep.watch:
                    self._intake.stop()
            case _Planned(submission) if not submission.is_answered:
                self._admit(message)

    def _take(self, submissions: list[Submission]) -> None:
        if left := sum(submission.number is None for submission in submissions):
            self._run.display.notice(f"an earlier session left {left} checkpoint(s) undone, which this one takes over.")
        self._held += submissions
        self._measured_at = 0
        for submission in submissions:
            self._unplanned.put(submission)

    def _plan_all(self) -> None:
        planner, seen = None, dict[str, Checkpoint]()
        while submission := self._unplanned.get():
            if submission.is_answered:
                continue
            job, problems = None, Problems()
            try:
                planner = planner or self._run.planner(Database(self._run.settings.store))
                job = self._plan(planner, submission, seen, problems)
            except InputError as error:
                problems.add(error)
            except Exception as error:
                problems.add(InputError(f"{submission.path} could not be taken in ({summarise(error)})."))
            self._inbox.put(_Planned(submission, job, problems.errors))
            self._run.deliver(None)

    def _plan(
        self, planner: Planner, submission: Submission, seen: dict[str, Checkpoint], problems: Problems
    ) -> Job | None:
        selection = self._run.selection
        entry = selection.submitted(submission.path)
        checkpoint = submission.checkpoint or renamed(discover_one(entry.spec, seen), selection.renames)
        check_names([*seen.values(), checkpoint])
        seen[checkpoint.path] = checkpoint
        return next(iter(planner.plan([entry.candidate(checkpoint)], problems)), None)

    def _admit(self, planned: _Planned) -> None:
        run, submission, job = self._run, planned.submission, planned.job
        submission.errors = planned.errors
        for error in planned.errors:
            run.problems.add(error, of_input=False)
        if job is None:
            self._answer(submission, keeps_copy=True)
            return
        submission.mark(job)
        self._ledger.record(run.database, submission, job)
        is_new, earlier = submission.number is not None, self._latest.get(job.checkpoint.path)
        submission.state = run.driver.stages.admit(Admitted(job, is_new, earlier, overtakes=is_new))
        self._latest[job.checkpoint.path] = job
        run.deliver(None)

    def _answer_ended(self) -> None:
        for submission in list(self._held):
            if not submission.is_answered and (state := submission.state) and state.has_ended:
                is_settled = state.results.are_complete or state.has_diverged or state.is_replaced
                self._answer(submission, keeps_copy=bool(submission.errors) or not is_settled)

    def _answer(self, submission: Submission, *, keeps_copy: bool) -> None:
        submission.is_answered = True
        if not (keeps_copy and submission.copy):
            self._held.remove(submission)
        model = submission.state.job.checkpoint.model if submission.state else None
        lineage = set(self._ledger.lineage.of(self._run.database, model)) if model else set()
        self._answering.submit(self._answerer.answer, submission, lineage, keeps_copy=keeps_copy)

    def _bound_disk(self) -> None:
        """Drops the oldest waiting checkpoints until the others fit. The newest always stays."""
        self._measured_at = time.monotonic()
        waiting = {one: securing.held_bytes(one.copy) for one in self._held if one.copy and _is_waiting(one)}
        if not any(waiting.values()):
            return
        held, bound = sum(waiting.values()), self._run.settings.max_disk
        with contextlib.suppress(OSError):
            if bound is None:
                bound = int(_SHARE_OF_DISK * (held + shutil.disk_usage(str([*waiting][-1].copy)).free))
            for submission, taken in waiting.items():
                if held > bound and taken and submission is not self._held[-1]:
                    held -= taken
                    self._drop(submission, bound)

    def _drop(self, submission: Submission, bound: int) -> None:
        assert submission.checkpoint
        error = InputError(
            f"it was dropped, since the checkpoints that wait would hold over {size(bound)}.",
            "Save less often, give the session more devices or a `limit`, or raise `max_disk`.",
        )
        if submission.is_answered:
            self._held.remove(submission)
            self._answering.submit(self._answerer.discard, submission)
            return
        if submission.state:
            self._run.driver.stages.give_up(submission.state, error)
        else:
            submission.errors = [about(submission.checkpoint, error)]
            self._run.problems.add(submission.errors[0], of_input=False)
        submission.is_dropped = True
        self._answer(submission, keeps_copy=False)


def _is_waiting(submission: Submission) -> bool:
    state = submission.state
    return not state or submission.is_answered or (state.stage is Stage.WAITING and not state.was_opened)
