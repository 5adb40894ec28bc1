"""Remembers what is slow to work out again: file digests, what tokenizers are like, and prepared tasks."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.store.database import Database, among
from evalsweep.tasks.keys import digest as key_of
from evalsweep.workers.checkpoint.files import Digest, File, cache_keys, digest_file, fetch, stamp
from evalsweep.workers.storage import cache


class Memory:
    def __init__(self, database: Database) -> None:
        self.database = database

    def recall(self, key: object) -> Any:
        text = self.database.value("SELECT CAST(value AS TEXT) FROM memos WHERE key = :key", {"key": key_of(key)})
        return None if text is None else json.loads(text)

    def remember(self, key: object, value: object) -> None:
        self.database.insert("memos", [{"key": key_of(key), "value": json.dumps(value)}], "REPLACE")

    def known_digests(self, files: Mapping[str, File]) -> dict[str, Digest]:
        """Returns the digests of the files that have not changed since they were hashed."""
        query = f"SELECT file, sha256, size, mtime_ns, ctime_ns FROM digests WHERE file {among('ids')}"
        rows = self.database.rows(query, {"ids": [file.id for file in files.values()]})
        stored = {row[0]: Digest(row[1], row[2:]) for row in rows}
        return {name: stored[file.id] for name, file in files.items() if _unchanged(file, stored.get(file.id))}

    def digest(self, files: Mapping[str, File]) -> dict[str, Digest]:
        """Returns every file's digest, and hashes here and now those that are not known."""
        remembered = self.known_digests(files)
        unknown = {name: file for name, file in files.items() if name not in remembered}
        with cache.holding(cache_keys(unknown.values())):
            fetch(unknown.values())
            fresh = {name: digest_file(file) for name, file in unknown.items()}
        self.remember_digests({files[name]: digest for name, digest in fresh.items()})
        return remembered | fresh

    def remember_digests(self, hashed: Mapping[File, Digest]) -> None:
        rows = [
            dict(zip(("size", "mtime_ns", "ctime_ns"), digest.stamp, strict=True), file=file.id, sha256=digest.sha256)
            for file, digest in hashed.items()
            if digest.settled or file.repo
        ]
        self.database.insert("digests", rows, "REPLACE")


def _unchanged(file: File, digest: Digest | None) -> bool:
    try:
        # A commit on the hub never changes, and neither does an object's version.
        return digest is not None and (file.repo is not None or stamp(Path(file.path)) == digest.stamp)
    except OSError:
        return False
