"""Defines `Store`, through which Python programs read results."""

import os
import warnings
from typing import Any

from evalsweep.orchestrator.history import axes, best, changes, compare, noise, samples, scores, sql
from evalsweep.orchestrator.history.along import COLUMNS as ALONG_COLUMNS
from evalsweep.orchestrator.history.along import compare_runs
from evalsweep.orchestrator.history.rows import (
    as_table,
    make_filter,
    missing_store,
    open_store,
    read_if_present,
    run_rows,
    score_rows,
)
from evalsweep.orchestrator.store import runs, store_folder


class Store:
    """Reads a store. Each method returns a `pyarrow.Table`, with nested fields as JSON text.

    The filters are those of the commands: `model`, `checkpoint`, `task`, `metric`, `filter`, `engine`, `variant` and
    `tag`, each a name, a glob or a list of them; and `steps`, `since`, `until`, `superseded` and
    `tokens_per_step`.
    Notices come as warnings, and so does a path that holds no store yet.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = store_folder(path)
        if error := missing_store(path):
            _warn([f"{error.on_one_line()} It reads as empty until a run makes a store there."])

    def scores(self, *, by: str | None = None, **filters: Any) -> Any:
        """Returns the rows of `evalsweep scores`."""
        wanted, notices = make_filter(**filters), list[str]()
        rows = list(read_if_present(self.path, lambda database: score_rows(database, wanted, by, notices.append)))
        _warn(notices)
        return as_table(rows, scores.COLUMNS | ({} if by is None else {"category": str}))

    def samples(self, *, wrong: bool = False, cut: bool = False, flipped: bool = False, **filters: Any) -> Any:
        """Returns the rows of `evalsweep samples`."""
        wanted = make_filter(**filters)
        only = samples.SampleFilter(wrong, cut, flipped)
        rows = read_if_present(self.path, lambda database: samples.rows(database, wanted, only))
        return as_table(list(rows), samples.COLUMNS)

    def compare(
        self,
        a: str,
        b: str | None = None,
        *,
        against: str | None = None,
        alpha: float = 0.05,
        margin: float = 0,
        along: str | None = None,
        **filters: Any,
    ) -> Any:
        """Returns the rows of `evalsweep compare`."""
        wanted = make_filter(**filters)
        with open_store(self.path) as database:
            if along is not None:
                of_runs = compare_runs(database, a, b, against, axes.named(along), wanted, alpha=alpha, margin=margin)
                _warn(of_runs.notices)
                return as_table(of_runs.rows, ALONG_COLUMNS)
            comparison = compare.compare(database, a, b, against, wanted, alpha=alpha, margin=margin)
        _warn(comparison.notices)
        return as_table(comparison.rows, compare.COLUMNS)

    def best(self, *, alpha: float = 0.05, **filters: Any) -> Any:
        """Returns the rows of `evalsweep best`."""
        with open_store(self.path) as database:
            ranking = best.rank(database, make_filter(**filters), alpha)
        _warn(ranking.notices)
        return as_table(ranking.rows, best.COLUMNS)

    def changes(self, *, alpha: float = 0.05, **filters: Any) -> Any:
        """Returns the rows of `evalsweep changes`."""
        with open_store(self.path) as database:
            found = changes.find(database, make_filter(**filters), alpha)
        _warn(found.notices)
        return as_table(found.rows, compare.COLUMNS)

    def noise(self, *, alpha: float = 0.05, **filters: Any) -> Any:
        """Returns the rows of `evalsweep noise`."""
        notices: list[str] = []
        with open_store(self.path) as database:
            rows = noise.measure(database, make_filter(**filters), alpha, notices.append)
        _warn(notices)
        return as_table(rows, noise.COLUMNS)

    def runs(self) -> Any:
        """Returns the rows of `evalsweep status`, newest first."""
        return as_table(run_rows(self.path), runs.RUN_COLUMNS | {"gaps": object, "verdict": object})

    def sql(self, statement: str) -> Any:
        """Returns the rows of `evalsweep sql`. A column that mixes text and numbers comes as text."""
        import pyarrow as pa

        def column(cells: list[Any]) -> Any:
            try:
                return pa.array(cells)
            except pa.ArrowException:
                return pa.array([None if cell is None else str(cell) for cell in cells])

        with open_store(self.path) as database:
            names, rows = sql.select(database, statement)
        return pa.table({name: column([row[place] for row in rows]) for place, name in enumerate(names)})


def _warn(notices: list[str]) -> None:
    """Points each warning at the line that called the `Store`."""
    for text in notices:
        warnings.warn(text, stacklevel=3)
