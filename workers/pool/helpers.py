"""Keeps an actor on each of the cluster's other nodes, which runs what the driver sends it and takes no GPU."""

import contextlib
import os
import pickle
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from evalsweep.workers.messages import EndHelper, Errand, ErrandDone, Event, HelperStarted, StartHelpers
from evalsweep.workers.process.environment import NO_TELEMETRY

_MOST_NODES = 16
_CONCURRENCY = 32
_NICENESS = 10


class Helper:
    def __init__(self) -> None:
        os.environ.update(NO_TELEMETRY)

    def run(self, errand: bytes) -> bytes:
        # Linux keeps this for each thread, and hands it on to what the thread starts.
        os.nice(max(0, _NICENESS - os.nice(0)))
        return pickle.dumps(pickle.loads(errand)())


class HelperActors:
    def __init__(self, nodes: Callable[[], Iterable[Mapping[str, Any]]], report: Callable[[Event], None]) -> None:
        self._nodes = nodes
        self._report = report
        self._actors: dict[str, Any] = {}

    def handle(self, message: StartHelpers | Errand | EndHelper) -> None:
        import ray

        match message:
            case StartHelpers():
                with contextlib.suppress(ray.exceptions.RayError):  # The head may be restarting.
                    self._start()
            case Errand(node):
                threading.Thread(target=self._run, args=(self._actors.get(node), message), daemon=True).start()
            case EndHelper(node) if node in self._actors:
                ray.kill(self._actors.pop(node))

    def _start(self) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        own = ray.get_runtime_context().get_node_id()
        for node in self._nodes():
            name, cpus = node["NodeID"], int(node["Resources"].get("CPU", 0))
            if cpus and name != own and name not in self._actors and len(self._actors) < _MOST_NODES:
                there = NodeAffinitySchedulingStrategy(name, soft=False)
                actor: Any = ray.remote(Helper).options(
                    num_cpus=0, max_concurrency=_CONCURRENCY, scheduling_strategy=there
                )
                self._actors[name] = actor.remote()
                self._report(HelperStarted(name, node["NodeManagerHostname"], cpus))

    def _run(self, actor: Any, errand: Errand) -> None:
        import ray

        answer = None
        with contextlib.suppress(Exception):  # The driver then does the work itself.
            answer = ray.get(actor.run.remote(errand.work))
        self._report(ErrandDone(errand.number, answer))
