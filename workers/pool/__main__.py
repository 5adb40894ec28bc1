"""Runs the pool until the driver ends."""

import contextlib
import os
import signal
import tempfile
import threading
import traceback
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from evalsweep.tasks.errors import InputError
from evalsweep.workers.errors import explain
from evalsweep.workers.messages import PoolFailed
from evalsweep.workers.pool.relay import Pool
from evalsweep.workers.process import child


def main() -> None:
    connection = child.connect()
    # Ray's sockets lie up to 87 bytes below this folder, and the path of a socket is limited to 107.
    parent = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) < 20 else "/tmp"
    pool = Pool(connection, Path(tempfile.mkdtemp(prefix="evalsweep-", dir=parent)))
    inbox: SimpleQueue[Any] = SimpleQueue()

    def listen() -> None:
        """Runs on its own thread, so that the driver's end is noticed even while Ray is starting."""
        with contextlib.suppress(EOFError, OSError):
            while (message := connection.recv()) is not None:
                inbox.put(message)
        try:
            pool.stop()
        finally:
            # This is our own group, with whatever a Ray that was still starting has added to it.
            os.killpg(os.getpid(), signal.SIGKILL)

    listener = threading.Thread(target=listen)
    listener.start()
    try:
        while True:
            pool.handle(inbox.get())
    except BaseException as error:
        traceback.print_exc()
        if isinstance(error, InputError):
            pool.report(PoolFailed(error, refused=True))
        else:
            failure = InputError(f"Ray failed ({explain(error)}).", "See the store's logs, then run again.")
            pool.report(PoolFailed(failure, refused=False))
    listener.join()


if __name__ == "__main__":
    main()
