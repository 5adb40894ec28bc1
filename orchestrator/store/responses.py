"""Stores responses in the journal until their task has a result, and reads them from there or its sealed file."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from evalsweep.orchestrator.store import parquet
from evalsweep.orchestrator.store.database import Database, among, equal
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Response
from evalsweep.workers import batches

IN_SCOPE = f"{equal('fingerprint', 'engine_key')} AND run_id >= :since"


class Scope(NamedTuple):
    """Says whose responses and results are meant. Its fields are the parameters of `IN_SCOPE`."""

    fingerprint: str
    engine_key: str
    since: int = 0
    """This is the first run that counts. A forced run disregards the earlier ones."""


def journal(database: Database, run_id: int, answers: Iterable[tuple[Scope, batches.Answers]]) -> None:
    rows = [
        {"fingerprint": scope.fingerprint, "engine_key": scope.engine_key, "run_id": run_id}
        | {"shard": batch.shard, "responses": batch.arrow}
        for scope, batch in answers
    ]
    database.insert("journal", rows)


def drop_from_journal(database: Database, scope: Scope, shards: Sequence[str]) -> None:
    statement = f"DELETE FROM journal WHERE {IN_SCOPE} AND shard {among('shards')}"
    database.change(statement, scope._asdict() | {"shards": shards})


def trim_journal(database: Database, scope: Scope) -> None:
    """Drops the batches that are sealed as part of other shards, as when a run with another --limit has used them."""
    with database.read():
        rows = database.rows(f"SELECT id, responses FROM journal WHERE {IN_SCOPE}", scope._asdict())
        sealed_files = files(database, scope) if rows else []
    if sealed := [chunk for table in _tables(sealed_files, ["key"]) for chunk in table["key"].chunks]:
        import pyarrow as pa
        import pyarrow.compute as pc

        keys = [batches.unpack(arrow)["key"].combine_chunks() for _, arrow in rows]
        is_sealed, start, ids = pc.is_in(pa.concat_arrays(keys), pa.concat_arrays(sealed)), 0, []
        for (row, _), of_batch in zip(rows, keys, strict=True):
            if not is_sealed.slice(start, len(of_batch)).false_count:
                ids.append(row)
            start += len(of_batch)
        database.change(f"DELETE FROM journal WHERE id {among('ids')}", {"ids": ids})


def has_any(database: Database, scope: Scope) -> bool:
    queries = (f"SELECT 1 FROM {table} WHERE {IN_SCOPE}" for table in ("journal", "replies", "sealed"))
    return any(database.value(query, scope._asdict()) for query in queries)


def read_keys(database: Database, scope: Scope) -> list[Any]:
    """Returns the keys of the requests that have a response, in Arrow arrays."""
    return [chunk for table in _all_tables(database, scope, ["key"]) for chunk in table["key"].chunks]


def batches_of(database: Database, scope: Scope, shards: Sequence[str]) -> list[bytes]:
    """Returns the journal's responses to these shards, as Arrow streams."""
    query = f"SELECT responses FROM journal WHERE {IN_SCOPE} AND shard {among('shards')} ORDER BY id"
    return database.column(query, scope._asdict() | {"shards": shards})


def by_key(streams: Iterable[bytes]) -> dict[str, Response]:
    return {response.key: response for stream in streams for response in batches.responses(batches.unpack(stream))}


def read_responses(database: Database, scope: Scope, keys: set[str], shards: Sequence[str]) -> dict[str, Response]:
    """Returns a response to each of the requests with these keys, which are those of the shards."""
    import pyarrow as pa
    import pyarrow.compute as pc

    found = by_key(batches_of(database, scope, shards))
    # The rest were answered for another task, or for this one with other options.
    if missing := keys - found.keys():
        wanted = pa.array(missing, pa.string())
        for table in _all_tables(database, scope, batches.RESPONSE):
            for response in batches.responses(table.filter(pc.is_in(table["key"], wanted))):
                found.setdefault(response.key, response)
            if len(found) == len(keys):
                break
    if len(found) < len(keys):
        raise InputError(f"{len(keys) - len(found):,} of its responses are no longer in the store.", "Run again.")
    return found


def _all_tables(database: Database, scope: Scope, columns: Sequence[str]) -> Iterator[Any]:
    """Yields all the responses in the scope: the journal's in one table, and then each file's. The newest are first."""
    # One transaction, since the driver moves responses from the journal to files meanwhile.
    with database.read():
        saved = database.column(f"SELECT responses FROM journal WHERE {IN_SCOPE} ORDER BY id DESC", scope._asdict())
        sealed_files = files(database, scope)
    if saved:
        import pyarrow as pa

        yield pa.concat_tables(map(batches.unpack, saved))
    yield from _tables(sealed_files, columns)


def files(database: Database, scope: Scope) -> list[Path]:
    names = database.column(f"SELECT file FROM sealed WHERE {IN_SCOPE} ORDER BY id DESC", scope._asdict())
    return [database.folder / name for name in names]


def texts_in(paths: Iterable[Path]) -> dict[str, Response]:
    """Returns the written responses in these sealed files, of which the first file's win."""
    found: dict[str, Response] = {}
    for table in _tables(paths, batches.RESPONSE):
        found = {
            response.key: response for response in batches.responses(table.filter(table["text"].is_valid()))
        } | found
    return found


def _tables(paths: Iterable[Path], columns: Sequence[str]) -> Iterator[Any]:
    for file in paths:
        with contextlib.suppress(InputError):  # The responses of a damaged file are simply computed again.
            yield parquet.read(file, columns)
