"""Keeps the keys of our own tasks the same while their modules are edited or moved.

A task's keys cover the bytes of the modules that it names. For the modules listed here they cover a revision instead.
"""

import hashlib
from pathlib import Path

from evalsweep.tasks.keys import digest

_PACKAGE = Path(__file__).resolve().parent

REVISIONS = {"builtin/gpqa.py": 1, "builtin/maths.py": 1, "builtin/written.py": 1, "repeats.py": 1}
"""Raise a module's number when a change to it, or to what it imports, alters a prompt or a mark."""

# Revision 1 stands for the SHA-256 of the module in version 0.1, from which the stored keys were made.
_FIRST = {
    "builtin/gpqa.py": "d37db227374a8eb7dda9815956fe1c4530ab8560a87ccd947290daac6c285c3c",
    "builtin/maths.py": "e79750c7dedbcde63946080cce9fb9ab738ede244a19dacc85aaae3dfc8c8e4e",
    "builtin/written.py": "5327df7e99946e79f0dfdc3744c1a95b2176e57eac01eaaa0645ab7a6a59eb4f",
    "repeats.py": "780642e78ab1b0e8d00554c9aab4bb774bb7caa88c1379de883b8b24cd791847",
}


def revision_hash(file: Path) -> str | None:
    """Returns what stands in keys for one of the listed modules, and None for any other file."""
    for name, revision in REVISIONS.items():
        if file.resolve() == _PACKAGE / name:
            return _FIRST[name] if revision == 1 and name in _FIRST else digest([name, revision])
    return None


def file_hash(file: Path) -> str:
    return revision_hash(file) or hashlib.sha256(file.read_bytes()).hexdigest()
