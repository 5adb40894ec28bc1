"""Reads and writes a result's file: its responses and per-sample scores, a row per request, in its shards' order."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.store import parquet
from evalsweep.orchestrator.store.records import FOOTER, Record
from evalsweep.tasks.requests import Response

_RESPONSE = ("key", "text", "logprob", "is_greedy", "finish_reason", "tokens")


def write(
    store: Path, record: Record, responses: Sequence[Sequence[Response]], marks: Sequence[Mapping[str, Any]]
) -> None:
    """Writes the file with the record in its footer, so that it explains itself without the database."""
    import pyarrow as pa

    types = (pa.string(), pa.large_string(), pa.float64(), pa.bool_(), pa.string(), pa.int64(), pa.large_string())
    schema = pa.schema(zip((*_RESPONSE, "marks"), types, strict=True), metadata={FOOTER: record.as_json()})
    rows = [response for sample in responses for response in sample]
    columns = [list(map(attrgetter(name), rows)) for name in _RESPONSE]
    # A sample's marks stand in its first row.
    cells = [[json.dumps(mark), *[None] * (len(sample) - 1)] for sample, mark in zip(responses, marks, strict=True)]
    parquet.write(pa.table([*columns, list(chain.from_iterable(cells))], schema=schema), store / record.name)


def read_keys(path: Path) -> list[str]:
    keys: list[str] = parquet.read(path, ["key"])["key"].to_pylist()
    return keys


def read_lengths(path: Path) -> list[int]:
    lengths: list[int] = parquet.read(path, ["tokens"])["tokens"].to_pylist()
    return lengths


def read_responses(path: Path) -> Iterator[Response]:
    return map(Response, *(column.to_pylist() for column in parquet.read(path, _RESPONSE).columns))


def read_marks(path: Path) -> Iterator[dict[str, Any]]:
    """Returns each sample's marks."""
    return map(json.loads, parquet.read(path, ["marks"])["marks"].drop_null().to_pylist())
