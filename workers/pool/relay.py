"""Connects to Ray, follows its nodes, and passes each command to its worker's slot."""

import contextlib
import os
import socket
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from evalsweep.tasks.errors import InputError
from evalsweep.workers import devices
from evalsweep.workers.errors import explain
from evalsweep.workers.messages import (
    Arrange,
    Arranged,
    Command,
    Connect,
    Demand,
    EndHelper,
    Errand,
    Event,
    Notice,
    StartHelpers,
    Survey,
    Surveyed,
)
from evalsweep.workers.placement import Node, Placement, place
from evalsweep.workers.pool import embedded, teardown
from evalsweep.workers.pool.demand import Placeholders
from evalsweep.workers.pool.helpers import HelperActors
from evalsweep.workers.pool.shards import SharedShards
from evalsweep.workers.pool.slot import STOP_SECONDS, RayWorker, Slot, run_on
from evalsweep.workers.pool.threads import JOB_CONFIG, users_threads
from evalsweep.workers.process.environment import NO_TELEMETRY

_NODES_SECONDS = 2
_NO_GPU = (
    "the Ray cluster has no GPU now, so workers run on its CPUs, which is far slower.\n"
    "For GPUs, start their nodes first (see `ray status`), or give the head --num-cpus=0 to have them waited for."
)


