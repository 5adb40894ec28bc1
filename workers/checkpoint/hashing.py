"""Carries out a `Hash` command, on a worker or, with an embedded Ray, in the driver."""

import threading
import time
from collections.abc import Callable

from evalsweep.workers.checkpoint.files import digest_files
from evalsweep.workers.checkpoint.weights import check_filled, tensor_sizes
from evalsweep.workers.errors import as_input_error
from evalsweep.workers.messages import Event, FileHashed, Hash, Hashed


def hash_checkpoint(command: Hash, report: Callable[[Event], None], cancelled: threading.Event | None = None) -> None:
    started, fault = time.monotonic(), None
    try:
        digest_files(command.files, lambda name, digest: report(FileHashed(command.job, name, digest)), cancelled)
        if command.weights:
            check_filled(tensor_sizes(file.locate() for file in command.weights), command.needed, command.prefix)
    except Exception as error:
        fault = as_input_error(error)
    report(Hashed(command.job, time.monotonic() - started, fault))
