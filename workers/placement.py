"""Works out how many workers a cluster takes, and what each of them gets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from evalsweep.tasks.errors import InputError


@dataclass(frozen=True, slots=True)
class Node:
    cpus: int
    gpus: int


@dataclass(frozen=True, slots=True)
class Placement:
    workers: int
    gpus: int
    threads: int
    """Each worker gets a share of its node's cores, since workers that each use all run many times slower."""
    nodes: int


def place(nodes: Sequence[Node], workers: int | None, gpus_each: int) -> Placement:
    gpus = sum(node.gpus for node in nodes)
    if gpus_each > 1 or (gpus_each and gpus):
        hosts = [node for node in nodes if node.gpus >= gpus_each]
        room = sum(node.gpus // gpus_each for node in hosts)
        if not room:
            raise InputError(
                f"a worker needs {gpus_each} GPUs on one node, but the largest node has "
                f"{max(node.gpus for node in nodes)}.",
                "Lower --engine-arg tensor_parallel_size.",
            )
        if workers and workers > room:
            raise InputError(
                f"{workers} workers of {gpus_each} GPU(s) each do not fit: {gpus} GPU(s) have room for {room}.",
                "Lower --workers.",
            )
        workers = workers or room
        threads = min(node.cpus // min(workers, node.gpus // gpus_each) for node in hosts)
        return Placement(workers, gpus_each, max(1, threads), len(hosts))
    hosts = [node for node in nodes if node.cpus]
    if not hosts:
        raise InputError("the Ray cluster has no CPU or GPU to run a worker on.", "Start its nodes first.")
    workers = workers or len(hosts)
    threads = min(node.cpus for node in hosts) // math.ceil(workers / len(hosts))
    return Placement(workers, 0, max(1, threads), len(hosts))
