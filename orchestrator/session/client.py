"""Defines `Session`. This code runs in the trainer's process, and so does as little as it can."""

import atexit
import contextlib
import dataclasses
import itertools
import logging
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from pathlib import Path
from typing import Self

from evalsweep.orchestrator.checkpoints import distributed
from evalsweep.orchestrator.checkpoints.discovery import absolute, discover_one, hub_reference, with_saved_step
from evalsweep.orchestrator.checkpoints.hub_gguf import reference as gguf_reference
from evalsweep.orchestrator.outcome import CheckpointOutcome, Outcome
from evalsweep.orchestrator.session import environment, keeping, messages, securing
from evalsweep.orchestrator.store import new_log, store_folder
from evalsweep.orchestrator.sweep.spec import Sweep, submitted_entry
from evalsweep.tasks.errors import InputError
from evalsweep.workers import devices as machine
from evalsweep.workers.process.child import Child, Exited
from evalsweep.workers.storage import addresses, cache

logger = logging.getLogger("evalsweep")

_STOP_SECONDS = 30


class Session:
    """Evaluates checkpoints in the background, with its tasks prepared and its engines loaded.

        with Session(Sweep(tasks=["arc_easy"]), devices=[7]) as session:
            future = session.submit("runs/math/checkpoint-500")

    Leaving the block waits for what was submitted. Leaving it by an exception stops at once, and the next session does
    the rest. Notices and errors go to the logger `evalsweep`.
    """

    def __init__(
        self,
        sweep: Sweep,
        store: str | os.PathLike[str] | None = None,
        *,
        devices: environment.Devices | None = None,
        max_disk: int | str | None = None,
        keep_best: str | os.PathLike[str] | None = None,
        regression_margin: float | None = None,
        rank_by: str | Sequence[str] = (),
        start_step: int | None = None,
        on_outcome: Callable[[CheckpointOutcome], object] | None = None,
    ) -> None:
        """Raises `InputError` for a task or a setting that is wrong.

        - `devices` are the GPUs that it may use, as nvidia-smi numbers them. Without them or the sweep's `ray`, it
          uses the CPU.
        - `max_disk` bounds the space that waiting checkpoints hold, as in "200GB". By default that is a quarter of what
          is free.
        - `keep_best` is a folder that always has the best checkpoint so far.
        - With `regression_margin`, an outcome's `regression` says if it is significantly worse than an earlier
          checkpoint, by more than this.
        - `rank_by` names the tasks by whose mean these two judge. By default it is all.
        - `start_step` is the step that training begins or resumes at. These two then pass over what an earlier training
          in the same folder submitted beyond it.
        - `on_outcome` is called with each checkpoint's outcome, on another thread. It also gets those that an earlier
          session left undone, which have no future.
        """
        if submitted_entry(sweep, ".").engine == "server":
            raise InputError("a server keeps the weights that it has.", "Give a session an engine that loads them.")
        if sweep.ray and devices is not None:
            raise InputError("a session takes either `devices` or a Ray cluster's.", "Leave out `devices` or `ray`.")
        if regression_margin is not None and not regression_margin >= 0:
            raise InputError(f"the margin cannot be {regression_margin}.", "Give the loss to tolerate, such as 0.01.")
        self._sweep = sweep.model_copy(update={"stage": sweep.stage.absolute()}) if sweep.stage else sweep
        self._store = store_folder(store)
        self._environment = environment.changes(devices)
        self._settings = (
            None if max_disk is None else cache.parse_size(str(max_disk), "max_disk"),
            None if keep_best is None else keeping.checked_folder(keep_best),
            (rank_by,) if isinstance(rank_by, str) else tuple(rank_by),
            regression_margin,
        )
        self._start_step = start_step
        self._on_outcome = on_outcome
        self._numbers = itertools.count()
        self._lock = threading.RLock()
        self._owner = os.getpid()
        self._is_closed = False
        if devices is None and not sweep.ray and machine.gpu_names():
            logger.warning("evalsweep: no `devices` are given, so it evaluates on the CPU. Name a GPU that is free.")
        self._run = self._start()
        self._known_paths = set(self._run.ready.result())
        atexit.register(self._close_at_exit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self.close(wait=error is None)

    def submit(self, path: str | os.PathLike[str]) -> Future[CheckpointOutcome]:
        """Takes a checkpoint that has been written whole. When this returns, the trainer may delete it.

        It raises nothing for a checkpoint's faults. If nothing of it can run, the future has the `InputError`.
        """
        future: Future[CheckpointOutcome] = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            if self._is_closed:
                raise InputError("the session is closed.", "Submit within its `with` block, or begin another.")
            try:
                self._restart_if_failed()
                if self._run.ended.done():
                    raise InputError(f"{path} is not evaluated, since the session was stopped.", "Begin another.")
                self._run.submit(self._secured(os.fspath(path)), future)
            except InputError as error:
                logger.warning("evalsweep: error: %s", error.on_one_line())
                future.set_exception(error)
        return future

    def finish(self, timeout: float | None = None) -> bool:
        """Takes no more checkpoints, and waits up to `timeout` seconds. Returns whether all are done."""
        self._run.refuse_own_thread()
        with self._lock:
            if not self._is_closed and self._run.unanswered:
                with contextlib.suppress(InputError):
                    self._restart_if_failed()
            self._is_closed = True
        self._run.child.send(messages.Finish())
        return not futures.wait([self._run.ended], timeout).not_done

    def close(self, *, wait: bool = True) -> Outcome:
        """Ends the session, and returns the outcome of its run as a whole.

        Without `wait` it stops at once. What is unfinished is then kept for the next session, or for `evalsweep run`.
        """
        self._run.refuse_own_thread()
        atexit.unregister(self._close_at_exit)
        try:
            if wait:
                self.finish()
        finally:  # Ctrl-C may cut the wait short.
            self._is_closed = True
            self._run.child.close(_STOP_SECONDS)
        return self._run.ended.result()

    def _restart_if_failed(self) -> None:
        if (failed := self._run).ended.done() and not failed.was_stopped:
            self._start_step = None  # The first process has already forgotten the earlier training.
            self._run = self._start()
            for submitted in failed.unanswered:
                self._run.child.send(dataclasses.replace(submitted, number=None))

    def _close_at_exit(self) -> None:
        """A script that ends by itself gets its scores. One that has raised must not hold its allocation for them."""
        if os.getpid() == self._owner:
            self.close(wait=not hasattr(sys, "last_value"))

    def _start(self) -> "_Run":
        begin = messages.Begin(self._sweep, self._store, new_log(self._store), *self._settings, self._start_step)
        run = _Run(begin, self._environment, self._on_outcome)
        try:
            run.ready.result()
        except BaseException:
            run.child.close(_STOP_SECONDS)
            raise
        return run

    def _secured(self, path: str) -> messages.Submitted:
        number = next(self._numbers)
        is_on_hub = (hub_reference(path) or gguf_reference(path)) and not Path(path).parent.exists()
        if is_on_hub or addresses.is_address(path):
            return messages.Submitted(number, path)
        spec = submitted_entry(self._sweep, str(place := absolute(path)))
        neighbours = f"{place.parent.parent}"
        checkpoint = discover_one(spec, [known for known in self._known_paths if known.startswith(neighbours)])
        if checkpoint.distributed_format and not spec.convert:
            raise distributed.needs_converting(checkpoint.path, checkpoint.distributed_format)
        checkpoint = with_saved_step(checkpoint)
        self._known_paths.add(checkpoint.path)
        checkpoint, stamps = securing.secure(checkpoint, self._sweep.stage, self._store, self._run.announce)
        return messages.Submitted(number, path, checkpoint, stamps)


class _Run:
    """Stands for the process that evaluates. If that fails, the session starts another."""

    def __init__(
        self,
        begin: messages.Begin,
        variables: dict[str, str | None],
        on_outcome: Callable[[CheckpointOutcome], object] | None,
    ) -> None:
        self.ready: Future[list[str]] = Future()
        self.ended: Future[Outcome] = Future()
        """It is done when the process has ended, and every submission's future is done."""
        self._log = begin.log
        self._on_outcome = on_outcome
        self._waiting: dict[int | None, tuple[messages.Submitted, Future[CheckpointOutcome]]] = {}
        self.unanswered: list[messages.Submitted] = []
        """It ended before it had done these."""
        self._thread: threading.Thread | None = None
        self._last_word: Outcome | InputError | None = None
        self._has_exited = False
        self._lock = threading.Lock()
        self.child = Child(__package__, begin.log, self._receive, variables)
        self.child.send(begin)

    @property
    def was_stopped(self) -> bool:
        """Tells whether a signal or `evalsweep cancel` has ended it."""
        return isinstance(self._last_word, Outcome) and self._last_word.status == "interrupted"

    def refuse_own_thread(self) -> None:
        """The thread that calls the user's callbacks is the one that a wait for the end depends on."""
        if threading.current_thread() is self._thread:
            raise InputError("a session cannot be ended from its own callback.", "Set a flag there, for your loop.")

    def announce(self, folder: str) -> None:
        self.child.send(messages.Securing(folder))

    def submit(self, submitted: messages.Submitted, future: Future[CheckpointOutcome]) -> None:
        with self._lock:
            if self._has_exited:
                if submitted.checkpoint and submitted.checkpoint.copy:
                    securing.remove(Path(submitted.checkpoint.copy))
                raise InputError(f"{submitted.path} came just as the session's process ended.", "Submit it again.")
            self._waiting[submitted.number] = submitted, future
        self.child.send(submitted)
        self.child.flush()  # The trainer may be killed the moment after.

    def _receive(self, message: object) -> None:
        self._thread = threading.current_thread()
        match message:
            case messages.Ready(known_paths):
                self.ready.set_result(known_paths)
            case messages.Said(text):
                logger.warning("evalsweep: %s", text)
            case messages.Finished(number, outcome):
                if isinstance(outcome, CheckpointOutcome):
                    self._tell(outcome)
                if number is not None:
                    _, future = self._waiting.pop(number)
                    future.set_exception(outcome) if isinstance(outcome, InputError) else future.set_result(outcome)
            case messages.Ended(outcome):
                self._last_word = outcome
            case Exited():
                self._end()

    def _end(self) -> None:
        with self._lock:
            self._has_exited = True
        outcome = self._last_word
        if outcome is None:
            outcome = InputError("the session's process died.", f"See {self._log}. What it has saved is kept.")
            logger.warning("evalsweep: error: %s", outcome.on_one_line())
        if not self.ready.done():
            self.ready.set_exception(outcome if isinstance(outcome, InputError) else InputError("it was interrupted."))
        if isinstance(outcome, InputError):
            outcome = Outcome(problems=[str(outcome)])
        for submitted, future in self._waiting.values():
            self.unanswered.append(submitted)
            cause = f"the session ended before {submitted.path} was done.\nThe next session does the rest."
            problems = [cause, *([] if self.was_stopped else outcome.problems[-1:])]
            future.set_result(CheckpointOutcome("interrupted", problems=problems, path=submitted.path))
        self._waiting.clear()
        self.ended.set_result(outcome)

    def _tell(self, outcome: CheckpointOutcome) -> None:
        try:
            if self._on_outcome:
                self._on_outcome(outcome)
        except Exception:
            logger.exception("evalsweep: `on_outcome` raised.")
