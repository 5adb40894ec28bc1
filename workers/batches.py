"""Carries requests to workers, and their responses back, as Arrow. The driver passes both on without decoding them.

A job's requests are numbered from 0, through its shards in their order. Commands and events name them by ranges of
those numbers, so the size of a message has little to do with the number of its requests.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Request, Response, Sampling

REQUEST = ("kind", "prompt", "continuation", "sampling", "seed", "repeat", "window")
RESPONSE = ("key", "text", "logprob", "is_greedy", "finish_reason", "tokens")


@dataclass(frozen=True, slots=True)
class Rows:
    """Names some of a shard's requests."""

    shard: str
    file: str
    """The shard lies here on the driver's machine."""
    first: int
    """The shard's first row has this number."""
    numbers: list[range]


@dataclass(frozen=True, slots=True)
class Answers:
    """Holds the responses to some of a shard's requests."""

    shard: str
    numbers: list[range]
    arrow: bytes


class Asked(NamedTuple):
    """This request of a dialogue is in no shard, and so travels whole."""

    number: int
    key: str
    request: Request


def size(ranges: Iterable[range]) -> int:
    return sum(map(len, ranges))


def read_shard(file: str) -> Any:
    """Returns a shard's requests as an Arrow buffer, in which a prompt that choices share stands once."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(file, page_checksum_verification=True, read_dictionary=["prompt"]) as shard:
            return pack(shard.read(["key", *REQUEST], use_threads=False))
    except (OSError, pa.ArrowException) as error:
        remedy = "Delete it and run the sweep again, or restore the file."
        raise InputError(f"{file} is missing or damaged.", remedy) from error


def pack(table: Any) -> Any:
    import pyarrow as pa

    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table)
    return stream.getvalue()


def unpack(buffer: Any) -> Any:
    import pyarrow as pa

    return pa.ipc.open_stream(buffer).read_all()


def numbered_requests(shard: Any, rows: Rows) -> Iterator[tuple[int, str, Request]]:
    """Yields the number, key and request of each of these rows of a shard's buffer."""
    table = unpack(shard)
    for numbers in rows.numbers:
        part = table.slice(numbers.start - rows.first, len(numbers))
        yield from zip(numbers, part["key"].to_pylist(), requests(part), strict=True)


def requests(table: Any) -> list[Request]:
    # Choices share their prompt. As one object it is held once.
    prompts: dict[str, str] = {}
    samplings: dict[str | None, Sampling | None] = {None: None}
    found = []
    columns = (table[name].to_pylist() for name in REQUEST)
    for kind, prompt, continuation, sampling, *rest in zip(*columns, strict=True):
        if sampling not in samplings:
            settings = json.loads(sampling)
            samplings[sampling] = Sampling(**settings | {"stop": tuple(settings.get("stop", ()))})
        found.append(Request(kind, prompts.setdefault(prompt, prompt), continuation, samplings[sampling], *rest))
    return found


def response_table(responses: Sequence[Response]) -> Any:
    import pyarrow as pa

    types = (pa.string(), pa.large_string(), pa.float64(), pa.bool_(), pa.string(), pa.int64())
    columns = [list(map(attrgetter(name), responses)) for name in RESPONSE]
    return pa.table(columns, schema=pa.schema(zip(RESPONSE, types, strict=True)))


def responses(table: Any) -> Iterator[Response]:
    return map(Response, *(table[name].to_pylist() for name in RESPONSE))
