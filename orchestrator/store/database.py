"""Opens `results.db`, brings it to the current schema, and hands out transactions."""

import contextlib
import functools
import json
import os
import sqlite3
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from evalsweep.orchestrator.store import REVISION, read_only
from evalsweep.orchestrator.store.mounts import Presence, mount_of
from evalsweep.tasks.errors import InputError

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


def among(parameter: str) -> str:
    """Returns the SQL for "is one of this list". A placeholder for each value would meet SQLite's limit on those."""
    return f"IN (SELECT value FROM json_each(:{parameter}))"


def equal(*columns: str) -> str:
    """Returns the SQL for "each of these columns equals the parameter of its name"."""
    return " AND ".join(f"{column} = :{column}" for column in columns)


def _bound(parameters: Mapping[str, Any] | None) -> dict[str, Any]:
    """Turns lists and dictionaries into JSON."""
    return {
        name: json.dumps(value) if isinstance(value, list | tuple | dict) else value
        for name, value in (parameters or {}).items()
    }


class Database:
    """One thread may use it. It takes plain SQL, since importing SQLAlchemy takes longer than a query of a large store.

    Outside `read` and `write`, each statement is a transaction of its own.
    """

    def __init__(self, folder: Path, *, create: bool = False, untouched: bool = False) -> None:
        """An `untouched` store is only read, and so keeps the format that its owner's release can open."""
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
        may_write = not untouched and all(os.access(path, os.W_OK) for path in (folder, self._path))
        self.is_read_only = self._path.exists() and not may_write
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
                if revision and revision < REVISION and self._is_left_to_older_run(create=create):
                    return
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

    def read(self) -> contextlib.AbstractContextManager[None]:
        return self._transaction("BEGIN")

    def write(self) -> contextlib.AbstractContextManager[None]:
        self.check_writable()
        # A transaction that began by reading cannot wait for the write lock: it fails at once.
        return self._transaction("BEGIN IMMEDIATE")

    def rows(self, sql: str, parameters: Mapping[str, Any] | None = None) -> list[Any]:
        with self._explained():
            return self.sqlite.execute(sql, _bound(parameters)).fetchall()

    def column(self, sql: str, parameters: Mapping[str, Any] | None = None) -> list[Any]:
        return [value for (value,) in self.rows(sql, parameters)]

    def value(self, sql: str, parameters: Mapping[str, Any] | None = None) -> Any:
        """Returns the first row's value, or None if there is no row."""
        return next(iter(self.column(f"{sql} LIMIT 1", parameters)), None)

    def objects(
        self, sql: str, parameters: Mapping[str, Any] | None = None, from_json: Collection[str] = ()
    ) -> list[Any]:
        """Returns rows that have their columns as attributes."""
        with self._explained():
            cursor = self.sqlite.execute(sql, _bound(parameters))
            names = [name for name, *_ in cursor.description]
            rows = [dict(zip(names, row, strict=True)) for row in cursor]
        return [SimpleNamespace(**row | {name: json.loads(row[name]) for name in from_json}) for row in rows]

    def change(self, sql: str, parameters: Mapping[str, Any] | None = None) -> None:
        with self.write():
            self.sqlite.execute(sql, _bound(parameters))

    def insert(self, table: str, rows: Sequence[Mapping[str, Any]], verb: str = "INSERT") -> int:
        """Inserts rows that have the same columns, and returns the id of the last."""
        if not rows:
            return 0
        columns, values = ", ".join(f'"{name}"' for name in rows[0]), ", ".join(f":{name}" for name in rows[0])
        with self.write():
            self.sqlite.executemany(f"{verb} INTO {table} ({columns}) VALUES ({values})", map(_bound, rows))
            return int(self.value("SELECT last_insert_rowid()"))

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

    @contextlib.contextmanager
    def _transaction(self, begin: str) -> Iterator[None]:
        if self.sqlite.in_transaction:
            yield
            return
        with self._explained(), self.sqlite:
            self.sqlite.execute(begin)
            yield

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

    def _is_left_to_older_run(self, *, create: bool) -> bool:
        """A migration would end the sweep of an older release. While one lives, the store is only read, from a copy."""
        from evalsweep.orchestrator.store import runs

        if not (living := runs.living(self)):
            return False
        if create:
            raise InputError(
                f"run {min(living)} of an older evalsweep is using the store {self.folder}.",
                "End it or wait for it. Then run again, which upgrades the store and resumes its work.",
            )
        vars(self).pop("sqlite").close()
        self.is_read_only = True
        self._open_read_only()
        return True

    def _revision(self) -> str | None:
        """Reads the schema's revision without alembic, whose import would slow every command."""
        if not self.rows("SELECT 1 FROM sqlite_master WHERE name = 'alembic_version'"):
            return None
        return next((revision for (revision,) in self.rows("SELECT version_num FROM alembic_version")), None)

    def _migrate(self) -> None:
        from evalsweep.orchestrator.store import migrations

        with self._explained(), migrations.transaction(self.sqlite) as connection:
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
