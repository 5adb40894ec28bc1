"""Looks after one worker of the pool: starts its actor, carries its messages, and ends it when it fails or hangs."""

import contextlib
import dataclasses
import os
import threading
import time
import traceback
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from evalsweep.tasks.errors import InputError
from evalsweep.workers.actor import Worker
from evalsweep.workers.checkpoint.files import File
from evalsweep.workers.engines import engine_class
from evalsweep.workers.errors import explain
from evalsweep.workers.messages import (
    Add,
    Command,
    Deadlines,
    Event,
    Hash,
    Hashed,
    Load,
    Loaded,
    Lost,
    Output,
    PoolFailed,
    Release,
    Unplaced,
)
from evalsweep.workers.pool.shards import SharedShards
from evalsweep.workers.pool.watchdog import Watchdog
from evalsweep.workers.storage import client, credentials

T = TypeVar("T")

STOP_SECONDS = 3
_PLACE_SECONDS = 20
_PROBE_SECONDS = 20
_TICK_SECONDS = 0.5
_REPLY_SECONDS = 0.2
_REPORT_SECONDS = 0.25
_IDLE_SECONDS = 1
_MOST_DEATHS = 3


class _Hung(Exception):
    pass


class RayWorker(Worker):
    """This is a worker with what it needs on a Ray cluster."""

    def node_id(self) -> str:
        import ray

        return str(ray.get_runtime_context().get_node_id())

    def use_hub_token(self, token: str) -> None:
        """A call goes straight to the actor, whereas Ray's head keeps its first arguments and its `runtime_env`."""
        os.environ["HF_TOKEN"] = token

    def use_storage(self, scheme: str, settings: dict[str, Any]) -> None:
        """The driver's credentials for object storage come the same way, and stay out of the environment."""
        client.use(scheme, settings)


def _files(commands: list[Command]) -> list[File]:
    return [file for command in commands if isinstance(command, Hash | Load) for file in command.files.values()]


def _hub_token(commands: list[Command]) -> str | None:
    """Returns the user's token, from `HF_TOKEN` or `hf auth login`, if these commands may download from the hub."""
    if not any(file.repo and not file.object for file in _files(commands)):
        return None
    from huggingface_hub import constants, get_token

    return None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()


def run_on(node: str, function: Callable[[], T], timeout: float | None) -> T:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    there = NodeAffinitySchedulingStrategy(node, soft=False)
    task = ray.remote(lambda: function()).options(num_cpus=0, max_retries=0, scheduling_strategy=there)
    return ray.get(task.remote(), timeout=timeout)


