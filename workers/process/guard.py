"""Ends whatever a worker started when the worker dies, however it dies. An engine's processes would keep its GPUs."""

import contextlib
import os
import subprocess
from pathlib import Path

# The read returns when the worker's end of the pipe closes. In the background, the shell is not a child of the worker,
# which Ray would kill first. `kill 0` reaches the worker's own process group.
_SCRIPT = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$1"; kill -9 0) &'


def guard(scratch: Path) -> None:
    """Also removes the worker's scratch folder."""
    with contextlib.suppress(OSError):
        os.setpgid(0, 0)
    if os.getpgid(0) != os.getpid():
        return
    reading, writing = os.pipe()
    quiet = subprocess.DEVNULL
    subprocess.run(["/bin/sh", "-c", _SCRIPT, "evalsweep-guard", scratch], stdin=reading, stdout=quiet, stderr=quiet)
    os.close(reading)
    held = [writing]
    os.register_at_fork(after_in_child=lambda: os.close(held.pop()) if held else None)
