"""A result's file: its responses and its per-sample scores, one row per request, in the order of its shards."""

import json
from collections.abc import Iterator, Mapping, Sequence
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
    """The record goes into the footer, so that the file explains itself without the database."""
    import pyarrow as pa

    types = (pa.string(), pa.large_string(), pa.float64(), pa.bool_(), pa.string(), pa.int64(), pa.large_string())
    schema = pa.schema(zip((*_RESPONSE, "marks"), types, strict=True), metadata={FOOTER: record.as_json()})
    every = [response for own in responses for response in own]
    columns = [list(map(attrgetter(name), every)) for name in _RESPONSE]
    first = [[json.dumps(mark), *[None] * (len(own) - 1)] for own, mark in zip(responses, marks, strict=True)]
    parquet.write(pa.table([*columns, [cell for own in first for cell in own]], schema=schema), store / record.name)


def read_keys(path: Path) -> list[str]:
    keys: list[str] = parquet.read(path, ["key"])["key"].to_pylist()
    return keys


def read_lengths(path: Path) -> list[int]:
    lengths: list[int] = parquet.read(path, ["tokens"])["tokens"].to_pylist()
    return lengths


def read_responses(path: Path) -> Iterator[Response]:
    return map(Response, *(column.to_pylist() for column in parquet.read(path, _RESPONSE).columns))


def read_marks(path: Path) -> Iterator[dict[str, Any]]:
    """One per sample."""
    return map(json.loads, parquet.read(path, ["marks"])["marks"].drop_null().to_pylist())
