"""Reads the rows of a CSV, TSV, JSON, JSON Lines or parquet file. Every value stays the text that was typed."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from evalsweep.tasks.errors import InputError, summarise
from evalsweep.tasks.questions.columns import count_known, without_header
from evalsweep.tasks.questions.conversations import is_conversation
from evalsweep.tasks.text_files import check_shape, check_size, read_text, too_deep

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".json", ".jsonl", ".ndjson", ".parquet")
MOST_BYTES, MOST_ROWS = 256 << 20, 1_000_000
_MOST_VALUES = 20 * MOST_ROWS
_TITLE_ROWS = 50
_SOMETHING = re.compile(r"[^\s,]")


class Row(NamedTuple):
    where: str
    cells: dict[str, Any]


def read_rows(path: Path, encoding: str | None, chosen: Mapping[str, str], notice: Callable[[str], None]) -> list[Row]:
    """Reads a file's rows. `chosen` has the columns that the user named, which help to tell the header from a title."""
    if (suffix := path.suffix.lower()) == ".parquet":
        rows = _parquet(path)
    else:
        text = read_text(path, MOST_BYTES, encoding, notice)
        rows = _json(path, text, chosen) if "json" in suffix else _delimited(path, text, chosen, notice)
    if len(taken := list(itertools.islice(rows, MOST_ROWS + 1))) > MOST_ROWS:
        raise _too_long(path)
    return taken


def _too_long(path: Path) -> InputError:
    return InputError(f"{path} has over {MOST_ROWS:,} rows, which is the limit.", "Split it.")


def _header(
    path: Path, text: str, chosen: Mapping[str, str], notice: Callable[[str], None]
) -> tuple[int, list[str], str]:
    """Returns the header's line, which is 0 if there is none, the columns' names, and the delimiter."""
    starts, headless = [], []
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text[: 1 << 20]), delimiter=delimiter, skipinitialspace=True)
        first_rows = [(reader.line_num, cells) for cells in itertools.islice(filter(any, reader), _TITLE_ROWS)]
        widest = 0
        for line, cells in first_rows:
            known, width = min(count_known(cells, chosen), 2), sum(map(bool, cells))
            # Below a line that is as wide, one known word is more likely an answer, such as A, than a header.
            starts.append((known if known == 2 or width > widest else 0, len(cells) > 1, line, cells, delimiter))
            widest = max(widest, width)
        if names := without_header([cells for _, cells in first_rows], chosen):
            headless.append((min(len(cells) for _, cells in first_rows), names, delimiter))
    if headless:
        _, names, delimiter = max(headless)
        notice(f"{path.name} is read without a header, with the columns {', '.join(names)}.")
        return 0, names, delimiter
    if not starts:
        return 0, [], ","
    *_, line, header, delimiter = min(starts, key=lambda start: (-start[0], not start[1], start[2]))
    return line, [name.strip() for name in header], delimiter


def _delimited(path: Path, text: str, chosen: Mapping[str, str], notice: Callable[[str], None]) -> Iterator[Row]:
    csv.field_size_limit(MOST_BYTES)
    line, names, delimiter = _header(path, text, chosen, notice)
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise InputError(f"{path} has two columns named '{twice}'.", "Rename one of them.")
    for number, cells in _records(path, text.split("\n", line)[line:], delimiter, line):
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{path}, line {number}, has {len(cells)} fields where the header has {len(names)}.",
                f"Put quotes around text that holds {delimiter!r}.",
            )
        if any(values := [cell.strip() for cell in cells[: len(names)]]) and values != names:
            yield Row(f"line {number}", dict(itertools.zip_longest(names, values, fillvalue="")))


def _records(path: Path, body: Sequence[str], delimiter: str, before: int) -> list[tuple[int, list[str]]]:
    # Spreadsheets put quotes around fields in tab-separated files too, but most programs write those without.
    for quote in ('"', None) if delimiter == "\t" else ('"',):
        stream = io.StringIO("".join(body))
        records = []
        first = before + 1
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=True, quotechar=quote)
        try:
            for cells in reader:
                if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                    raise csv.Error  # A lone quote has swallowed the rows after it.
                if cells:
                    records.append((first, cells))
                if len(records) > 2 * MOST_ROWS:
                    raise _too_long(path)
                first = before + reader.line_num + 1
        except csv.Error:
            continue
        return records
    raise InputError(
        f"{path}, line {first}, has a quote that does not end its field.", 'Close it, and write a quote inside as "".'
    )


def _json(path: Path, text: str, chosen: Mapping[str, str]) -> Iterator[Row]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            twice = next(name for name, value in pairs if sum(name == other for other, _ in pairs) > 1)
            raise InputError(f"{path} has an object with the key '{twice}' twice.", "Remove one of them.")
        return fields

    # JSON and JSON Lines are often saved under each other's names.
    decoder = json.JSONDecoder(
        parse_float=str, parse_int=str, parse_constant=lambda _: None, object_pairs_hook=unique, strict=False
    )
    values, end = [], 0
    try:
        while start := _SOMETHING.search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            values.append(value)
            if len(values) > MOST_ROWS:
                raise _too_long(path)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}.", "Correct it.") from None
    except RecursionError:
        raise too_deep(path) from None
    check_shape(path, values, _MOST_VALUES)
    for number, record in enumerate(_unwrapped(values[0], chosen) if len(values) == 1 else values, 1):
        record = {"messages": record} if is_conversation(record) else record
        if not isinstance(record, dict | None):
            raise InputError(f"{path}, record {number}, is not an object.", "Write each question as {...}.")
        if record:
            yield Row(f"record {number}", record)


def _unwrapped(value: Any, chosen: Mapping[str, str]) -> list[Any]:
    """Finds the records in a list, under one key of an object, by their ids, or as columns."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    parts = list(value.values())
    lists = [part for part in parts if isinstance(part, list) and part and all(isinstance(row, dict) for row in part)]
    if any(map(is_conversation, parts)) or ("question" not in chosen and any(map(_are_turns, value.items()))):
        return [value]
    if len(lists) == 1 and count_known(list(value), chosen) < 2:
        return lists[0]
    if all(isinstance(part, dict) for part in parts):
        if not all(key.isdigit() for part in parts for key in part):
            return parts
        return [{name: part.get(key) for name, part in value.items()} for key in (parts[0] if parts else ())]
    if len(parts) > 1 and all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
        return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    return [value]


def _are_turns(field: tuple[str, Any]) -> bool:
    """Tells a lone record's turns, as MT-Bench and Arena-Hard write them, from a column or a list of records."""
    name, turns = field
    is_listed = name.lower() == "turns" and isinstance(turns, list)
    return is_listed and all(isinstance(turn, str) or (isinstance(turn, dict) and "content" in turn) for turn in turns)


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_size(path, sum(group.total_byte_size for group in groups), MOST_BYTES)
            if file.metadata.num_rows > MOST_ROWS:
                raise _too_long(path)
            records = file.read(use_threads=False).to_pylist()
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} cannot be read as parquet ({summarise(error)}).", "Save it again.") from None
    check_shape(path, records, _MOST_VALUES)
    return (Row(f"row {n}", row) for n, row in enumerate(records, 1) if any(cell is not None for cell in row.values()))
