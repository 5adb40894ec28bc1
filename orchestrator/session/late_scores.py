"""Gives the Trainer's trackers the scores of a step that training has long passed."""

import contextlib
import copy
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.history import scores, series
from evalsweep.orchestrator.outcome import CheckpointOutcome
from evalsweep.orchestrator.session import lineage
from evalsweep.orchestrator.session.client import logger
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.filter import Filter
from evalsweep.orchestrator.store.queries import Row
from evalsweep.orchestrator.text import figure, listed, printable

# The first four would print every score. The others put whatever they get at their own present step.
_LEFT_OUT = {"ProgressCallback", "PrinterCallback", "NotebookProgressCallback", "RichProgressCallback"}
_LEFT_OUT |= {"DVCLiveCallback", "AzureMLCallback", "KubeflowCallback"}


class LateScores:
    def __init__(self, handler: Any) -> None:
        self._handler = handler
        self._logged: dict[int, dict[str, float]] = {}

    def log(self, step: int, rows: Sequence[Row], args: Any, state: Any, control: Any, given: dict[str, Any]) -> None:
        if not (logs := as_logs(rows)) or (entry := logs | {"step": step}) in state.log_history:
            return
        state.log_history.append(entry)
        self._logged[step] = logs
        for callback in self._handler.callbacks if self._handler else ():
            kinds = {kind.__name__ for kind in type(callback).__mro__}
            # TensorBoard drops a curve's later points when an earlier step follows them, so it gets those again.
            steps = sorted(one for one in self._logged if one >= step) if "TensorBoardCallback" in kinds else [step]
            for one in () if kinds & _LEFT_OUT else steps:
                then = copy.copy(state)
                then.global_step = one
                try:
                    callback.on_log(args, then, control, logs=dict(self._logged[one]), **given)
                except Exception as error:
                    logger.warning("evalsweep: %s did not take the scores (%r).", type(callback).__name__, error)


def as_logs(rows: Sequence[Row]) -> dict[str, float]:
    """Names each score as `eval_gsm8k/exact_match_strict-match`, with its variant where a task has several."""
    rows = [row for row in rows if row["value"] is not None]
    names = [f"eval_{_plain(row['task'])}/{_plain(series.metric_name(row))}" for row in rows]
    counts = Counter(names)
    return {
        name if counts[name] == 1 else f"{name}_{row['variant'][:6]}": row["value"]
        for name, row in zip(names, rows, strict=True)
    }


def _plain(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text)


def headline(rows: Sequence[Row]) -> str:
    main = [row for row in rows if row["main"]]
    return printable(listed([f"{row['task']} {row['metric']} {figure(row['value'])}" for row in main], 6))


def stored_before(store: Path, outcome: CheckpointOutcome, last: int) -> dict[int, list[Row]]:
    """Returns by step the scores like this outcome's that the store has of the same training, up to the `last`."""
    assert outcome.model
    variants, engine = [row["variant"] for row in outcome.scores], outcome.scores[0]["engine_key"]
    wanted = Filter([outcome.model], engines=[engine], variants=sorted(set(variants)), steps=(0, last))
    by_step = defaultdict(list)
    with contextlib.closing(Database(store)) as database:
        paths = lineage.read(database, outcome.model)
        for row in scores.read(database, wanted):
            if row["path"] in paths:
                by_step[row["step"]].append(row)
    return by_step
