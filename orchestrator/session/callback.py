"""Defines `EvalCallback`, which has a `Session` evaluate each checkpoint of transformers' `Trainer`."""

import contextlib
import copy
import inspect
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent import futures
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from accelerate.utils import broadcast_object_list
from tqdm import tqdm
from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback, TrainerCallback

from evalsweep.orchestrator.checkpoints.locations import absolute
from evalsweep.orchestrator.outcome import CheckpointOutcome
from evalsweep.orchestrator.session import environment
from evalsweep.orchestrator.session.client import Session, logger
from evalsweep.orchestrator.session.late_scores import LateScores, headline, stored_before
from evalsweep.orchestrator.store import store_folder
from evalsweep.orchestrator.sweep.spec import Sweep
from evalsweep.tasks.errors import InputError


class EvalCallback(TrainerCallback):  # type: ignore[misc]
    """Evaluates each checkpoint in the background, and gives the scores to the trainer's trackers.

        trainer.add_callback(EvalCallback(tasks=["arc_easy", "gsm8k"], devices=[7]))

    Once it is made, nothing that goes wrong in it stops the training. It logs a warning instead.
    """

    def __init__(
        self,
        tasks: Any,
        store: str | os.PathLike[str] | None = None,
        *,
        devices: environment.Devices | None = None,
        max_disk: int | str | None = None,
        keep_best: bool | str | os.PathLike[str] = False,
        stop_after_regressions: int | None = None,
        regression_margin: float = 0,
        rank_by: str | Sequence[str] = (),
        wait_at_end: float | None = None,
        **settings: Any,
    ) -> None:
        """`settings` are those of a `Sweep`, and `Session` explains most of the others.

        - With `keep_best`, the folder `best` in the trainer's `output_dir` has the best checkpoint so far.
        - Training stops when the last `stop_after_regressions` evaluated checkpoints have all regressed.
        - `train()` waits up to `wait_at_end` seconds for the last scores. By default that is for ever, but with several
          processes half of `ddp_timeout`, after which the others would fail.
        """
        if stop_after_regressions is not None and stop_after_regressions < 1:
            raise InputError(f"stop_after_regressions cannot be {stop_after_regressions}.", "Give a count, such as 2.")
        environment.changes(devices)
        self._sweep = Sweep(tasks=tasks, **settings)
        self._store = store_folder(store)
        self._keep_best = keep_best
        self._patience = stop_after_regressions
        self._wait_at_end = wait_at_end
        self._settings: dict[str, Any] = {"devices": devices, "max_disk": max_disk, "rank_by": rank_by}
        self._settings["regression_margin"] = regression_margin if stop_after_regressions else None
        self._session: Session | None = None
        self.outcomes: dict[int, CheckpointOutcome] = {}
        """On the main process, it has the outcome of each step whose evaluation has ended."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        handler = _handler()
        if handler:
            # The trackers close at the end of training, and must first get the last scores.
            order = sorted(
                handler.callbacks, key=lambda one: (not isinstance(one, DefaultFlowCallback), one is not self)
            )
            handler.callbacks = order
        if not state.is_world_process_zero:
            return
        with _never_failing():
            if self._session:  # An earlier training has raised.
                self._session.close(wait=False)
            self._session = None
            self._folder = Path(str(absolute(args.output_dir)))
            self._late_scores = LateScores(handler)
            self._arrived: SimpleQueue[CheckpointOutcome] = SimpleQueue()
            self._futures: list[futures.Future[CheckpointOutcome]] = []
            self._resumed_at, self.outcomes = state.global_step, {}
            if args.save_strategy == "no":
                raise InputError("the trainer saves no checkpoints.", "Set its `save_strategy`.")
            best = self._folder / "best" if self._keep_best is True else self._keep_best or None
            settings: dict[str, Any] = self._settings | {"keep_best": best, "start_step": state.global_step}
            self._session = Session(self._sweep, self._store, on_outcome=self._arrived.put, **settings)
            # The last trainer may have died between saving this one and submitting it.
            if (resumed := self._folder / f"checkpoint-{state.global_step}").is_dir() and state.global_step:
                self._futures.append(self._session.submit(resumed))

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._session:
            with _never_failing():
                self._futures = [future for future in self._futures if not future.done()]
                self._futures.append(self._session.submit(self._folder / f"checkpoint-{state.global_step}"))

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        reasons = []
        if self._session:
            with _never_failing():
                self._report(args, state, control, given)
                reasons = self._reasons_to_stop()
        # Every process must stop at the same step, so they confer at the steps where they meet anyway.
        if self._patience and (args.world_size == 1 or control.should_log or control.should_save):
            if reasons:
                logger.warning("evalsweep: stopping the training, since %s.", " and ".join(reasons))
            control.should_training_stop |= broadcast_object_list([bool(reasons)])[0]

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if not (session := self._session):
            return
        patience = self._wait_at_end
        if patience is None and args.world_size > 1:
            patience = args.ddp_timeout / 2
        with _never_failing():
            if unfinished := sum(not future.done() for future in self._futures):
                tqdm.write(f"evalsweep: waiting for the scores of {unfinished} checkpoint(s).", file=sys.stderr)
            if session.finish(patience):
                self._session = None
                session.close()
            else:
                logger.warning("evalsweep: the last scores will reach only the store, before the script ends.")
            self._report(args, state, control, given)

    def _report(self, args: Any, state: Any, control: Any, given: dict[str, Any]) -> None:
        while not self._arrived.empty():
            outcome = self._arrived.get()
            # What an earlier session left may be of another training.
            if Path(outcome.path).parent != self._folder or outcome.step is None:
                continue
            self.outcomes[outcome.step] = outcome
            scores = {outcome.step: outcome.scores}
            if self._resumed_at and outcome.scores:  # The resumed state lacks the scores that came after it was saved.
                scores = stored_before(self._store, outcome, self._resumed_at) | scores
                self._resumed_at = 0
            for step, rows in sorted(scores.items()):
                self._late_scores.log(step, rows, args, state, copy.copy(control), given)
            if outcome.scores:
                tqdm.write(f"evalsweep: step {outcome.step}: {headline(outcome.scores)}", file=sys.stderr)

    def _reasons_to_stop(self) -> list[str]:
        if not self._patience:
            return []
        judged = [one for _, one in sorted(self.outcomes.items()) if one.status == "complete" or one.regression]
        reasons = [one.regression for one in judged[-self._patience :] if one.regression]
        return reasons if len(reasons) == self._patience else []


def _handler() -> Any:
    """Returns the handler that is calling. The Trainer gives a callback no other way to reach its trackers."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), CallbackHandler):
        frame = frame.f_back
    return frame and frame.f_locals["self"]


@contextlib.contextmanager
def _never_failing() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        logger.warning("evalsweep: error: %s Training goes on without evaluation.", error.on_one_line())
    except Exception:
        logger.exception("evalsweep: the callback failed, and training goes on.")
