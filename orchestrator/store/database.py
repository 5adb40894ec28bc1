"""Opens `results.db`, brings it to the current schema, and hands out transactions."""

import contextlib
import functools
import os
import sqlite3
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalsweep.orchestrator.store import REVISION, read_only
from evalsweep.orchestrator.store.mounts import Presence, mount_of
from evalsweep.tasks.errors import InputError

if TYPE_CHECKING:
    from sqlalchemy import Connection, Engine

_BUSY_SECONDS = 120
_OLDEST_SQLITE = (3, 32)
_OUR_FAULTS = (sqlite3.IntegrityError, sqlite3.ProgrammingError)


class Damaged(InputError):
    """The database file is not one that SQLite can read."""


def check_sqlite() -> str:
    """Returns the version of the SQLite that Python uses, or raises if it is too old for our SQL."""
    version = ".".join(map(str, sqlite3.sqlite_version_info))
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        raise InputError(
            f"this Python has SQLite {version}, and a store needs {'.'.join(map(str, _OLDEST_SQLITE))} or newer.",
            "Install evalsweep in a Python that brings its own SQLite, such as one from uv or conda.",
        )
    return version


class Database:
    """One thread may use it. `rows` avoids SQLAlchemy, whose import takes longer than a query of a large store."""

    def __init__(self, folder: Path, *, create: bool = False) -> None:
        check_sqlite()
        self.folder = folder
        self._path = folder / "results.db"
        try:
            if create:
                folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"the store {folder} cannot be made: {error.strerror}.", "Name another with --store."
            ) from None
        self.mount = mount_of(folder)
        self.is_read_only = self._path.exists() and not all(os.access(path, os.W_OK) for path in (folder, self._path))
        self._copy: tempfile.TemporaryDirectory[str] | None = None
        self._presence = Presence(folder, self.mount) if self.mount.local_locks and not self.is_read_only else None
        try:
            if self.is_read_only:
                if create:
                    self.check_writable()
                self._open_read_only()
                return
            # WAL lets queries run beside a sweep, but needs memory shared by all who open the file. It is turned on
            # only in a new store, since the server of a network filesystem takes its own disk for a local one.
            if self.mount.on_network and not self._set_journal("delete"):
                raise InputError(
                    f"the store {folder} is in use in WAL mode.", "End the runs that use it, and try again."
                )
            if (revision := self._revision()) != REVISION:
                self._migrate()
            if revision is None and not self.mount.on_network:
                self._set_journal("wal")
        except BaseException:
            self.close()
            raise

    @staticmethod
    def exists(folder: Path) -> bool:
        try:
            return (folder / "results.db").exists()
        except PermissionError:
            raise InputError(f"the store {folder} may not be read.", "Ask its owner for leave to read it.") from None

    def check_writable(self) -> None:
        if self.is_read_only:
            raise InputError(
                f"the store {self.folder} may only be read.",
                f"Name your own with --store. `evalsweep import {self.folder}` brings these results into it.",
            )

    def read(self) -> contextlib.AbstractContextManager["Connection"]:
        return self._transaction("BEGIN")

    def write(self) -> contextlib.AbstractContextManager["Connection"]:
        self.check_writable()
        # A transaction that began by reading cannot wait for the write lock: it fails at once.
        return self._transaction("BEGIN IMMEDIATE")

    def rows(self, sql: str, parameters: Mapping[str, Any] | None = None) -> list[Any]:
        with self._explained():
            return self.sqlite.execute(sql, parameters or {}).fetchall()

    def close(self) -> None:
        if "sqlite" in vars(self):
            self.sqlite.close()
        if self._presence:
            self._presence.close()
        if self._copy:
            self._copy.cleanup()

    def journal_mode(self) -> str:
        return str(self.rows("PRAGMA journal_mode")[0][0])

    def compact(self) -> None:
        self.rows("VACUUM")

    @functools.cached_property
    def sqlite(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self._path, timeout=_BUSY_SECONDS, isolation_level=None)
        connection.execute("PRAGMA foreign_keys = ON")
        return connection

    @functools.cached_property
    def _engine(self) -> "Engine":
        from sqlalchemy import create_engine
        from sqlalchemy.pool import StaticPool

        return create_engine("sqlite://", creator=lambda: self.sqlite, poolclass=StaticPool)

    @contextlib.contextmanager
    def _transaction(self, begin: str) -> Iterator["Connection"]:
        with self._explained(), self._engine.begin() as connection:
            connection.exec_driver_sql(begin)
            yield connection

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            fault = getattr(error, "orig", error)
            if not isinstance(fault, sqlite3.DatabaseError) or isinstance(fault, _OUR_FAULTS):
                raise
            cause = f"the store {self._path} cannot be used: {fault}."
            if getattr(fault, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
                raise Damaged(cause, "Restore it with `evalsweep doctor --rebuild`, or use another --store.") from error
            raise InputError(cause, "Check the disk's space and the file's permissions, then run again.") from error

    def _open_read_only(self) -> None:
        """Reads the file where it lies if that is safe, and otherwise a copy, which can also be migrated."""
        with self._explained():
            if connection := read_only.in_place(self._path, self.mount, _BUSY_SECONDS):
                vars(self)["sqlite"] = connection
                if self._revision() == REVISION:
                    return
                connection.close()
            self._copy = tempfile.TemporaryDirectory(prefix="evalsweep-")
            copy = read_only.snapshot(self._path, Path(self._copy.name))
            vars(self)["sqlite"] = sqlite3.connect(copy, isolation_level=None)
        if self._revision() != REVISION:
            self._migrate()

    def _revision(self) -> str | None:
        """Reads the schema's revision without alembic, whose import would slow every command."""
        if not self.rows("SELECT 1 FROM sqlite_master WHERE name = 'alembic_version'"):
            return None
        return next((revision for (revision,) in self.rows("SELECT version_num FROM alembic_version")), None)

    def _migrate(self) -> None:
        from evalsweep.orchestrator.store import migrations

        with self._transaction("BEGIN IMMEDIATE") as connection:
            revision = self._revision()
            if revision is None and self.rows("SELECT 1 FROM sqlite_master"):
                raise InputError(f"{self._path} is not an evalsweep store.", "Name another folder with --store.")
            if revision is not None and revision > REVISION:
                raise InputError(f"the store {self.folder} was written by a newer evalsweep.", "Upgrade evalsweep.")
            migrations.upgrade(connection)

    def _set_journal(self, mode: str) -> bool:
        """Tries for a while to set the mode, since SQLite does not wait for the lock that this takes."""
        for _ in range(50):
            if self.journal_mode() == mode:
                return True
            with contextlib.suppress(InputError):
                self.rows(f"PRAGMA journal_mode = {mode}")
                continue
            time.sleep(0.1)
        return False
