"""Runs the first release from git's history, on the libraries that are installed now."""

import io
import subprocess
import sys
import tarfile
from typing import NamedTuple

from timing import EVALSWEEP, ROOT

COMMIT = "7d9a28c"


class Version(NamedTuple):
    """Its environment has that version's scripted engine."""

    name: str
    command: tuple
    env: dict


CURRENT = Version("now", (EVALSWEEP,), {"PYTHONPATH": str(ROOT / "tests" / "support" / "plugins")})


def unpack(folder):
    package = folder / "release-code" / "evalsweep"
    parts = ("orchestrator", "tasks", "workers", "tests/plugins")
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(["git", "archive", COMMIT, *parts], cwd=ROOT))) as tar:
        tar.extractall(package, filter="data")
    (package / "__init__.py").touch()
    subprocess.run([sys.executable, "-m", "compileall", "-q", package], check=True)
    env = {"PYTHONPATH": f"{package.parent}:{package / 'tests' / 'plugins'}"}
    return Version("release", (sys.executable, "-P", "-m", "evalsweep.orchestrator"), env)
