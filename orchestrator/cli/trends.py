"""Defines `evalsweep changes` and `noise`, which look at a whole run."""

from typing import TYPE_CHECKING

from evalsweep.orchestrator.cli import output
from evalsweep.orchestrator.cli.compare import Alpha
from evalsweep.orchestrator.cli.filter_flags import takes_current
from evalsweep.orchestrator.cli.options import Format, FormatOption, StoreOption
from evalsweep.orchestrator.cli.output import Row, Table
from evalsweep.orchestrator.text import figure, listed

if TYPE_CHECKING:
    from evalsweep.orchestrator.store.filter import Filter


@takes_current
def changes(
    wanted: "Filter", alpha: Alpha = 0.05, form: FormatOption = Format.table, store: StoreOption = None
) -> None:
    """Find the significant drops and gains between a run's neighbouring checkpoints."""
    from evalsweep.orchestrator.cli import verdicts
    from evalsweep.orchestrator.history.changes import find
    from evalsweep.orchestrator.history.rows import open_store

    with open_store(store) as database:
        found = find(database, wanted, alpha)
    output.print_rows(form, found.rows, lambda rows: verdicts.differences(rows, alpha))
    output.print_notices(found.notices)
    count = f"{len(found.rows):,} change(s)" if found.rows else "No change"
    output.print_line(f"{count} among {found.looks:,} pair(s) of neighbours, with p corrected for all of them.")
    if found.diverged:
        output.print_line(f"Beyond those, the run has diverged at {found.diverged[0]}.")


@takes_current
def noise(wanted: "Filter", alpha: Alpha = 0.05, form: FormatOption = Format.table, store: StoreOption = None) -> None:
    """Show which tasks and metrics are above chance, and have a trend that exceeds their jitter."""
    from evalsweep.orchestrator.history.noise import measure
    from evalsweep.orchestrator.history.rows import open_store

    with open_store(store) as database:
        rows = measure(database, wanted, alpha, output.print_notice)
    output.print_rows(form, rows, _noise)
    telling: dict[str, str] = {}
    for row in rows:
        if row["verdict"] in ("improving", "worsening"):
            telling.setdefault(row["task"], f"{row['task']} (by {row['metric']})")
    too_few = {row["task"] for row in rows if row["verdict"] == "too few"} - telling.keys()
    silent = {row["task"] for row in rows} - telling.keys() - too_few
    for text, tasks in (
        ("Worth evaluating", list(telling.values())),
        ("Telling nothing over these steps", sorted(silent)),
        ("Needing more checkpoints to be judged", sorted(too_few)),
    ):
        if tasks:
            output.print_line(f"{text}: {listed(tasks, 8)}.")


def _noise(rows: list[Row]) -> Table:
    from evalsweep.orchestrator.cli import verdicts
    from evalsweep.orchestrator.history.series import metric_name

    def chance(row: Row) -> str:
        if row["above_chance"] is None:
            return ""
        return f"since {row['above_chance_since']}" if row["above_chance"] else "no"

    def described(row: Row) -> str:
        return ", ".join(filter(None, [row["label"], f"{row['engine']} #{row['engine_key'][:6]}" * has_engines]))

    has_engines = len({row["engine_key"] for row in rows}) > 1
    cells = [
        {
            "task": f"{row['model']} on {row['task']}" + (f" ({settings})" if (settings := described(row)) else ""),
            "metric": metric_name(row),
            "last": figure(row["value"]),
            "above chance": chance(row),
            "trend": "" if row["trend"] is None else verdicts.signed(row["trend"]),
            "jitter": "" if row["jitter"] is None else figure(row["jitter"]),
            "ratio": "" if row["signal_to_noise"] is None else f"{row['signal_to_noise']:.1f}",
            "verdict": row["verdict"],
        }
        for row in rows
    ]
    return Table(cells, "task", right=("last", "trend", "jitter", "ratio"), wrapped=("metric",))
