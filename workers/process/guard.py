"""Ends whatever a worker started when the worker dies, however it dies. An engine's processes would keep its GPUs."""

import contextlib
import os
import subprocess
from pathlib import Path

# The read returns when the worker's end of the pipe closes. In the background, the shell is not a child of the worker,
# which Ray would kill first. `kill 0` reaches the worker's own process group.
_SCRIPT = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$1"; kill -9 0) &'


def guard(scratch: Path) -> None:
    """Starts the guard, which also removes the worker's scratch folder."""
    with contextlib.suppress(OSError):
        os.setpgid(0, 0)
    if os.getpgid(0) != os.getpid():
        return
    command = ["/bin/sh", "-c", _SCRIPT, "evalsweep-guard", str(scratch)]
    shell = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    shell.wait()
    assert shell.stdin
    # This also holds the pipe open for as long as the worker lives.
    os.register_at_fork(after_in_child=shell.stdin.close)