class Slot:
    """Its actor is started when first needed, and again after it is lost or released."""

    def __init__(
        self,
        number: int,
        deadlines: Deadlines,
        start: Callable[[int], Any],
        shards: SharedShards,
        report: Callable[[Event], None],
    ) -> None:
        self._shards = shards
        self._number = number
        self._deadlines = deadlines
        self._start = start
        self._report = report
        self._actor: Any = None
        self._node: str | None = None
        self._engine: str | None = None
        self._serial = 0
        """The driver numbers each load, so that late events of an earlier engine can be told apart."""
        self._swapping = False
        self._deaths = 0
        """It counts the deaths in a row that had no engine to blame."""
        self._unplaced = False
        """Once the driver has been told that this worker has no node, it sends nothing until `Started`."""
        self._watchdog = Watchdog(deadlines)
        self._hashing: dict[int, Hash] = {}
        self.commands: SimpleQueue[Command] = SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    @property
    def has_node(self) -> bool:
        return self._node is not None

    @property
    def is_unplaced(self) -> bool:
        return self._unplaced

    def stop(self) -> None:
        import ray

        actor, self._actor = self._actor, None
        self._engine = self._node = None
        self._watchdog = Watchdog(self._deadlines)
        if actor is not None:
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get(actor.close.remote(), timeout=STOP_SECONDS)
            ray.kill(actor)

    def _serve(self) -> None:
        events: list[Event] = []
        while True:
            commands = self._await_command(has_output=any(isinstance(event, Loaded | Output) for event in events))
            try:
                commands = self._accept([*commands, *self._waiting()])
                events = self._exchange(commands, shards) if (shards := self._read(commands)) is not None else []
            except Exception as error:
                traceback.print_exc()
                events = [self._diagnose(error)]
            for event in events:
                if isinstance(event, Hashed):
                    self._hashing.pop(event.job, None)
                    self._deaths = 0
                if isinstance(event, Hashed | Lost):
                    event = dataclasses.replace(event, node=self._node)
                if isinstance(event, Lost):
                    self._lose(event)
                else:
                    self._report(event)

    @property
    def _is_idle(self) -> bool:
        return self._watchdog.is_idle and not self._hashing

    def _await_command(self, *, has_output: bool) -> list[Command]:
        if self._actor is None and not self._unplaced:
            return [self.commands.get()]
        # The driver replies to each output, with more work if there is room. That would otherwise wait out an exchange.
        if has_output or self._is_idle:
            with contextlib.suppress(Empty):
                return [self.commands.get(timeout=_IDLE_SECONDS if self._is_idle else _REPLY_SECONDS)]
        return []

    def _read(self, commands: list[Command]) -> dict[str, Any] | None:
        """Returns the shards that the commands name. A damaged one ends the run, since no worker is to blame."""
        try:
            return self._shards.named_by(commands)
        except InputError as error:
            self._report(PoolFailed(error, refused=True))
            return None

    def _patience(self, commands: list[Command]) -> float:
        """Notes that the commands are sent, and returns how long the worker may take to tell what has happened."""
        for command in commands:
            self._watchdog.sent(command)
        return 0 if self._is_idle else _REPORT_SECONDS

    def _waiting(self) -> list[Command]:
        return [self.commands.get() for _ in range(self.commands.qsize())]

    def _accept(self, commands: list[Command]) -> list[Command]:
        accepted: list[Command] = []
        for command in commands:
            if isinstance(command, Hash):
                self._hashing[command.job] = command
            needs_process = isinstance(command, Load) and not (command.swap or command.keep) and self._engine
            if isinstance(command, Release) or (needs_process and engine_class(self._engine).needs_fresh_process):
                self.stop()
                accepted = list(self._hashing.values())
            if isinstance(command, Load):
                self._engine, self._serial, self._swapping = command.engine, command.serial, command.swap
            # Requests that were on their way when the engine was lost go to other workers.
            if not isinstance(command, Release) and (self._engine or not isinstance(command, Add)):
                accepted.append(command)
        return accepted

    def _exchange(self, commands: list[Command], shards: dict[str, Any]) -> list[Event]:
        import ray

        if self._actor is None:
            if not commands and not self._unplaced:
                return []
            if not self._place():
                commands = []
        if token := _hub_token(commands):
            self._actor.use_hub_token.remote(token)
        for scheme in {file.object.address.partition(":")[0] for file in _files(commands) if file.object}:
            self._actor.use_storage.remote(scheme, credentials.gather(scheme))
        # Ray fetches the objects that are a call's own arguments before it makes the call.
        reply, replied = self._actor.exchange.remote(commands, self._patience(commands), **shards), False
        while not replied:
            started = time.monotonic()
            replied = bool(ray.wait([reply], timeout=_TICK_SECONDS)[0])
            events: list[Event] = ray.get(reply) if replied else []
            overdue = self._watchdog.tick(time.monotonic() - started, replied=replied)
            if overdue and not events:
                raise _Hung(overdue)
        for event in events:
            self._watchdog.received(event)
        return events

    def _place(self) -> bool:
        """Starts the actor, and waits for it to have a node. Returns False if its work went to others meanwhile."""
        import ray

        self._actor = self._start(self._number)
        node = self._actor.node_id.remote()
        if not self._unplaced and not ray.wait([node], timeout=_PLACE_SECONDS)[0]:
            self._give_up_place()
        self._node = ray.get(node)
        unplaced, self._unplaced = self._unplaced, False
        if unplaced:
            self._waiting()
            self._hashing, self._engine = {}, None
        return not unplaced

    def _give_up_place(self) -> None:
        self._unplaced, self._hashing, self._engine = True, {}, None
        self._report(Unplaced(self._number))

    def _diagnose(self, error: Exception) -> Lost:
        import ray

        lost = Lost(self._number, self._serial, f"the worker died: {explain(error)}")
        if self._watchdog.loading or self._node is None:
            lost = dataclasses.replace(lost, during="swap" if self._swapping and self._node else "load")
        if isinstance(error, ray.exceptions.OutOfMemoryError):
            return dataclasses.replace(lost, reason="Ray ended it, since its node is out of memory", cause="memory")
        if getattr(error, "preempted", False) or not self._node_answers():
            return dataclasses.replace(lost, reason="its node was lost", cause="node")
        if isinstance(error, _Hung):
            return dataclasses.replace(lost, reason=str(error), cause="hang")
        died = isinstance(error, ray.exceptions.RayActorError) and self._node is not None
        return dataclasses.replace(lost, reason="its process was killed or crashed") if died else lost

    def _node_answers(self) -> bool:
        """Ray takes up to a minute to declare a node dead, and until then its actors seem only to have failed."""
        import ray

        try:
            return self._node is None or bool(run_on(self._node, os.getpid, _PROBE_SECONDS))
        except ray.exceptions.RayError:
            return False

    def _lose(self, event: Lost) -> None:
        self._deaths = 0 if self._engine else self._deaths + 1
        if event.serial != self._serial:
            # A later load that the actor had already been given is lost with it, through no fault of its own.
            event = Lost(self._number, self._serial, event.reason, cause="bystander")
        self.stop()
        if event.cause == "node":
            self._report(event)
            return self._give_up_place()
        while self._hashing:
            job, command = self._hashing.popitem()
            if self._deaths < _MOST_DEATHS:
                self.commands.put(command)
            else:
                self._report(Hashed(job, 0, InputError(event.reason), event.node))
        return self._report(event)
