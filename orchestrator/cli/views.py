"""Chooses what each command's table shows of its rows."""

import datetime

from evalsweep.orchestrator.cli.output import Row, Table
from evalsweep.orchestrator.history import excerpts, series
from evalsweep.orchestrator.history.series import checkpoint_name
from evalsweep.orchestrator.text import describe_options, duration, figure, listed, size, spread


def scores(rows: list[Row]) -> Table:
    names = series.Names(rows)
    cells = [
        {
            "checkpoint": checkpoint_name(row),
            "task": row["task"],
            "category": row.get("category") or "(none)" * ("category" in row),
            "metric": series.metric_name(row),
            "value": "diverged" if row.get("diverged") else figure(row["value"]),
            "stderr": spread(row["value"], row["stderr"], row["low"], row["high"]).replace("±", "± "),
            "n": "" if row["n"] is None else str(row["n"]),
            "notes": ", ".join(filter(None, [names.options(row), names.engine(row), *series.caveats(row)])),
        }
        for row in rows
    ]
    return Table(cells, "checkpoint", right=("value", "stderr", "n"), wrapped=("task", "category", "metric", "notes"))


def anything(rows: list[Row]) -> Table:
    def shown(value: object) -> str:
        if value is None:
            return "NULL"
        return f"{value:.6g}" if isinstance(value, float) else str(value)

    texts = [name for name in rows[0] if any(isinstance(row[name], str) for row in rows)]
    cells = [{name: shown(value) for name, value in row.items()} for row in rows]
    return Table(cells, right=[name for name in rows[0] if name not in texts], wrapped=texts)


def plan(rows: list[Row]) -> Table:
    cells = [
        {
            "checkpoint": f"{checkpoint_name(row)} on {row['engine']}",
            "task": row["task"],
            "options": describe_options(row["options"]),
            "state": row["state"],
            "to compute": f"{row['pending']:,} of {row['requests']:,}" if row["requests"] else "",
            "changed": "; ".join(row["changed"]),
        }
        for row in rows
    ]
    return Table(cells, "checkpoint", right=("to compute",), wrapped=("options", "changed"))


def runs(rows: list[Row]) -> Table:
    cells = []
    for row in rows:
        started, updated = (datetime.datetime.fromisoformat(row[name]) for name in ("started_at", "updated_at"))
        workers = [f"{worker['node']}:{worker['pid']} {worker['checkpoint'] or 'idle'}" for worker in row["workers"]]
        # The store keeps a problem as text, whose first line is its cause.
        problems = [problem.partition("\n")[0] for problem in row["problems"][:3]]
        gaps = {
            state: [checkpoint_name(gap) for gap in row["gaps"] if gap["state"] == state]
            for state in ("lost", "unfinished")
        }
        missing = [f"{state}: {listed(labels)}" for state, labels in gaps.items() if labels]
        cells.append(
            {
                "id": str(row["id"]),
                "state": row["state"],
                "started": started.astimezone().strftime("%Y-%m-%d %H:%M"),
                "time": duration(row["seconds"].get("total", (updated - started).total_seconds())),
                "requests": f"{row['requests']['done']:,}/{row['requests']['total']:,}",
                "tasks": excerpts.start(", ".join(task["name"] for task in row["spec"].get("tasks", ())), 120),
                "details": "; ".join(
                    filter(None, [(row.get("verdict") or {}).get("sentence"), *workers, *missing, *problems])
                ),
            }
        )
    return Table(cells, right=("id", "time", "requests"), wrapped=("tasks",), below="details")


def checks(rows: list[Row]) -> Table:
    return Table(rows, wrapped=("detail",))


def garbage(rows: list[Row]) -> Table:
    cells = [{"kind": row["kind"], "what": row["name"], "size": size(row["bytes"])} for row in rows]
    return Table(cells, right=("size",), wrapped=("what",))


def tasks(rows: list[Row]) -> Table:
    names = {"name": "name", "kind": "kind", "output": "output_type", "refused": "refused"}
    return Table([{shown: row.get(name) or "" for shown, name in names.items()} for row in rows], wrapped=("refused",))
