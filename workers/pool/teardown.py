"""Kills all that the pool has started, from a process of its own.

Once its head is gone, a call into Ray can hold the GIL for minutes, so no thread of the pool could be sure to finish.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

_PATIENCE = 3


def end_descendants(scratch: Path) -> None:
    """The caller's process group is killed a few seconds later, unless it has done that itself."""
    helper = subprocess.Popen([sys.executable, "-P", __file__, scratch], stdout=subprocess.PIPE)
    assert helper.stdout
    helper.stdout.readline()
    psutil.wait_procs([child for child in psutil.Process().children() if child.pid != helper.pid], timeout=_PATIENCE)


def _main(scratch: str) -> None:
    pool, frozen = psutil.Process(os.getppid()), set[psutil.Process]()
    if pool.pid != os.getpgid(0):  # The pool has died, and this is whoever adopted us.
        return
    # A raylet could otherwise start a worker between our listing it and killing it.
    while new := set(pool.children(recursive=True)) - frozen - {psutil.Process()}:
        for process in new:
            with contextlib.suppress(psutil.Error):
                process.suspend()
        frozen |= new
    for process in frozen:
        with contextlib.suppress(psutil.Error):
            process.kill()
    shutil.rmtree(scratch, ignore_errors=True)
    print(flush=True)
    time.sleep(_PATIENCE)
    os.killpg(pool.pid, signal.SIGKILL)


if __name__ == "__main__":
    _main(sys.argv[1])
