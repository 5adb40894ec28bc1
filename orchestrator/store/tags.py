"""Keeps a copy of the results' tags in `tags.jsonl`, since their own files never change and a rebuild needs them."""

import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from evalsweep.orchestrator.store.database import Database, among
from evalsweep.tasks.errors import InputError

_FILE = "tags.jsonl"
_TAGGED = "SELECT record, tag FROM tags JOIN results ON results.id = result_id"


def add(database: Database, ids: Sequence[int], names: Sequence[str]) -> None:
    """Gives each of these results each of these tags."""
    if not (ids and names):
        return
    path, of_these = database.folder / _FILE, f"{_TAGGED} WHERE result_id {among('ids')}"
    rows = [{"result_id": result, "tag": name} for result in ids for name in names]
    # The database's lock also keeps other runs from writing the file.
    with database.write():
        before = set(database.rows(of_these, {"ids": ids}))
        database.insert("tags", rows, "INSERT OR IGNORE")
        # A store that has no such file yet may have tags from an earlier version.
        new = set(database.rows(of_these, {"ids": ids})) - before if path.exists() else set(database.rows(_TAGGED))
        if new:
            _append(path, sorted(new))


def restore(database: Database) -> None:
    """Gives the results in the database the tags that the file has for them."""
    ids = dict(database.rows("SELECT record, id FROM results"))
    rows = []
    with contextlib.suppress(FileNotFoundError):
        for line in (database.folder / _FILE).read_bytes().splitlines():
            with contextlib.suppress(ValueError, TypeError):  # A crash may have cut it short.
                rows += [{"result_id": ids[record], "tag": tag} for record, tag in json.loads(line) if record in ids]
    database.insert("tags", rows, "INSERT OR IGNORE")


def _append(path: Path, pairs: Sequence[tuple[str, str]]) -> None:
    try:
        with path.open("a") as stream:
            # The line begins with its break, so that it never joins one that was cut short.
            stream.write(f"\n{json.dumps(pairs)}")
            stream.flush()
            os.fsync(stream.fileno())
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.", "Free some space, then run again.") from None
