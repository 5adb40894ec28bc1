"""Runs evalsweep's processes as forks of one that has its libraries loaded, which saves seconds at every start.

A test process starts this server once. `launcher.py` then stands in for each process, so tests see a plain `Popen`.
What a library reads from the environment on being imported is settled in the server, so `User` starts an ordinary
process whenever a test changes the environment.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import pkgutil
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from pathlib import Path
from types import SimpleNamespace

SUPPORT = Path(__file__).parent
POOL = "evalsweep.workers.pool"
WITH_RAY = "TEST_WITH_RAY"
"""Where this variable is set, a driver starts the real pool. Otherwise it gets `local_pool`."""
FAULT = "TEST_FAULT"
"""It holds a fault for `faults.arm`."""

_LIBRARIES = (
    "alembic.command",
    "bs4.dammit",
    "datasets",
    "lm_eval.api.task",
    "lm_eval.evaluator",
    "lm_eval.tasks",
    "peft",
    "scipy.stats",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
)


def python_path(*folders):
    """Returns a PYTHONPATH that ends with the tests' own, which may lead to another clone than the installed one."""
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))


def command(address, module, *arguments, descriptors=()):
    """Returns the command line that stands for `python -m module arguments`."""
    passed = ",".join(map(str, (0, 1, 2, *descriptors)))
    return [sys.executable, "-I", "-S", str(SUPPORT / "launcher.py"), address, passed, module, *arguments]


@functools.cache
def start():
    """Starts this process's server, and returns its address. The server ends when its stdin closes."""
    folder = tempfile.TemporaryDirectory(prefix="forks-", dir="/tmp")
    atexit.register(folder.cleanup)
    address = f"{folder.name}/socket"
    env = os.environ | {"PYTHONPATH": python_path(SUPPORT / "plugins", SUPPORT.parent)}
    env |= {"HF_DATASETS_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1", "DISABLE_MULTIPROC": "1"}
    line = [sys.executable, "-P", "-m", __name__, address]
    server = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, start_new_session=True)
    atexit.register(server.communicate)
    assert server.stdout.readline() == b"ready\n"
    return address


def serve(address):
    _load_libraries(address)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        print("ready", flush=True)
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            with listener.accept()[0] as launcher:
                if not os.fork():
                    listener.close()
                    _supervise(launcher)


def _load_libraries(address):
    gc.disable()
    import evalsweep
    from evalsweep.workers import devices
    from evalsweep.workers.engines import engine_class
    from evalsweep.workers.process import child

    if devices.vllm_build():
        engine_class("vllm").warm()
    ours = [module.name for module in pkgutil.walk_packages(evalsweep.__path__, "evalsweep.")]
    for name in (*_LIBRARIES, *(name for name in ours if name.startswith("evalsweep.orchestrator."))):
        if "__main__" not in name and ".migrations." not in name:
            importlib.import_module(name)
    gc.freeze()
    gc.enable()

    child.subprocess = as_subprocess(address)


def as_subprocess(address):
    """Returns a stand-in for the module `subprocess`, with which evalsweep's children are forks of the server."""

    def start_child(line, **settings):
        *_, module, descriptor = line
        if module != POOL or WITH_RAY not in os.environ:
            module = "support.local_pool" if module == POOL else module
            line = command(address, module, descriptor, descriptors=settings["pass_fds"])
        return subprocess.Popen(line, **settings)

    return SimpleNamespace(**vars(subprocess) | {"Popen": start_child})


def _supervise(launcher):
    """Runs one process. It gets the launcher's signals, and is killed with its group if the launcher is."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, descriptors, *_ = socket.recv_fds(launcher, 1, 8)
    lines = launcher.makefile()
    request = json.loads(lines.readline())
    if not (pid := os.fork()):
        os.close(launcher.detach())
        _become(request, descriptors)
    for descriptor in descriptors:
        os.close(descriptor)

    def forward_signals():
        with contextlib.suppress(OSError):
            for number in lines:
                os.kill(pid, int(number))
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)

    threading.Thread(target=forward_signals, daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(OSError):
        launcher.sendall(str(status).encode())
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    os._exit(0)


def _become(request, descriptors):
    import fcntl

    os.setsid()
    # They are first moved out of the way, since one may have arrived under the number that another is to have.
    spares = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, 512) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for spare, number in zip(spares, request["descriptors"], strict=True):
        os.dup2(spare, number)
        os.close(spare)
    sys.stdout.reconfigure(line_buffering=True)
    os.chdir(request["cwd"])
    os.environ.update(request["env"])
    sys.argv = request["argv"]
    warnings.filterwarnings("ignore", ".*found in sys.modules", RuntimeWarning)
    if FAULT in os.environ:
        importlib.import_module("support.faults").arm(
            os.environ[FAULT], is_driver=sys.argv[0] == "evalsweep.orchestrator"
        )
    status = 0
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        status = ending.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


if __name__ == "__main__":
    serve(sys.argv[1])
