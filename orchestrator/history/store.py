"""Defines `Store`, through which Python programs read results."""

import os
import warnings
from typing import Any

from evalsweep.orchestrator.history import best, compare, samples
from evalsweep.orchestrator.history.rows import (
    as_table,
    make_filter,
    missing_store,
    open_store,
    read_if_present,
    run_rows,
    score_rows,
)
from evalsweep.orchestrator.store import queries, runs, sql, store_folder


class Store:
    """Reads a store. Each method returns a `pyarrow.Table`, with nested fields as JSON text.

    The filters are those of the commands: `model`, `checkpoint`, `task`, `metric`, `filter`, `engine`, `variant` and
    `tag`, each a name, a glob or a list of them; and `steps`, `since`, `until` and `superseded`.
    Notices come as warnings, and so does a path that holds no store yet.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = store_folder(path)
        if error := missing_store(path):
            _warn([f"{error.on_one_line()} It reads as empty until a run makes a store there."])

    def scores(self, **filters: Any) -> Any:
        """Returns the rows of `evalsweep scores`."""
        return as_table(score_rows(self.path, make_filter(**filters)), queries.SCORE_COLUMNS)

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
        **filters: Any,
    ) -> Any:
        """Returns the rows of `evalsweep compare`."""
        with open_store(self.path) as database:
            comparison = compare.compare(database, a, b, against, make_filter(**filters), alpha=alpha, margin=margin)
        _warn(comparison.notices)
        return as_table(comparison.rows, compare.COLUMNS)

    def best(self, *, alpha: float = 0.05, **filters: Any) -> Any:
        """Returns the rows of `evalsweep best`."""
        with open_store(self.path) as database:
            ranking = best.rank(database, make_filter(**filters), alpha)
        _warn(ranking.notices)
        return as_table(ranking.rows, best.COLUMNS)

    def runs(self) -> Any:
        """Returns the rows of `evalsweep status`, newest first."""
        return as_table(run_rows(self.path), runs.RUN_COLUMNS | {"gaps": object})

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
