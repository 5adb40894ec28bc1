"""Carries out a `Hash` command, on a worker or, with an embedded Ray, in the driver. It fetches what it hashes."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable

from evalsweep.workers.checkpoint import heads
from evalsweep.workers.checkpoint.files import cache_keys, digest_files
from evalsweep.workers.checkpoint.weights import check_filled, tensor_sizes
from evalsweep.workers.errors import as_input_error
from evalsweep.workers.messages import Event, FileHashed, Hash, Hashed
from evalsweep.workers.storage import cache

_HELD_AHEAD = 2
"""A worker's next checkpoint is fetched while the one before may still be on its way to the engine."""

_holds: dict[int, deque[cache.Hold]] = defaultdict(deque)
_holding = threading.Lock()


def hash_checkpoint(command: Hash, report: Callable[[Event], None], cancelled: threading.Event | None = None) -> None:
    started, fault = time.monotonic(), None
    try:
        _hold(command)
        digest_files(command.files, lambda name, digest: report(FileHashed(command.job, name, digest)), cancelled)
        # The driver has read the header of a single file.
        if weights := [file for file in command.weights if not file.path.lower().endswith((".gguf", ".irpa"))]:
            with heads.readable(weights) as paths:
                check_filled(tensor_sizes(paths), command.needed, command.prefix)
    except Exception as error:
        fault = as_input_error(error)
    report(Hashed(command.job, time.monotonic() - started, fault))


def release_fetched() -> None:
    """Lets go of the checkpoints that this process has fetched ahead, and brings the cache back within its bound."""
    with _holding:
        holds = [hold for of_worker in _holds.values() for hold in of_worker]
        _holds.clear()
    for hold in holds:
        hold.release()
    if holds:
        cache.trim()


def _hold(command: Hash) -> None:
    if keys := cache_keys(command.files.values()):
        with _holding:
            (holds := _holds[command.worker]).append(cache.Hold(keys))
            if len(holds) > _HELD_AHEAD:
                holds.popleft().release()
