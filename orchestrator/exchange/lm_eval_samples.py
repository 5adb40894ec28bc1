"""Reads the sample files of lm-eval 0.4 into evalsweep's samples, responses and marks."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.exchange.results_file import LoggedSample
from evalsweep.tasks.errors import InputError, summarise
from evalsweep.tasks.requests import Request, Response
from evalsweep.tasks.samples import Sample, freeze
from evalsweep.tasks.scores import plain

_FIELDS = {"doc_id", "doc", "target", "arguments", "resps", "filtered_resps", "filter", "metrics"}


def read(path: Path, filters: list[str], length: int | None) -> list[LoggedSample]:
    """Reads a task's samples, given its `filters` in order. With a `length`, it keeps only RULER's of that length."""
    samples: dict[int, LoggedSample] = {}
    number = 0
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):  # noqa: B007
                if not line.strip():
                    continue
                row = json.loads(line)
                if length and row.get(str(length), -1) < 0:
                    continue
                row = _whole_characters(row)
                logged = samples.get(row["doc_id"]) or samples.setdefault(row["doc_id"], _parse(row))
                names = row.get("metrics") or [key for key in row if key not in _FIELDS and not key.endswith("_hash")]
                metrics = {name: plain(row[name]) for name in ([str(length)] if length else names)}
                # Early releases name no filter, and write each sample once for each in turn.
                name = row.get("filter") or filters[len(logged.marks)]
                logged.marks[name] = {"metrics": metrics, "filtered": plain(row["filtered_resps"])}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path}, line {number or 1}, is not a sample of lm-eval's ({summarise(error)}).",
            "The task's scores are imported without samples. Copy the file again, and import it again.",
        ) from None
    return [samples[doc] for doc in sorted(samples)]


def _whole_characters(row: Any) -> Any:
    """Replaces each half of a surrogate pair that stands alone, which JSON can hold and parquet cannot."""
    return json.loads(json.dumps(row, ensure_ascii=False).encode(errors="replace"))


def _parse(row: Mapping[str, Any]) -> LoggedSample:
    arguments = row["arguments"]
    calls = [list(call.values()) for call in arguments.values()] if isinstance(arguments, dict) else arguments
    requests, responses = [], []
    for (prompt, *rest), repeats in zip(calls, row["resps"], strict=True):
        for repeat, response in enumerate(repeats):
            if rest and isinstance(rest[0], dict):
                requests.append(Request("generate_until", str(prompt), repeat=repeat))
                responses.append(Response("", str(response)))
            elif rest:
                requests.append(Request("loglikelihood", str(prompt), str(rest[0])))
                responses.append(Response("", logprob=plain(float(response[0])), is_greedy=str(response[1]) == "True"))
            else:
                requests.append(Request("loglikelihood_rolling", str(prompt)))
                responses.append(Response("", logprob=plain(float(response))))
    if not requests or type(row["doc_id"]) is not int:
        raise ValueError("it has no request or no number")
    target = row["target"]
    # lm-eval writes the number of the right choice as text.
    if len(requests) > 1 and requests[0].kind == "loglikelihood" and target in map(str, range(len(requests))):
        target = int(target)
    return LoggedSample(Sample(row["doc_id"], freeze(row["doc"]), freeze(target), tuple(requests)), responses)
