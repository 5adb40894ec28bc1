"""Remembers what is slow to work out again: file digests, what tokenizers are like, and prepared tasks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sqlalchemy import bindparam, insert, select

from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.schema import digests, memos
from evalsweep.tasks.keys import digest as key_of
from evalsweep.workers.checkpoint.files import Digest, File, digest_file, stamp

_AT_ONCE = 500
_FIND_DIGESTS = select(digests).where(digests.c.file.in_(bindparam("files", expanding=True)))


class Memory:
    def __init__(self, database: Database) -> None:
        self.database = database

    def recall(self, key: object) -> Any:
        with self.database.read() as connection:
            return connection.scalar(select(memos.c.value).where(memos.c.key == key_of(key)))

    def remember(self, key: object, value: object) -> None:
        with self.database.write() as connection:
            connection.execute(insert(memos).prefix_with("OR REPLACE"), {"key": key_of(key), "value": value})

    def known_digests(self, files: Mapping[str, File]) -> dict[str, Digest]:
        """Returns the digests of the files that have not changed since they were hashed."""
        ids = [file.id for file in files.values()]
        with self.database.read() as connection:
            stored = {
                row.file: Digest(row.sha256, (row.size, row.mtime_ns, row.ctime_ns))
                for start in range(0, len(ids), _AT_ONCE)
                for row in connection.execute(_FIND_DIGESTS, {"files": ids[start : start + _AT_ONCE]})
            }
        return {name: stored[file.id] for name, file in files.items() if _unchanged(file, stored.get(file.id))}

    def digest(self, files: Mapping[str, File]) -> dict[str, Digest]:
        """Returns every file's digest, and hashes here and now those that are not known."""
        remembered = self.known_digests(files)
        fresh = {name: digest_file(file) for name, file in files.items() if name not in remembered}
        self.remember_digests({files[name]: digest for name, digest in fresh.items()})
        return remembered | fresh

    def remember_digests(self, hashed: Mapping[File, Digest]) -> None:
        rows = [
            dict(zip(("size", "mtime_ns", "ctime_ns"), digest.stamp, strict=True), file=file.id, sha256=digest.sha256)
            for file, digest in hashed.items()
            if digest.settled or file.repo
        ]
        if rows:
            with self.database.write() as connection:
                connection.execute(insert(digests).prefix_with("OR REPLACE"), rows)


def _unchanged(file: File, digest: Digest | None) -> bool:
    try:
        # A commit on the hub never changes.
        return digest is not None and (file.repo is not None or stamp(Path(file.path)) == digest.stamp)
    except OSError:
        return False
