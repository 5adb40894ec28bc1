"""Keeps the work queue: a task's frozen samples as parquet files, a row per request, named by their content."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.store import parquet
from evalsweep.tasks.keys import canonical
from evalsweep.tasks.samples import Sample
from evalsweep.workers import batches

SHARD_BYTES = 8 << 20

_TEXT = ("key", "doc", "target", "kind", "prompt", "continuation", "sampling")
_COLUMNS = ("key", "doc_id", "doc", "target", "tokens", *batches.REQUEST)


def path(store: Path, shard: str) -> Path:
    return store / "shards" / shard[:2] / f"{shard}.parquet"


def write(store: Path, samples: Iterable[tuple[Sample, Sequence[str], Sequence[int]]]) -> list[str]:
    """Takes each sample with the keys and the tokens of its requests. A sample is never split between shards."""
    shards = []
    rows: list[tuple[Any, ...]] = []
    size = 0
    for sample, keys, tokens in samples:
        weight = len(sample.doc) + sum(len(request.prompt) + len(request.continuation) for request in sample.requests)
        if rows and size + weight > SHARD_BYTES:
            shards.append(_write(store, rows))
            rows, size = [], 0
        size += weight
        for place, (request, key, count) in enumerate(zip(sample.requests, keys, tokens, strict=True)):
            frozen = (None, None) if place else (sample.doc, sample.target)
            sampling = json.dumps(request.sampling.changed()) if request.sampling else None
            fields = (request.kind, request.prompt, request.continuation, sampling, request.seed, request.repeat)
            rows.append((key, sample.doc_id, *frozen, count, *fields, request.window))
    return [*shards, _write(store, rows)]


def _write(store: Path, rows: list[tuple[Any, ...]]) -> str:
    import pyarrow as pa

    # A request's key stands for all of its fields.
    name = hashlib.sha256(canonical([row[:5] for row in rows])).hexdigest()[:32]
    schema = pa.schema([(column, pa.string() if column in _TEXT else pa.int64()) for column in _COLUMNS])
    parquet.write(pa.table([list(column) for column in zip(*rows, strict=True)], schema=schema), path(store, name))
    return name


def read_index(store: Path, shard: str) -> Any:
    """Returns an Arrow table of each request's key, sample and tokens, without its text."""
    return parquet.read(path(store, shard), ("key", "doc_id", "tokens"))


def read_docs(store: Path, shard: str) -> list[str]:
    """Returns each sample's frozen document."""
    docs: list[str] = parquet.read(path(store, shard), ["doc"])["doc"].drop_null().to_pylist()
    return docs


def read_samples(store: Path, shard: str) -> Iterator[tuple[Sample, list[str]]]:
    """Yields each sample, with the keys of its requests."""
    return _samples(parquet.read(path(store, shard)))


def count_samples(store: Path, shard: str) -> int:
    targets = parquet.read(path(store, shard), ["target"])["target"]
    return int(len(targets) - targets.null_count)


def read_some(store: Path, names: Sequence[str], places: Sequence[int]) -> Iterator[tuple[Sample, list[str]]]:
    """Yields only the samples at these places of a task, in the task's order."""
    import pyarrow as pa
    import pyarrow.compute as pc

    wanted, first = pa.array(places, pa.int64()), 0
    for shard in names:
        if not len(wanted) or first > max(places):
            return
        # Only a sample's first row has its target.
        begins = parquet.read(path(store, shard), ["target"])["target"].is_valid().cast(pa.int64())
        numbers = pc.cumulative_sum(begins, start=first - 1)
        first = numbers[-1].as_py() + 1
        if pc.any(is_wanted := pc.is_in(numbers, wanted)).as_py():
            yield from _samples(parquet.read(path(store, shard)).filter(is_wanted))


def _samples(table: Any) -> Iterator[tuple[Sample, list[str]]]:
    columns = (table[name].to_pylist() for name in ("doc_id", "doc", "target", "key"))
    rows = zip(*columns, batches.requests(table), strict=True)
    for doc_id, group in itertools.groupby(rows, key=lambda row: row[0]):
        _, docs, targets, keys, requests = zip(*group, strict=True)
        yield Sample(doc_id, docs[0], targets[0], requests), list(keys)
