"""Defines the worker, which is the object behind one Ray actor, and keeps one engine busy on a thread of its own."""

import contextlib
import dataclasses
import math
import os
import platform
import shutil
import tempfile
import threading
import time
import traceback
from collections.abc import Mapping
from pathlib import Path
from queue import SimpleQueue
from typing import Literal

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Failure, Response, well_formed
from evalsweep.workers import devices
from evalsweep.workers.checkpoint import files
from evalsweep.workers.checkpoint.hashing import hash_checkpoint
from evalsweep.workers.checkpoint.links import links_folder
from evalsweep.workers.engines import engine_class
from evalsweep.workers.engines.base import Engine
from evalsweep.workers.errors import explain, shortage
from evalsweep.workers.messages import (
    Add,
    Command,
    Event,
    Hash,
    Load,
    Loaded,
    Lost,
    Notice,
    Output,
    Release,
    Started,
    Warm,
)
from evalsweep.workers.process.environment import collect_garbage_rarely
from evalsweep.workers.process.guard import guard

_POLL_SECONDS = 0.1
_GATHER_SECONDS = 0.02


class Outbox:
    """Gathers what the engine reports until the pool collects it."""

    def __init__(self, worker: int) -> None:
        self._worker = worker
        self._lock = threading.Lock()
        self._filled = threading.Event()
        self._events: list[Event] = []
        self._responses: list[Response] = []
        self._failures: list[Failure] = []
        self._tokens = self._unshared = 0
        self._advanced = False
        self._busy_since = 0.0
        self.serial = 0
        self.unfinished = 0

    def begin(self, serial: int) -> None:
        """From here on, output is that of a new engine."""
        with self._lock:
            self._pack()
            self.serial, self.unfinished = serial, 0

    def expect(self, requests: int) -> None:
        with self._lock:
            if not self.unfinished:
                self._busy_since = time.monotonic()
            self.unfinished += requests

    def finish(self, outcome: Response | Failure) -> None:
        if isinstance(outcome, Failure):
            outcome = Failure(outcome.key, well_formed(outcome.reason))
        elif outcome.text is not None:
            outcome = dataclasses.replace(outcome, text=well_formed(outcome.text))
        else:
            logprob = math.nan if outcome.logprob is None else outcome.logprob
            if not math.isfinite(logprob):
                outcome = Failure(outcome.key, f"the log-probability is missing or not finite ({outcome.logprob})")
        with self._lock:
            if isinstance(outcome, Response):
                self._responses.append(outcome)
            else:
                self._failures.append(outcome)
            self.unfinished -= 1
            if not self.unfinished:
                self._pack()
        self._filled.set()

    def count(self, tokens: int) -> None:
        with self._lock:
            self._tokens += tokens
            self._advanced = True

    def count_unshared(self, tokens: int) -> None:
        with self._lock:
            self._unshared += tokens

    def grow(self, answer: object, tokens: object) -> None:
        pass

    def notice(self, text: str) -> None:
        self.report(Notice(text))

    def report(self, event: Event) -> None:
        with self._lock:
            self._pack()
            self._events.append(event)
        self._filled.set()

    def collect(self) -> list[Event]:
        if self._filled.wait(_POLL_SECONDS):
            time.sleep(_GATHER_SECONDS)
        with self._lock:
            self._filled.clear()
            self._pack()
            events, self._events = self._events, []
        return events

    def _pack(self) -> None:
        if self._responses or self._failures or self._advanced:
            now = time.monotonic()
            counts = self._tokens, self._unshared, now - self._busy_since
            self._events.append(Output(self._worker, self.serial, self._responses, self._failures, *counts))
            self._responses, self._failures, self._tokens, self._unshared, self._busy_since = [], [], 0, 0, now
            self._advanced = False


class Worker:
    def __init__(self, number: int, env: Mapping[str, str], scratch: str | None, cwd: str | None) -> None:
        os.environ.update(env)
        collect_garbage_rarely()
        if cwd:
            os.chdir(cwd)
        self._number = number
        self._scratch = Path(tempfile.mkdtemp(prefix="evalsweep-", dir=scratch))
        guard(self._scratch)
        self._outbox = Outbox(number)
        self._inbox: SimpleQueue[Warm | Load | Add | None] = SimpleQueue()
        self._engine: Engine | None = None
        self._folder: Path | None = None
        self._during: Literal["load", "swap", "work"] = "work"
        self._outbox.report(Started(number, platform.node(), os.getpid(), devices.hardware(), devices.versions()))
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def exchange(self, commands: list[Command]) -> list[Event]:
        """Takes new work, and returns what has happened. It waits a moment if nothing has."""
        for command in commands:
            if isinstance(command, Hash):
                threading.Thread(target=hash_checkpoint, args=(command, self._outbox.report), daemon=True).start()
            elif not isinstance(command, Release):
                self._inbox.put(command)
        return self._outbox.collect()

    def close(self) -> None:
        """Lets an idle engine end its own processes. The pool then kills this one."""
        self._inbox.put(None)
        self._thread.join(0 if self._outbox.unfinished or not self._engine else 2)
        self._remove_links()

    def _serve(self) -> None:
        try:
            while True:
                if self._engine and self._outbox.unfinished and self._inbox.empty():
                    self._engine.step()
                elif isinstance(command := self._inbox.get(), Add):
                    assert self._engine
                    self._outbox.expect(len(command.requests))
                    self._engine.add(command.requests)
                elif isinstance(command, Warm):
                    with contextlib.suppress(Exception):  # The load will meet the same fault, and report it.
                        engine_class(command.engine).warm()
                elif command:
                    self._load(command)
                else:
                    return self._unload()
        except BaseException as error:
            traceback.print_exc()
            lost = Lost(self._number, self._outbox.serial, explain(error), self._during)
            if isinstance(error, InputError):
                lost = dataclasses.replace(lost, cause="refused", remedy=error.remedy)
            elif lacking := shortage(error):
                lost = dataclasses.replace(lost, cause="memory", shortage=lacking)
            self._outbox.report(lost)

    def _load(self, command: Load) -> None:
        started = time.monotonic()
        swapping = command.swap and self._engine is not None
        self._during = "swap" if swapping else "load"
        # An engine that still held another job's requests would answer them with the new weights.
        assert not (swapping and self._outbox.unfinished)
        self._outbox.begin(command.serial)
        if not swapping:
            self._unload()
        # The links of the checkpoint before stay until the swap is over, since its proof may read them.
        before, self._folder = self._folder, links_folder(self._scratch, command.digests)
        try:
            files.link(command.files, self._folder)
            if self._engine:
                self._engine.swap(self._folder)
            else:
                self._engine = engine_class(command.engine)(self._folder, command.settings, self._outbox)
        finally:
            if before:
                shutil.rmtree(before, ignore_errors=True)
            # Also after a failure, which a file that changed explains better than the loader does.
            files.check_unchanged(command.files, command.digests)
        self._during = "work"
        seconds = time.monotonic() - started
        engine = self._engine
        self._outbox.report(
            Loaded(self._number, command.serial, seconds, engine.capacity, swapping, engine.versions, engine.fallbacks)
        )

    def _unload(self) -> None:
        if engine := self._engine:
            self._engine = None
            engine.close()
        self._remove_links()

    def _remove_links(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
