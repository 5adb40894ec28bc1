"""Writes a result as one of Inspect's logs, which `inspect view` opens. It has the messages, but no events."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.durable import users_file
from evalsweep.orchestrator.history import excerpts, samples, series
from evalsweep.orchestrator.store import sealed
from evalsweep.orchestrator.store.queries import Row
from evalsweep.tasks.errors import InputError


def write_all(store: Path, rows: Sequence[Row], folder: Path) -> Iterator[Path]:
    """Takes scores, and writes a log for each result that has samples."""
    if not find_spec("inspect_ai"):
        raise InputError("this format needs Inspect.", "Install it: pip install 'evalsweep[inspect]'")
    results = [scores for scores in series.grouped(rows, lambda row: row["id"]).values() if scores[0].get("file")]
    if not results:
        raise InputError("none of these results has samples of its own.", "Name tasks, and not groups or suites.")
    for scores in results:
        yield _write(store, scores, folder)


def _write(store: Path, scores: Sequence[Row], folder: Path) -> Path:
    from inspect_ai.log import EvalLog, write_eval_log

    first = scores[0]
    logged = list(_samples(store, first))
    model, count = f"evalsweep/{series.checkpoint_name(first)}", len(logged)
    epochs = max(sample["epoch"] for sample in logged)
    known = ("path", "step", "fingerprint", "engine", "engine_key", "variant", "options")
    about = {"created": first["finished_at"], "task": first["task"], "task_id": first["task_hash"], "model": model}
    about |= {"dataset": {"name": first["task"], "samples": count // epochs}, "config": {"epochs": epochs}}
    about |= {"task_args": first["options"].get("task_args", {}), "metadata": {name: first[name] for name in known}}
    about |= {"model_roles": {"grader": {"model": f"evalsweep/{first['judge']}"}}} if first["judge"] else {}
    log = EvalLog.model_validate(
        {
            "status": "success",
            "eval": about,
            "results": {"total_samples": count, "completed_samples": count, "scores": _scores(scores, logged)},
            "stats": dict.fromkeys(("started_at", "completed_at"), first["finished_at"]),
            "samples": logged,
        }
    )
    # Inspect takes the time, the task and an id from a log's name.
    words = [re.sub(r"[^\w.-]+|_", "-", word) for word in (first["finished_at"][:19], first["task"], model[10:])]
    target = (
        folder / f"{words[0]}_{words[1]}_{words[2]}-{first['variant'][:6]}{first['engine_key'][:6]}-{first['id']}.eval"
    )
    with tempfile.TemporaryDirectory(prefix="evalsweep-") as scratch:
        write_eval_log(log, draft := Path(scratch, "log.eval"))
        with users_file(target) as stream:
            stream.write(draft.read_bytes())
    return target


def _scores(scores: Sequence[Row], logged: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    scorers = list(dict.fromkeys(name for sample in logged for name in sample.get("scores", ())))
    found = []
    for name, rows in series.grouped(
        (row for row in scores if row["value"] is not None), lambda row: row["filter"]
    ).items():
        metrics = {row["metric"]: row["value"] for row in rows}
        metrics |= {} if rows[0]["stderr"] is None else {"stderr": rows[0]["stderr"]}
        scorer = scorers[0] if name == "none" and scorers else name
        named = {metric: {"name": metric, "value": value} for metric, value in metrics.items()}
        found.append({"name": scorer, "scorer": scorer, "metrics": named})
    return found


def _samples(store: Path, result: Row) -> Iterator[dict[str, Any]]:
    file = store / result["file"]
    if sealed.is_dialogue(file) and (
        own := [one for record, _ in sealed.read_dialogues(file) for one in record.get("inspect", ())]
    ):
        yield from own
        return
    for rows in series.grouped(
        (row for _, row in samples.samples_of(store, result)), lambda row: row["doc_id"]
    ).values():
        row = rows[0]
        asked = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": excerpts.response(row)}]
        messages = row["conversation"] or asked
        reasons = "\n\n".join(verdict["reasons"] for verdict in row["verdicts"] or ()) or None
        yield {
            "id": row["doc_id"] + 1,
            "epoch": 1,
            "input": next(message["content"] for message in messages if message["role"] == "user"),
            "target": excerpts.target(row),
            "messages": messages,
            "output": {"model": "evalsweep", "choices": [{"message": messages[-1]}]},
            "metadata": row["doc"] if isinstance(row["doc"], dict) else {},
            "scores": {
                _name(one, metric): {"value": value, "answer": messages[-1]["content"], "explanation": reasons}
                for one in rows
                for metric, value in one["metrics"].items()
                if isinstance(value, int | float)
            },
        }


def _name(sample: Row, metric: str) -> str:
    return metric if sample["filter"] == "none" else f"{metric}, {sample['filter']}"
