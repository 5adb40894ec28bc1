"""Kills a run, or fills its disk, at an exact point of one of its phases. `fork_server` arms it in each process."""

import functools
import importlib
import json
import os
import resource
import signal
import sys
from pathlib import Path

PHASES = {
    "preparing": ("orchestrator.plan.prepare", "Prepare._prepare"),
    "sharding": ("orchestrator.store.shards", "write"),
    "saving": ("orchestrator.store.responses", "journal"),
    "scoring": ("orchestrator.scoring.scorer", "score_watched"),
    "sealing": ("orchestrator.store.sealed", "write"),
    "committing": ("orchestrator.scoring.recorder", "Recorder.commit"),
    "gc": ("orchestrator.upkeep.garbage", "Garbage.free"),
}
"""Each is a function of the product, with all that it calls."""

_DRIVER = "TEST_DRIVER"
_WRITING = {"execute", "executemany", "commit", "write", "flush", "fsync", "replace", "unlink", "open", "mkdir"}


def arm(text, *, is_driver):
    """The fault is JSON. It strikes in the `entry`th run of its `phase`, at that run's `call`th step, or at its end.

    A step is a call into C. With `writes`, only those count that may change a file. Its `kind` is `kill`, which kills
    the driver and the process that is in the phase, or `full`, after which that process can write no byte to a file.
    The file `mark` is made when it strikes.
    """
    fault = json.loads(text)
    if is_driver:
        os.environ[_DRIVER] = str(os.getpid())
    module, name = PHASES[fault["phase"]]
    owner = importlib.import_module(f"evalsweep.{module}")
    *classes, name = name.split(".")
    owner = functools.reduce(getattr, classes, owner)
    setattr(owner, name, _watched(getattr(owner, name), fault))


def _watched(function, fault):
    mark = Path(fault["mark"])

    def strike():
        sys.setprofile(None)
        mark.touch()
        if fault["kind"] == "full":
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        else:
            for pid in (int(os.environ[_DRIVER]), os.getpid()):
                os.kill(pid, signal.SIGKILL)

    def watched(*arguments, **settings):
        steps = iter(range(fault["call"]))

        def step(_, event, called):
            counts = event == "c_call" and (not fault["writes"] or called.__name__ in _WRITING)
            if counts and next(steps, None) is None:
                strike()

        # Runs of a phase are counted in files, since each may have a process of its own.
        entered = len(list(mark.parent.glob(f"{mark.name}.*")))
        mark.with_suffix(f".{entered}").touch()
        if entered != fault["entry"]:
            return function(*arguments, **settings)
        sys.setprofile(step)
        try:
            return function(*arguments, **settings)
        finally:
            if not mark.exists():
                strike()

    return watched
