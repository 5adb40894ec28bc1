"""Puts together a finished checkpoint's outcome: its scores, and how it stands against the run's earlier ones."""

import contextlib
import dataclasses
import functools
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from evalsweep.orchestrator.history import best, scores
from evalsweep.orchestrator.outcome import CheckpointOutcome
from evalsweep.orchestrator.plan.jobs import Job
from evalsweep.orchestrator.session import keeping, messages
from evalsweep.orchestrator.session.submissions import Submission
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.text import figure
from evalsweep.tasks.errors import InputError, summarise

_ALPHA = 0.05


class Answerer:
    def __init__(
        self, settings: messages.Begin, reply: Callable[[object], None], notice: Callable[[str], None]
    ) -> None:
        self._settings = settings
        self._reply = reply
        self._notice = functools.cache(notice)
        self._has_kept = False

    def answer(self, submission: Submission, lineage: set[str], *, keeps_copy: bool) -> None:
        """Whatever goes wrong, the trainer gets an answer. `lineage` has the paths of its training's checkpoints."""
        outcome: CheckpointOutcome | InputError
        try:
            with contextlib.closing(Database(self._settings.store)) as database:
                outcome = self._outcome(database, submission, lineage)
                if not keeps_copy:
                    submission.discard(database)
        except Exception as error:
            traceback.print_exc()
            outcome = InputError(f"the scores of {submission.path} could not be read ({summarise(error)}).")
            self._notice(str(outcome))
        if not submission.is_abandoned:
            self._reply(messages.Finished(submission.number, outcome))

    def discard(self, submission: Submission) -> None:
        with contextlib.closing(Database(self._settings.store)) as database:
            submission.discard(database)

    def _outcome(self, database: Database, submission: Submission, lineage: set[str]) -> CheckpointOutcome | InputError:
        state, errors = submission.state, submission.errors
        checkpoint = state.job.checkpoint if state else submission.checkpoint
        if checkpoint is None or not (state or submission.is_dropped):
            return errors[0]
        outcome = CheckpointOutcome(path=checkpoint.path, model=checkpoint.model, step=checkpoint.step)
        outcome.problems = list(map(str, errors))
        if not state or submission.is_abandoned:
            return outcome
        for name in ("requests", "engines", "tokens", "seconds", "fallbacks"):
            setattr(outcome, name, getattr(state.meter.outcome, name))
        outcome.problems += map(str, state.results.errors)
        outcome.scores = scores.public(scores.of_results(database, list(state.results.ids.values())))
        if state.results.are_complete and not errors:
            outcome.status = "complete"
            try:
                self._judge(database, state.job, outcome, lineage)
            except InputError as error:
                self._notice(f"checkpoints cannot be ranked: {error.cause}\nName the tasks to go by with `rank_by`.")
        elif state.has_diverged and self._settings.regression_margin is not None:
            outcome.regression = f"{checkpoint.label} has diverged"
        outcome.seconds["total"] = time.monotonic() - submission.submitted_at
        return outcome

    def _judge(self, database: Database, job: Job, outcome: CheckpointOutcome, lineage: set[str]) -> None:
        """Ranks as `evalsweep best` does, on just this job's variants and engine."""
        settings, checkpoint = self._settings, job.checkpoint
        variants = sorted({row["variant"] for row in outcome.scores})
        if any(row["superseded"] for row in outcome.scores):  # The store has newer files' scores under this name.
            return
        alike = Filter([checkpoint.model], tasks=settings.rank_by, engines=[job.engine.key], variants=variants)
        if settings.keep_best and checkpoint.copy:
            ranking = best.rank(database, alike, _ALPHA, {checkpoint.path})
            offer = keeping.Offer(
                checkpoint, ranking.rows[0]["value"], ranking.sign, [ranking.rows[0]["tasks"], variants]
            )
            outcome.is_best = self._keep(settings.keep_best, offer, lineage)
        if settings.regression_margin is not None and checkpoint.step is not None:
            so_far = dataclasses.replace(alike, steps=(0, checkpoint.step))
            first, *others = best.rank(database, so_far, _ALPHA, lineage).rows
            for row in (row for row in others if row["checkpoint"] == checkpoint.name):
                if not row["tied"] and abs(row["value"] - first["value"]) > settings.regression_margin:
                    outcome.regression = (
                        f"{checkpoint.label} has {figure(row['value'])}, where {first['name']} had "
                        f"{figure(first['value'])} (p = {row['p_holm']:.2g})"
                    )

    def _keep(self, folder: Path, offer: keeping.Offer, lineage: set[str]) -> bool:
        start, kept = self._settings.start_step, keeping.read(folder)
        if kept and start is not None and not self._has_kept:
            is_of_this_training = kept["path"] in lineage and (kept["step"] or 0) <= start
            kept = kept if is_of_this_training else None
        if kept and not offer.beats(kept):
            return kept == offer.record
        try:
            keeping.replace(folder, offer)
        except OSError as error:
            self._notice(f"the best checkpoint could not be kept in {folder}: {error.strerror}.")
            return False
        self._has_kept = True
        return True
