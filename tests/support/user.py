"""Runs the command as a user would, in a folder of their own.

How much of it is real depends on the test's marks:

| Mark | Driver and task process | Pool |
| --- | --- | --- |
| none | forks of `fork_server` | `local_pool`, with real workers and engines |
| `ray` | forks of `fork_server` | the real one, on Ray |
| `cold` | the installed command | the real one, on Ray |

A test that changes `User.env` or `User.command` gets the installed command too.
"""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil

from evalsweep.tasks.requests import Request
from support import fork_server

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parent.parent
DEFINITIONS = SUPPORT / "definitions"
SHARED_DATA = ROOT.parent / "shared" / "data"


# No library reads these on being imported.
_READ_LATE = ("COLUMNS", "CUDA_VISIBLE_DEVICES", "OPENAI_API_KEY", "PATH", "RAY_AUTH_MODE", "RAY_AUTH_TOKEN")
_READ_LATE += (fork_server.FAULT, "EVALSWEEP_CACHE_SIZE")


class User:
    marks = frozenset()
    """`conftest` sets it to the marks of the running test."""

    def __init__(self, folder, mirror):
        self.folder = folder
        self.store = folder / ".evalsweep"
        self.command = [str(Path(sys.executable).with_name("evalsweep"))]
        self.data = ["--include-path", DEFINITIONS, "--data-dir", mirror]
        self.env = os.environ | {"PYTHONPATH": fork_server.python_path(SUPPORT / "plugins")}
        self.env["TEST_OWNER"] = uuid.uuid4().hex
        self._untouched = self._setup()

    def _setup(self):
        return list(self.command), {name: value for name, value in self.env.items() if name not in _READ_LATE}

    def start(self, *arguments, **settings):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command, env = self.command, self.env
        if "cold" not in self.marks and self._setup() == self._untouched:
            command = fork_server.command(fork_server.start(), "evalsweep.orchestrator")
            env = env | ({fork_server.WITH_RAY: "1"} if "ray" in self.marks else {})
        return subprocess.Popen([*command, *map(str, arguments)], cwd=self.folder, env=env, **pipes | settings)

    def call(self, *arguments, status=0):
        process = self.start(*arguments)
        try:
            stdout, stderr = process.communicate(timeout=900)
        finally:
            process.kill()
        logs = "".join(log.read_text()[-4000:] for log in sorted(self.store.glob("logs/*"))[-1:])
        assert process.returncode == status, f"{stderr}\n{logs}"
        assert "Traceback" not in stderr, stderr
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    def launch(self, *arguments, **settings):
        """Starts a run in the background. `finish` waits for it."""
        errors = self.folder / f"stderr-{uuid.uuid4().hex}"
        with errors.open("w") as stderr:
            process = self.start("run", *self.data, *arguments, "--json", stderr=stderr, **settings)
        process.errors = errors
        return process

    def run(self, *arguments, status=0):
        return json.loads(self.call("run", *self.data, *arguments, "--json", status=status).stdout)

    def query(self, *arguments):
        return json.loads(self.call(*arguments, "--format", "json").stdout)

    def refused(self, *arguments):
        """Returns the error of a run that must stop on bad input."""
        result = self.call("run", *self.data, *arguments, status=2)
        error = result.stderr[result.stderr.index("error: ") :]
        assert not result.stdout
        assert len(error.splitlines()) <= 3, error
        return error

    def write_sweep(self, **settings):
        (self.folder / "sweep.yaml").write_text(json.dumps(settings, default=str))
        return "sweep.yaml"

    def processes(self):
        """Lists every live process that this user's commands started, however far down."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_OWNER") == self.env["TEST_OWNER"]:
                    found += [process, *process.children(recursive=True)]
        return alive(set(found))


def finish(process, status=0):
    stdout, _ = process.communicate(timeout=300)
    stderr = process.errors.read_text()
    assert process.returncode == status and "Traceback" not in stderr, stderr
    return json.loads(stdout)


def pretend_gpu(user, folder):
    """Gives the user an nvidia-smi that lists a GPU, which the tests' torch cannot use."""
    (folder / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA H100\n")
    (folder / "nvidia-smi").chmod(0o755)
    user.env["PATH"] = f"{folder}{os.pathsep}{user.env['PATH']}"
    user.env["CUDA_VISIBLE_DEVICES"] = "0"


def scripted(**arguments):
    pairs = (("--engine-arg", f"{name}={value}") for name, value in arguments.items())
    return ["--engine", "scripted", *(word for pair in pairs for word in pair)]


def count_right_responses(user, *checkpoints):
    """Asserts that each stored response is the scripted engine's for those very weights. Returns their number."""
    weights = {path.name: hashlib.sha256((path / "model.safetensors").read_bytes()).hexdigest() for path in checkpoints}
    count = 0
    for row in user.query("samples", "-t", "choose"):
        for request, response in zip(row["requests"], row["responses"], strict=True):
            key = Request(request["kind"], request["prompt"], request["continuation"]).key()
            assert (
                response
                == -int(hashlib.sha256(f"{weights[row['checkpoint']]}{key}".encode()).hexdigest()[:8], 16) / 2**28
            )
            count += 1
    return count


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def is_running(pid):
    try:
        return bool(alive([psutil.Process(pid)]))
    except psutil.NoSuchProcess:
        return False


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while True:
        started = time.monotonic()
        if found := condition():
            return found
        assert started < deadline, "timed out"
        # A costly condition is asked less often, or it would take the cores from what it is waiting for.
        time.sleep(min(max(0.1, 2 * (time.monotonic() - started)), 1))


def values(rows, *names):
    """Returns scores by task, metric and filter, and by any further fields."""
    return {(row["task"], row["metric"], row["filter"], *(row[name] for name in names)): row["value"] for row in rows}


def read_trace(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


@contextlib.contextmanager
def user_with(store, folder, mirror):
    user = User(folder, mirror)
    shutil.copytree(store, user.store)
    try:
        yield user
    finally:
        for process in user.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()


def unpack_results(store):
    """Leaves each result's file loose, as it is until its checkpoint is finished."""
    for pack in list(store.glob("results/*/*.zip")):
        shutil.unpack_archive(pack, pack.parent)
        pack.unlink()
