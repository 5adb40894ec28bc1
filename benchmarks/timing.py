"""Times whole processes."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).resolve().parent.parent
EVALSWEEP = Path(sys.executable).with_name("evalsweep")


class Timed(NamedTuple):
    seconds: float
    stdout: str
    peak_bytes: int
    cpu_seconds: float
    """Both are of the process itself, without its children."""
    largest_bytes: int
    """It is the peak of any one of its processes, without the pages of mapped files, which the system can take back."""
    pool_cpu_seconds: float

    @property
    def outcome(self):
        return json.loads(self.stdout)


def timed(command, folder, env=None, *, with_children=False):
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started, peak, cpu, largest, pool = time.perf_counter(), 0, 0, 0, 0
        process = psutil.Popen(
            list(map(str, command)), cwd=folder, env=os.environ | (env or {}), stdout=stdout, stderr=stderr
        )
        while True:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
                cpu = sum(process.cpu_times()[:2])
                for member in (process, *process.children(recursive=True)) if with_children else ():
                    largest = max(largest, (memory := member.memory_info()).rss - memory.shared)
                    if "evalsweep.workers.pool" in member.cmdline():
                        pool = max(pool, sum(member.cpu_times()[:2]))
            with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                status = process.wait(0.01 if time.perf_counter() - started < 5 and not with_children else 0.1)
                break
        seconds = time.perf_counter() - started
        stdout.seek(0)
        stderr.seek(0)
        if status:
            sys.exit(f"{command} failed:\n{stderr.read()[-3000:]}")
        return Timed(seconds, stdout.read(), peak, cpu, largest, pool)
