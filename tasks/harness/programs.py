"""Runs programs that a model wrote, each in a process of its own with limits. That is no sandbox."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from evalsweep.tasks.repeats import pass_at

CPU_SECONDS, WALL_SECONDS, MEMORY_BYTES, FILE_BYTES = 3, 10, 2 << 30, 64 << 20
_AT_ONCE = 4
# A program that exits early, even with status 0, has not passed. So its end is shown by a word that it does not know.
_RUNNER = f"""
import os, resource, signal, sys
for kind, most in (("CPU", {CPU_SECONDS}), ("AS", {MEMORY_BYTES}), ("FSIZE", {FILE_BYTES}), ("CORE", 0)):
    resource.setrlimit(getattr(resource, "RLIMIT_" + kind), (most, most))
signal.alarm({WALL_SECONDS})
word, source = sys.stdin.readline(), sys.stdin.read()
report = os.open("passed", os.O_WRONLY | os.O_CREAT)
exec(source, {{}})
os.write(report, word.encode())
os._exit(0)
"""


def passes(source: str) -> bool:
    """Tells whether the program runs to its end within the limits. It sees none of our environment's variables."""
    word = f"{secrets.token_hex(8)}\n".encode()
    with tempfile.TemporaryDirectory(prefix="evalsweep-", ignore_cleanup_errors=True) as folder:
        env = {"HOME": folder, "TMPDIR": folder, "OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}
        env |= {name: os.environ[name] for name in os.environ.keys() & {"LD_LIBRARY_PATH"}}
        quiet = subprocess.DEVNULL
        command = [sys.executable, "-s", "-P", "-c", _RUNNER]
        with subprocess.Popen(
            command, cwd=folder, env=env, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
        ) as process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(word + source.encode(errors="replace"), WALL_SECONDS)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        try:
            return Path(folder, "passed").read_bytes() == word
        except OSError:
            return False


class CodeEval:
    """Has the interface of the hub's `code_eval` metric, which would be downloaded, and sets no limit on memory."""

    def __init__(self) -> None:
        # Otherwise every program would fail, and the score would be a plausible 0.
        if not passes("assert 1 + 1 == 2"):
            raise RuntimeError("no program can be run here within the limits on time and memory")

    def compute(
        self, references: Sequence[str], predictions: Sequence[Sequence[str]], k: Sequence[int] = (1,), **_: Any
    ) -> tuple[dict[str, float], list[list[bool]]]:
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            passed = [
                list(pool.map(passes, [f"{candidate}\n{test}" for candidate in candidates]))
                for test, candidates in zip(references, predictions, strict=True)
            ]
        possible = [size for size in k if size <= min(map(len, passed))]
        return {f"pass@{size}": sum(pass_at(size, row) for row in passed) / len(passed) for size in possible}, passed


def replace_code_eval() -> None:
    """Has `evaluate` load our `CodeEval`. It cannot be undone, so fork first."""
    import evaluate

    load = evaluate.load
    evaluate.load = lambda path, *rest, **more: CodeEval() if path == "code_eval" else load(path, *rest, **more)
