"""Writes the results that a filter picks to files, or sends them to trackers."""

import functools
import io
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from evalsweep.orchestrator.durable import users_file
from evalsweep.orchestrator.exchange import lm_eval_files, row_formats
from evalsweep.orchestrator.history import samples as sample_reader
from evalsweep.orchestrator.history import series
from evalsweep.orchestrator.history.rows import as_table
from evalsweep.orchestrator.store import new_log, queries
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.queries import Row
from evalsweep.orchestrator.sweep.trackers import Target
from evalsweep.tasks.errors import InputError

_FORMATS = ("csv", "json", "parquet", "lm-eval")
_ROW_GROUP = 10_000
_TRACKER_SECONDS = 1800


def to_files(
    database: Database, wanted: Filter, target: Path | None, form: str | None, *, samples: bool
) -> Iterator[Path]:
    if (form := form or (target.suffix.lower().removeprefix(".") if target else "csv")) not in _FORMATS:
        raise InputError(f"there is no format '{form}'.", f"Use --format with one of: {', '.join(_FORMATS)}.")
    if not target and form in ("parquet", "lm-eval"):
        raise InputError(f"{form} cannot go to stdout.", f"Name a {'file' if form == 'parquet' else 'folder'} with -o.")
    if target and form == "lm-eval":
        yield from _as_lm_eval(database, _scores(database, wanted), target, samples=samples)
        return
    rows = sample_reader.rows(database, wanted, sample_reader.Only()) if samples else None
    if rows and (first := next(rows, None)) is None:
        raise InputError("no samples match.", "`evalsweep samples` lists them.")
    every = itertools.chain([first], rows) if rows and first else queries.public(_scores(database, wanted))
    write = row_formats.write_csv if form == "csv" else row_formats.write_json
    if not target:
        write(sys.stdout, every)
        return
    with users_file(target) as stream:
        if form == "parquet":
            _write_parquet(stream, every, sample_reader.COLUMNS if samples else queries.SCORE_COLUMNS)
        else:
            # Without the mark, Excel reads UTF-8 as the local code page.
            text = io.TextIOWrapper(stream, "utf-8-sig" if form == "csv" else "utf-8", "backslashreplace", newline="")
            write(text, every)
            text.detach()
    yield target


def to_trackers(database: Database, wanted: Filter, targets: Sequence[str]) -> tuple[int, list[str]]:
    """Returns how many scores there were, and what failed."""
    from evalsweep.orchestrator.trackers.feeding import Tracking

    for target in targets:
        try:
            Target.parse(target)
        except ValueError as error:
            raise InputError(f"--to cannot be '{target}'.", f"{str(error)[0].upper()}{str(error)[1:]}.") from None
    rows, faults = _scores(database, wanted), list[str]()
    tracking = Tracking(targets, new_log(database.folder), faults.append)
    tracking.send(rows)
    tracking.finish(_TRACKER_SECONDS)
    return len(rows), list(dict.fromkeys(faults))


def _scores(database: Database, wanted: Filter) -> list[Row]:
    if not (rows := queries.scores(database, wanted)):
        raise InputError("no scores match.", "`evalsweep scores` lists them.")
    return rows


def _write_parquet(stream: BinaryIO, rows: Iterable[Row], columns: Mapping[str, type]) -> None:
    import pyarrow.parquet as pq

    rest = iter(rows)
    with pq.ParquetWriter(stream, as_table([], columns).schema, compression="zstd") as writer:
        while some := list(itertools.islice(rest, _ROW_GROUP)):
            writer.write_table(as_table(some, columns))


def _as_lm_eval(database: Database, rows: Sequence[Row], folder: Path, *, samples: bool) -> Iterator[Path]:
    members = functools.partial(queries.members, database, wanted=Filter())
    for own in series.grouped((row for row in rows if not series.is_speed(row)), series.subject).values():
        first = own[0]
        name, at, revision = first["path"].rpartition("@")
        is_hub = at and not Path(first["path"]).is_absolute()
        arguments = {"pretrained": name, "revision": revision} if is_hub else {"pretrained": first["path"]}
        arguments |= {"dtype": first["dtype"]} if first["dtype"] else {}
        for layer in _layers(own):
            entries = {row["task"]: _entry(row, members(row) if row["members"] else []) for row in layer}
            # Only RULER's limit cannot be told from its counts.
            limits = [row["limit"] for row in [row for row in layer if row["length"]] or layer if row["limit"]]
            about = {"model": first["engine"], "model_args": arguments, "limit": max(limits, default=None)}
            store = database.folder if samples else None
            yield lm_eval_files.write(folder, about, list(entries.values()), layer, store, is_folder=True)


def _entry(row: Row, members: Sequence[Row]) -> lm_eval_files.Entry:
    if row["members"]:
        return lm_eval_files.Entry(row["task"], members=list(dict.fromkeys(own["task"] for own in members)))
    # The variant stands for the definition, which the store does not hold.
    return lm_eval_files.Entry(row["task"], config={"task": row["task"], "metadata": {"evalsweep": row["variant"]}})


def _layers(rows: Sequence[Row]) -> list[list[Row]]:
    """A file of lm-eval's holds one result per task, but for RULER's lengths. So each further variant needs another."""
    layers: list[dict[str, list[Row]]] = []
    by_options = series.grouped(rows, lambda row: (row["limit"] is not None, row["options"].get("fewshot") or 0))
    for _, alike in sorted(by_options.items()):
        for result in series.grouped(alike, lambda row: row["id"]).values():
            task = result[0]["task"]
            fits = (own for own in layers if all(_is_other_length(row, result[0]) for row in own.get(task, ())))
            fits = (own for own in fits if _has_one_ruler_limit([*itertools.chain(*own.values()), result[0]]))
            if (layer := next(fits, None)) is None:
                layers.append(layer := {})
            layer.setdefault(task, []).extend(result)
    return [[row for own in layer.values() for row in own] for layer in layers]


def _has_one_ruler_limit(rows: Sequence[Row]) -> bool:
    return len({row["limit"] for row in rows if row["length"]}) <= 1


def _is_other_length(one: Row, other: Row) -> bool:
    rest = [{name: value for name, value in row["options"].items() if name != "length"} for row in (one, other)]
    return bool(one["length"] != other["length"] and rest[0] == rest[1])
