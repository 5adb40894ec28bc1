"""Starts `llama-server` on loopback, for this process alone, and stops it."""

import functools
import os
import secrets
import shutil
import socket
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from evalsweep.tasks.errors import InputError
from evalsweep.workers.engines.servers.client import Client
from evalsweep.workers.engines.servers.probing import describe
from evalsweep.workers.engines.servers.served import Address
from evalsweep.workers.process.child import parent_death

_FOREVER = 1e7
"""Calls need no time-out, since the process is watched, and so is the worker."""
_PORTS_TRIED = 3
# It never renders a chat, and must not fail on a template that it cannot parse.
_FLAGS = ("--host", "127.0.0.1", "--offline", "--no-webui", "--no-jinja", "--chat-template", "chatml", "-cram", "0")


def find_binary(name: str) -> str:
    if not (path := shutil.which(Path(name).expanduser())):
        raise InputError(
            f"{name} is not installed here.",
            "Install llama.cpp (conda-forge and Homebrew have it), or give its path with --engine-arg binary=.",
        )
    return path


class LlamaProcess:
    """The process also ends with its client, and with the thread that started it."""

    def __init__(self, binary: str, model: Path, flags: Sequence[str]) -> None:
        for tries in range(1, _PORTS_TRIED + 1):
            self._start([find_binary(binary), "-m", str(model), *_FLAGS, *flags])
            try:
                self.served = describe(self.client, None)
                return
            except ChildProcessError as error:
                self.stop()
                if tries < _PORTS_TRIED and any("couldn't bind" in line for line in self._tail):
                    continue
                if any(sign in str(error) for sign in ("out of memory", "failed to allocate", "cannot allocate")):
                    raise MemoryError(str(error)) from None
                raise InputError(f"{error}.", "Check the file and the flags, or upgrade llama.cpp.") from None

    def _start(self, command: list[str]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        # The key keeps the machine's other users out. These variables would change numbers behind the engine key.
        key = secrets.token_hex(16)
        env = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
        self._process = subprocess.Popen(
            [*command, "--port", str(port)],
            env=env | {"LLAMA_API_KEY": key},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            preexec_fn=parent_death(),
        )
        self._tail: deque[str] = deque(maxlen=40)
        reader = threading.Thread(target=_read, args=(self._process, self._tail), daemon=True)
        reader.start()
        check = functools.partial(_check, self._process, reader, self._tail)
        self.client = Client(Address(f"http://127.0.0.1:{port}/v1", "", _FOREVER, _FOREVER), key, check, 0.25)
        self._finalizer = weakref.finalize(self.client, _kill, self._process)

    def stop(self) -> None:
        self.client.close()
        self._finalizer()


def _check(process: subprocess.Popen[bytes], reader: threading.Thread, tail: deque[str]) -> None:
    if (status := process.poll()) is None:
        return
    reader.join(2)
    print(*tail, sep="\n", file=sys.stderr)
    errors = [line for line in tail if any(word in line.lower() for word in ("error", "failed", "assert"))]
    raise ChildProcessError(f"llama-server ended with status {status}{f' ({errors[0][:200]})' if errors else ''}")


def _read(process: subprocess.Popen[bytes], tail: deque[str]) -> None:
    """Keeps the last lines of the server's log, which grows by several for each request."""
    assert process.stdout
    while chunk := os.read(process.stdout.fileno(), 1 << 16):
        tail.extend(chunk.decode(errors="replace").splitlines())


def _kill(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