class Pool:
    def __init__(self, connection: Connection, scratch: Path) -> None:
        self._connection = connection
        self._scratch = scratch
        self._sending = threading.Lock()
        self._slots: dict[int, Slot] = {}
        self._shards = SharedShards(_put)
        self._helpers = HelperActors(_living, self.report)
        self._embedded = False
        self._worker_env = NO_TELEMETRY | {"TQDM_DISABLE": "1"}
        self._placement: Placement | None = None
        self._arrangement: Arrange | None = None
        self._users_threads = users_threads(os.environ)
        self._demand = 0
        self._stopping = False

    def report(self, event: Event) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._connection.send(event)

    def handle(
        self, message: Connect | Survey | Arrange | Demand | StartHelpers | Errand | EndHelper | Command
    ) -> None:
        match message:
            case Connect(address, patience):
                if address:
                    self._join(address)
                else:
                    self._start_head()
                self._await_nodes(patience)
            case Survey():
                self.report(_survey())
            case Arrange(workers, gpus_each):
                self._arrangement, self._placement = message, place(_nodes(), workers, gpus_each)
                self.report(Arranged(self._placement.workers, self._placement.nodes))
                if gpus_each and not self._placement.gpus and not self._embedded:
                    self.report(Notice(_NO_GPU))
                if workers is None and not self._embedded:
                    threading.Thread(target=self._follow_nodes, args=(gpus_each,), daemon=True).start()
            case Demand(workers):
                self._demand = workers
            case StartHelpers() | Errand() | EndHelper():
                self._helpers.handle(message)
            case _:
                assert self._arrangement
                if message.worker not in self._slots:
                    deadlines = self._arrangement.deadlines
                    self._slots[message.worker] = Slot(
                        message.worker, deadlines, self._start_actor, self._shards, self.report
                    )
                self._slots[message.worker].commands.put(message)

    def stop(self) -> None:
        """Ends our own actors and processes, and nothing else of a cluster that was joined."""
        self._stopping = True
        stopping = [threading.Thread(target=slot.stop, daemon=True) for slot in self._slots.values()]
        for thread in stopping:
            thread.start()
        for thread in stopping:
            thread.join(STOP_SECONDS + 1)
        # A head of our own holds nothing worth the seconds that an orderly shutdown takes.
        teardown.end_descendants(self._scratch)

    def _await_nodes(self, patience: float) -> None:
        """Waits for a first node, without which it is unknown which engine and how many workers suit the cluster."""
        deadline = time.monotonic() + patience
        # One node with GPUs meets both. An autoscaler that has no such node to offer can still meet the second.
        for_gpu, for_cpu = Placeholders(), Placeholders()
        while time.monotonic() < deadline and not any(node.cpus or node.gpus for node in _nodes()):
            self.report(Notice("the Ray cluster has no CPU or GPU yet; waiting for a node."))
            for_gpu.keep(1, num_gpus=1, num_cpus=0)
            for_cpu.keep(1, num_cpus=1)
            time.sleep(_NODES_SECONDS)
        for_gpu.withdraw()
        for_cpu.withdraw()

    def _follow_nodes(self, gpus_each: int) -> None:
        """Adds workers as nodes join, and shows an autoscaler how many more there is work for."""
        placeholders = Placeholders()
        while self._placement:
            time.sleep(_NODES_SECONDS)
            with contextlib.suppress(Exception):  # The cluster may have no room just now.
                new, old = place(_nodes(), None, gpus_each), self._placement
                if (new.gpus, new.workers) > (old.gpus, old.workers):
                    self._placement = new
                    self.report(Arranged(new.workers, new.nodes))
            with contextlib.suppress(Exception):  # The head may be restarting.
                # Without GPUs a worker has a node to itself, so it asks for more CPUs than any node has left.
                cpus = 0 if gpus_each else max(1, *(node.cpus for node in _nodes()))
                placeholders.keep(self._missing_workers(), num_gpus=gpus_each, num_cpus=cpus)

    def _missing_workers(self) -> int:
        """Counts the workers that there is work for, beyond those that the autoscaler knows of."""
        assert self._placement
        slots = list(self._slots.values())
        # The actor of a worker that waits for room is demand in itself.
        waiting = sum(slot.is_unplaced for slot in slots)
        if waiting + sum(slot.has_node for slot in slots) < self._placement.workers:
            return 0  # A worker is about to start, or could be, and a placeholder would take its room.
        return max(0, self._demand - waiting)

    def _start_head(self) -> None:
        self._embedded = True
        self._worker_env["HOME"] = str(Path.home())
        os.environ.update(embedded.head_environment(self._scratch))
        if paths := os.environ.get("PYTHONPATH"):
            os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(path).absolute()) for path in paths.split(os.pathsep))
        # Stops Ray from running the head as part of a Ray job that this process was started by.
        os.environ.pop(JOB_CONFIG, None)
        self._init(address="local", num_cpus=devices.cores(), include_dashboard=False, object_store_memory=1 << 30)

    def _join(self, address: str) -> None:
        try:
            if address != "auto":
                parts = urlsplit(address if "://" in address else f"//{address}")
                if not parts.hostname or not parts.port:
                    raise ValueError("an address is HOST:PORT, or auto")
                # Ray would retry a wrong address for minutes.
                socket.create_connection((parts.hostname, parts.port), timeout=10).close()
                if parts.hostname in ("localhost", "127.0.0.1", "::1"):
                    os.environ.update(embedded.LOOPBACK)
            self._init(address=address)
        except Exception as error:
            raise InputError(
                f"no Ray cluster could be joined at {address} ({explain(error)}).",
                "Check the address, and RAY_AUTH_TOKEN if the cluster has one, or leave out --ray to run here.",
            ) from error

    def _init(self, **settings: Any) -> None:
        # Under `uv run`, Ray would upload the working folder.
        os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
        # A line that two workers print would be missing from the log of one.
        os.environ |= {"RAY_DEDUP_LOGS": "0", "RAY_COLOR_PREFIX": "0"}
        import ray

        # Ray puts the working folder on every worker's path, where the user's modules could shadow libraries.
        with contextlib.chdir(self._scratch):
            ray.init(**settings)

    def _start_actor(self, number: int) -> Any:
        import ray

        placement = self._placement
        if placement is None or self._stopping:
            raise InputError("the pool is stopping.")
        env = self._worker_env | {"OMP_NUM_THREADS": str(self._users_threads or placement.threads)}
        # A sliver of a CPU keeps a worker off a head that was started with none.
        resources = {"num_gpus": placement.gpus, "num_cpus": 0 if placement.gpus else 0.01}
        actor: Any = ray.remote(RayWorker).options(scheduling_strategy="SPREAD", **resources)
        folders = (str(self._scratch), str(Path.cwd())) if self._embedded else (None, None)
        return actor.remote(number, env, *folders)


def _put(value: object) -> Any:
    import ray

    return ray.put(value)


def _living() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


def _nodes() -> list[Node]:
    return [Node(int(node["Resources"].get("CPU", 0)), int(node["Resources"].get("GPU", 0))) for node in _living()]


def _survey() -> Surveyed:
    best = max(_living(), key=lambda node: (node["Resources"].get("GPU", 0), node["Resources"].get("CPU", 0)))
    try:
        build = run_on(best["NodeID"], devices.vllm_build, None)
    except Exception as error:
        raise InputError(
            f"the node {best['NodeManagerHostname']} cannot run a worker ({explain(error)}).",
            "Install evalsweep on every node.",
        ) from error
    return Surveyed(bool(build == "cpu" or (build and best["Resources"].get("GPU"))), _nodes())
