"""Defines the worker, which is the object behind one Ray actor, and keeps one engine busy on a thread of its own."""

import contextlib
import dataclasses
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
from typing import Any, Literal

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Request
from evalsweep.workers import batches, devices
from evalsweep.workers.checkpoint import files
from evalsweep.workers.checkpoint.hashing import hash_checkpoint, release_fetched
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
    Started,
    Warm,
)
from evalsweep.workers.outbox import Outbox, Place
from evalsweep.workers.process.environment import collect_garbage_rarely
from evalsweep.workers.process.guard import guard


@dataclasses.dataclass(frozen=True, slots=True)
class _Requests:
    """These are the requests of an `Add`, decoded on another thread than the engine's."""

    by_key: dict[str, Request]
    places: dict[str, Place]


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
        self._inbox: SimpleQueue[Warm | Load | _Requests | None] = SimpleQueue()
        self._engine: Engine | None = None
        self._loaded: tuple[Loaded, float] | None = None
        """It has the event of the engine's load, and its time."""
        self._folder: Path | None = None
        self._during: Literal["load", "swap", "work"] = "work"
        self._outbox.report(Started(number, platform.node(), os.getpid(), devices.hardware(), devices.versions()))
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def exchange(self, commands: list[Command], patience: float, **shards: Any) -> list[Event]:
        """Takes new work, and returns what has happened, after at most `patience` seconds.

        `shards` has the Arrow buffer of each shard that the commands name.
        """
        for command in commands:
            if isinstance(command, Hash):
                threading.Thread(target=hash_checkpoint, args=(command, self._outbox.report), daemon=True).start()
            elif isinstance(command, Add) and command.requests:
                self._inbox.put(_decode(command, shards))
            elif isinstance(command, Warm | Load):
                self._inbox.put(command)
        return self._outbox.collect(patience)

    def close(self) -> None:
        """Lets an idle engine end its own processes. The pool then kills this one."""
        self._inbox.put(None)
        self._thread.join(0 if self._outbox.unfinished or not self._engine else 2)
        self._remove_links()
        release_fetched()

    def _serve(self) -> None:
        try:
            batches.response_table([])  # Arrow's first use imports much, which no request should wait for.
            while True:
                if self._engine and self._outbox.unfinished and self._inbox.empty():
                    self._engine.step()
                elif isinstance(command := self._inbox.get(), _Requests):
                    assert self._engine
                    self._outbox.expect(command.places)
                    self._engine.add(command.by_key)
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
        if command.keep and self._engine and self._loaded:
            event, since = self._loaded
            self._outbox.begin(command.serial)
            self._outbox.report(dataclasses.replace(event, serial=command.serial, kept_seconds=started - since))
            return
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
        event = Loaded(
            self._number, command.serial, seconds, engine.capacity, swapping, engine.versions, engine.fallbacks
        )
        self._loaded = event, time.monotonic()
        self._outbox.report(event)

    def _unload(self) -> None:
        if engine := self._engine:
            self._engine = None
            engine.close()
        self._remove_links()

    def _remove_links(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


def _decode(command: Add, shards: Mapping[str, Any]) -> _Requests:
    decoded = _Requests({}, {})
    for rows in command.rows:
        for number, key, request in batches.numbered_requests(shards[rows.shard], rows):
            decoded.by_key[key] = request
            decoded.places[key] = rows.shard, number
    for number, key, request in command.asked:
        decoded.by_key[key] = request
        decoded.places[key] = "", number
    return decoded
