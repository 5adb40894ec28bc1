"""Writes the results that a filter picks to files, or sends them to trackers."""

import functools
import io
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from evalsweep.orchestrator.durable import users_file
from evalsweep.orchestrator.exchange import inspect_logs, lm_eval_files, row_formats
from evalsweep.orchestrator.history import samples as sample_reader
from evalsweep.orchestrator.history import scores as score_reader
from evalsweep.orchestrator.history import series
from evalsweep.orchestrator.history.rows import as_table, score_rows
from evalsweep.orchestrator.history.scores import Notice
from evalsweep.orchestrator.store import new_log, queries
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.queries import Row
from evalsweep.orchestrator.sweep.trackers import Target
from evalsweep.tasks.errors import InputError

_FORMATS = ("csv", "json", "parquet", "lm-eval", "inspect")
_ROW_GROUP = 10_000
_TRACKER_SECONDS = 1800


def to_files(
    database: Database, wanted: Filter, target: Path | None, form: str | None, notice: Notice, *, samples: bool
) -> Iterator[Path]:
    if (form := form or (target.suffix.lower().removeprefix(".") if target else "csv")) not in _FORMATS:
        raise InputError(f"there is no format '{form}'.", f"Use --format with one of: {', '.join(_FORMATS)}.")
    if not target and form in ("parquet", "lm-eval", "inspect"):
        raise InputError(f"{form} cannot go to stdout.", f"Name a {'file' if form == 'parquet' else 'folder'} with -o.")
    if target and form == "lm-eval":
        yield from _as_lm_eval(database, _scores(database, wanted, notice), target, samples=samples)
        return
    if target and form == "inspect":
        yield from inspect_logs.write_all(database.folder, _scores(database, wanted, notice), target)
        return
    rows = _samples(database, wanted, notice) if samples else score_reader.public(_scores(database, wanted, notice))
    write = row_formats.write_csv if form == "csv" else row_formats.write_json
    if not target:
        write(sys.stdout, rows)
        return
    with users_file(target) as stream:
        if form == "parquet":
            _write_parquet(stream, rows, sample_reader.COLUMNS if samples else score_reader.COLUMNS)
        else:
            # Without the mark, Excel reads UTF-8 as the local code page.
            text = io.TextIOWrapper(stream, "utf-8-sig" if form == "csv" else "utf-8", "backslashreplace", newline="")
            write(text, rows)
            text.detach()
    yield target


def to_trackers(
    database: Database, wanted: Filter, targets: Sequence[str], notice: Notice
) -> tuple[int, list[InputError]]:
    """Returns how many scores there were, and each distinct failure."""
    from evalsweep.orchestrator.trackers.feeding import TrackerFeeds

    for target in targets:
        try:
            Target.parse(target)
        except ValueError as error:
            raise InputError(f"--to cannot be '{target}'.", f"{str(error)[0].upper()}{str(error)[1:]}.") from None
    rows = _scores(database, wanted, notice)
    errors: list[InputError] = []
    feeds = TrackerFeeds(targets, new_log(database.folder), errors.append)
    feeds.send(database, rows)
    feeds.finish(_TRACKER_SECONDS)
    return len(rows), list({str(error): error for error in errors}.values())


def _scores(database: Database, wanted: Filter, notice: Notice) -> list[Row]:
    if not (rows := score_rows(database, wanted, None, notice)):
        raise InputError("no scores match.", "`evalsweep scores` lists them.")
    return rows


def _samples(database: Database, wanted: Filter, notice: Notice) -> Iterable[Row]:
    rows = sample_reader.rows(database, wanted, sample_reader.SampleFilter(), notice)
    if (first := next(rows, None)) is None:
        raise InputError("no samples match.", "`evalsweep samples` lists them.")
    return itertools.chain([first], rows)


def _write_parquet(stream: BinaryIO, rows: Iterable[Row], columns: Mapping[str, type]) -> None:
    import pyarrow.parquet as pq

    rest = iter(rows)
    with pq.ParquetWriter(stream, as_table([], columns).schema, compression="zstd") as writer:
        while batch := list(itertools.islice(rest, _ROW_GROUP)):
            writer.write_table(as_table(batch, columns))


def _as_lm_eval(database: Database, rows: Sequence[Row], folder: Path, *, samples: bool) -> Iterator[Path]:
    if suite := next((row["task"] for row in rows if row.get("parts")), None):
        raise InputError(f"{suite} is a suite, which lm-eval's files cannot hold.", "Name its tasks, or use csv.")
    members = functools.partial(queries.members, database, wanted=Filter())
    for scores in series.grouped((row for row in rows if not series.is_speed(row)), series.subject).values():
        first = scores[0]
        name, at, revision = first["path"].rpartition("@")
        is_hub = at and not Path(first["path"]).is_absolute()
        arguments = {"pretrained": name, "revision": revision} if is_hub else {"pretrained": first["path"]}
        arguments |= {"dtype": first["dtype"]} if first["dtype"] else {}
        for file_rows in _split_into_files(scores):
            entries = {row["task"]: _entry(row, members(row) if row["members"] else []) for row in file_rows}
            # Only RULER's limit cannot be told from its counts.
            ruler_rows = [row for row in file_rows if row["length"]]
            limits = [row["limit"] for row in ruler_rows or file_rows if row["limit"]]
            config = {"model": first["engine"], "model_args": arguments, "limit": max(limits, default=None)}
            store = database.folder if samples else None
            yield lm_eval_files.write(folder, config, list(entries.values()), file_rows, store, is_folder=True)


def _entry(row: Row, members: Sequence[Row]) -> lm_eval_files.TaskEntry:
    if row["members"]:
        return lm_eval_files.TaskEntry(row["task"], members=list(dict.fromkeys(member["task"] for member in members)))
    # The variant stands for the definition, which the store does not hold.
    return lm_eval_files.TaskEntry(row["task"], config={"task": row["task"], "metadata": {"evalsweep": row["variant"]}})


def _split_into_files(rows: Sequence[Row]) -> list[list[Row]]:
    """Gives each further variant another file, since lm-eval's holds one result a task, but for RULER's lengths."""
    files: list[dict[str, list[Row]]] = []
    by_options = series.grouped(rows, lambda row: (row["limit"] is not None, row["options"].get("fewshot") or 0))
    for _, alike in sorted(by_options.items()):
        for result in series.grouped(alike, lambda row: row["id"]).values():
            task = result[0]["task"]
            fits = (file for file in files if all(_is_other_length(row, result[0]) for row in file.get(task, ())))
            fits = (file for file in fits if _has_one_ruler_limit([*itertools.chain(*file.values()), result[0]]))
            if (chosen := next(fits, None)) is None:
                files.append(chosen := {})
            chosen.setdefault(task, []).extend(result)
    return [[row for scores in file.values() for row in scores] for file in files]


def _has_one_ruler_limit(rows: Sequence[Row]) -> bool:
    return len({row["limit"] for row in rows if row["length"]}) <= 1


def _is_other_length(one: Row, other: Row) -> bool:
    rest = [{name: value for name, value in row["options"].items() if name != "length"} for row in (one, other)]
    return bool(one["length"] != other["length"] and rest[0] == rest[1])
