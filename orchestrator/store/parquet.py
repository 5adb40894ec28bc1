"""Reads and writes the store's parquet files, which never change once they have their name."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.durable import durably
from evalsweep.orchestrator.store import packs
from evalsweep.tasks.errors import InputError


def write(table: Any, path: Path) -> None:
    import pyarrow.parquet as pq

    with durably(path) as stream:
        pq.write_table(table, stream, compression="zstd", write_statistics=False, write_page_checksum=True)


def is_whole(path: Path) -> bool:
    """Tells whether the file is there and not cut short, without importing pyarrow."""
    try:
        with path.open("rb") as stream:
            stream.seek(-4, os.SEEK_END)
            return stream.read() == b"PAR1"
    except OSError:
        return False


def read(path: Path, columns: Sequence[str] | None = None) -> Any:
    with opened(path) as file:
        return file.read(columns, use_threads=False)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with packs.open_file(path) as stream, pq.ParquetFile(stream, page_checksum_verification=True) as file:
            yield file
    except (OSError, pa.ArrowException) as error:
        is_shard = path.parent.parent.name == "shards"
        remedy = "Delete it and run the sweep again" if is_shard else "Run the sweep with --force"
        raise InputError(f"{path} is missing or damaged.", f"{remedy}, or restore the file.") from error
