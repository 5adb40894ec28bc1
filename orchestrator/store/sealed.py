"""Reads and writes a result's file: its responses and per-sample scores, a row per request, in its shards' order."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.store import parquet
from evalsweep.orchestrator.store.records import FOOTER, Record
from evalsweep.tasks.requests import Response
from evalsweep.workers import batches

_DIALOGUE = "dialogue"


def write(
    store: Path,
    record: Record,
    responses: Sequence[Sequence[Response]],
    marks: Sequence[Mapping[str, Any]],
    dialogues: Sequence[Mapping[str, Any]] | None = None,
) -> None:
    """Writes the file with the record in its footer, so that it explains itself without the database."""
    import pyarrow as pa

    table = batches.response_table([response for sample in responses for response in sample])
    for name, values in {"marks": marks, _DIALOGUE: dialogues}.items():
        if values is not None:
            # What is said of a sample stands in its first row.
            pairs = zip(responses, values, strict=True)
            cells = [[json.dumps(value), *[None] * (len(sample) - 1)] for sample, value in pairs]
            table = table.append_column(name, pa.array(chain.from_iterable(cells), pa.large_string()))
    parquet.write(table.replace_schema_metadata({FOOTER: record.as_json()}), store / record.name)


def is_dialogue(path: Path) -> bool:
    with parquet.opened(path) as file:
        return _DIALOGUE in file.schema_arrow.names


def read_dialogues(path: Path) -> Iterator[tuple[dict[str, Any], list[Response]]]:
    """Yields the record of each sample of a dialogue, with the model's responses, whose number only this file knows."""
    table = parquet.read(path, [*batches.RESPONSE, _DIALOGUE])
    responses = batches.responses(table)
    for text in table[_DIALOGUE].drop_null().to_pylist():
        record = json.loads(text)
        yield record, list(islice(responses, max(1, len(record["turns"]))))[: len(record["turns"])]


def read_lengths(path: Path) -> list[int]:
    lengths: list[int] = parquet.read(path, ["tokens"])["tokens"].to_pylist()
    return lengths


def read_logprobs(path: Path) -> list[Any]:
    """Returns each response's log-likelihood, or None for one that is a text."""
    return list(parquet.read(path, ["logprob"])["logprob"].to_pylist())


def read_responses(path: Path) -> Iterator[Response]:
    return batches.responses(parquet.read(path, batches.RESPONSE))


def read_marks(path: Path) -> Iterator[dict[str, Any]]:
    """Returns each sample's marks."""
    return map(json.loads, parquet.read(path, ["marks"])["marks"].drop_null().to_pylist())
