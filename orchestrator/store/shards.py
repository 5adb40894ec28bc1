"""Keeps the work queue: a task's frozen samples as parquet files, a row per request, named by their content."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.store import parquet
from evalsweep.tasks.keys import canonical
from evalsweep.tasks.requests import Request, Sampling
from evalsweep.tasks.samples import Sample

SHARD_BYTES = 8 << 20

_REQUEST = ("kind", "prompt", "continuation", "sampling", "seed", "repeat", "window")
_TEXT = ("key", "doc", "target", "kind", "prompt", "continuation", "sampling")
_COLUMNS = ("key", "doc_id", "doc", "target", "tokens", *_REQUEST)


def path(store: Path, shard: str) -> Path:
    return store / "shards" / shard[:2] / f"{shard}.parquet"


def write(store: Path, samples: Iterable[tuple[Sample, Sequence[int]]]) -> list[str]:
    """Takes each sample with the tokens of its requests. A sample is never split between shards."""
    shards = []
    rows: list[tuple[Any, ...]] = []
    size = 0
    for sample, tokens in samples:
        weight = len(sample.doc) + sum(len(request.prompt) + len(request.continuation) for request in sample.requests)
        if rows and size + weight > SHARD_BYTES:
            shards.append(_write(store, rows))
            rows, size = [], 0
        size += weight
        for place, (request, count) in enumerate(zip(sample.requests, tokens, strict=True)):
            frozen = (None, None) if place else (sample.doc, sample.target)
            sampling = json.dumps(request.sampling.changed()) if request.sampling else None
            fields = (request.kind, request.prompt, request.continuation, sampling, request.seed, request.repeat)
            rows.append((request.key(), sample.doc_id, *frozen, count, *fields, request.window))
    return [*shards, _write(store, rows)]


def _write(store: Path, rows: list[tuple[Any, ...]]) -> str:
    import pyarrow as pa

    # A request's key stands for all of its fields.
    name = hashlib.sha256(canonical([row[:5] for row in rows])).hexdigest()[:32]
    schema = pa.schema([(column, pa.string() if column in _TEXT else pa.int64()) for column in _COLUMNS])
    parquet.write(pa.table([list(column) for column in zip(*rows, strict=True)], schema=schema), path(store, name))
    return name


def read_index(store: Path, shard: str) -> Iterator[tuple[str, int, int]]:
    """Returns each request's key, sample and tokens, without its text."""
    table = parquet.read(path(store, shard), ("key", "doc_id", "tokens"))
    return zip(*(column.to_pylist() for column in table.columns), strict=True)


def read_requests(store: Path, shard: str) -> list[Request]:
    return _requests(parquet.read(path(store, shard), _REQUEST))


def read_docs(store: Path, shard: str) -> list[str]:
    """Returns each sample's frozen document."""
    docs: list[str] = parquet.read(path(store, shard), ["doc"])["doc"].drop_null().to_pylist()
    return docs


def read_samples(store: Path, shard: str) -> Iterator[tuple[Sample, list[str]]]:
    """Yields each sample, with the keys of its requests."""
    table = parquet.read(path(store, shard))
    rows = zip(*(table[name].to_pylist() for name in ("doc_id", "doc", "target", "key")), _requests(table), strict=True)
    for doc_id, group in itertools.groupby(rows, key=lambda row: row[0]):
        _, docs, targets, keys, requests = zip(*group, strict=True)
        yield Sample(doc_id, docs[0], targets[0], requests), list(keys)


def _requests(table: Any) -> list[Request]:
    # Choices share their prompt. As one object it is held, and pickled, once.
    prompts: dict[str, str] = {}
    samplings: dict[str | None, Sampling | None] = {None: None}
    requests = []
    columns = (table[name].to_pylist() for name in _REQUEST)
    for kind, prompt, continuation, sampling, *rest in zip(*columns, strict=True):
        if sampling not in samplings:
            settings = json.loads(sampling)
            samplings[sampling] = Sampling(**settings | {"stop": tuple(settings.get("stop", ()))})
        requests.append(Request(kind, prompts.setdefault(prompt, prompt), continuation, samplings[sampling], *rest))
    return requests
