"""Keeps the columns of a user's file that its task does not ask, such as a category. They are part of no key."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.durable import durably


def path(store: Path, task_hash: str) -> Path:
    return store / "columns" / task_hash[:2] / f"{task_hash}.json"


def read(store: Path, task_hash: str) -> dict[str, list[Any]]:
    """Returns each column's values, by the numbers of the documents."""
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads(path(store, task_hash).read_bytes()))
    return {}


def write(store: Path, task_hash: str, columns: Mapping[str, Sequence[Any]]) -> None:
    if read(store, task_hash) != columns:
        with durably(path(store, task_hash)) as stream:
            stream.write(json.dumps(columns).encode())


def of_document(columns: Mapping[str, Sequence[Any]], doc_id: int, doc: Any) -> Any:
    """Returns the document with its further columns."""
    further = {name: values[doc_id] for name, values in columns.items() if doc_id < len(values)}
    return doc | {name: value for name, value in further.items() if name not in doc} if further else doc
