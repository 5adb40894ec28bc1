"""Opens a database that the user may only read, such as a teammate's, whether or not its owner is writing to it.

SQLite itself reads such a file in WAL mode only while someone else has it open, since it cannot make the two files
that go with it. Its `immutable` mode would give wrong rows if the owner began a sweep meanwhile.
"""

import contextlib
import shutil
import sqlite3
import time
from pathlib import Path

from evalsweep.orchestrator.store.mounts import Mount
from evalsweep.tasks.errors import InputError

_TRIES = 100
_WAL_HEADER = 32


def in_place(path: Path, mount: Mount, busy_seconds: float) -> sqlite3.Connection | None:
    """Returns a connection to the file itself, or None where its locks would not keep a reader safe."""
    with contextlib.suppress(OSError, sqlite3.OperationalError):
        is_wal = _start(path, 20)[18:] == b"\2\2"
        # Where the folder is writable, SQLite would make those files as ours, and so lock the owner out.
        is_shared = not mount.on_network and all(Path(f"{path}{end}").exists() for end in ("-wal", "-shm"))
        if not mount.local_locks and (is_shared or not is_wal):
            with contextlib.ExitStack() as on_failure:
                connection = sqlite3.connect(f"{path.as_uri()}?mode=ro", busy_seconds, isolation_level=None, uri=True)
                on_failure.callback(connection.close)
                connection.execute("SELECT count(*) FROM sqlite_master").fetchall()
                on_failure.pop_all()
                return connection
    return None


def snapshot(path: Path, folder: Path) -> Path:
    """Copies the database into the folder, as it was at one moment."""
    try:
        for _ in range(_TRIES):
            before = _state(path)
            shutil.copyfile(path, folder / path.name)
            for end in ("-wal", "-journal"):
                (copy := folder / f"{path.name}{end}").unlink(missing_ok=True)
                with contextlib.suppress(FileNotFoundError):
                    shutil.copyfile(f"{path}{end}", copy)
            if _state(path) == before:
                return folder / path.name
            time.sleep(0.03)
    except OSError as error:
        raise InputError(
            f"the store {path.parent} cannot be read ({error}).",
            "Ask its owner for leave to read all its files, and check the space in TMPDIR.",
        ) from None
    raise InputError(f"the store {path.parent} keeps changing while it is read.", "Try again when its sweep has ended.")


def _state(path: Path) -> tuple[int, int, bytes]:
    """A log only grows until its header changes, and SQLite takes any part of it that is whole."""
    status, header = path.stat(), b""
    with contextlib.suppress(FileNotFoundError):
        header = _start(Path(f"{path}-wal"), _WAL_HEADER)
    return status.st_size, status.st_mtime_ns, header


def _start(path: Path, size: int) -> bytes:
    with path.open("rb") as stream:
        return stream.read(size)
