"""Reads lighteval's details files, which have a row for each sample, into evalsweep's samples, responses and marks."""

import ast
import contextlib
import glob
import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.exchange.results_file import LoggedSample
from evalsweep.tasks.errors import InputError, summarise
from evalsweep.tasks.requests import Request, Response
from evalsweep.tasks.samples import Sample, freeze
from evalsweep.tasks.scores import plain

_FOLDERS_UP = 12
_OLD_COLUMNS = ("example", "full_prompt", "predictions", "gold", "gold_index", "choices", "metrics")


def find(results: Path, model: str) -> dict[str, Path]:
    """Returns the details files of a results file, by `task_key`. They have its date in their names."""
    date = results.stem.rpartition("_")[2]
    folders = [results.parent, results.parent / date]
    for above in itertools.islice(results.absolute().parents, _FOLDERS_UP):
        below = results.absolute().parent.relative_to(above).parts[1:]
        folders += [above.joinpath("details", *parts, date) for parts in (below, [model.strip("/")])]
    files = (path for folder in folders for path in folder.glob(f"details_*_{glob.escape(date)}.parquet"))
    return {task_key(path.stem.removeprefix("details_").removesuffix(f"_{date}")): path for path in files}


def task_key(name: str) -> str:
    """Names a task alike in its results and in its file's name, which may have lost its `|` and `:` in a copy."""
    return re.sub(r"[\W_]+", "_", name)


def results_of(details: Path) -> Iterator[Path]:
    """Yields the results file that a details file belongs to."""
    name = f"results_{details.stem.rpartition('_')[2]}.json"
    output = next((folder.parent for folder in details.absolute().parents if folder.name == "details"), None)
    near = [folder / name for folder in (details.parent, details.parent.parent)]
    return filter(Path.is_file, itertools.chain(near, output.rglob(glob.escape(name)) if output else ()))


def read(path: Path) -> list[LoggedSample]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
            return [_parse(number, row if "doc" in row else _modernised(row)) for number, row in enumerate(rows)]
    except (OSError, pa.ArrowException, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is not a details file of lighteval's ({summarise(error)}).",
            "The task's scores are imported without samples. Copy the file again, and import it again.",
        ) from None


def _modernised(row: Mapping[str, Any]) -> dict[str, Any]:
    """Gives a row of lighteval 0.10 or earlier the form of today's. The earliest wrote every value as text."""
    old: dict[str, Any] = {name: row.get(name) for name in _OLD_COLUMNS}
    for name in _OLD_COLUMNS[2:]:
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            old[name] = ast.literal_eval(old[name]) if isinstance(old[name], str) else old[name]
    predictions, choices, golds = old["predictions"], old["choices"] or old["gold"], old["gold"] or ()
    firsts = [item[0] if isinstance(item, list | tuple) else item for item in predictions]
    if all(isinstance(first, str) for first in firsts):
        response = {"text": [text for item in predictions for text in (item if isinstance(item, list) else [item])]}
    else:
        response = {"logprobs": firsts}
    doc = {"query": old["example"], "choices": choices, "gold_index": old["gold_index"] or list(range(len(golds)))}
    return {"doc": doc, "model_response": response | {"input": old["full_prompt"]}, "metric": old["metrics"]}


def _parse(number: int, row: Mapping[str, Any]) -> LoggedSample:
    doc, response = row["doc"], row["model_response"]
    choices, gold = list(doc["choices"] or ()), doc["gold_index"]
    golds = [place for place in (gold if isinstance(gold, list) else [gold]) if place is not None]
    prompt = response.get("input") or doc["query"]
    prompt = "\n".join(str(turn.get("content")) for turn in prompt) if isinstance(prompt, list) else str(prompt)
    if texts := response.get("text"):
        requests = [Request("generate_until", prompt, repeat=repeat) for repeat in range(len(texts))]
        responses = [Response("", str(text)) for text in texts]
        filtered = response.get("text_post_processed") or texts
        right = [choices[place] for place in golds if 0 <= place < len(choices)]
    else:
        filtered, right = plain([float(logprob) for logprob in response["logprobs"]]), golds
        continuations = choices if len(choices) == len(filtered) else [""] * len(filtered)
        requests = [Request("loglikelihood", prompt, str(choice)) for choice in continuations]
        responses = [Response("", logprob=logprob) for logprob in filtered]
    if not requests:
        raise ValueError(f"row {number + 1} has no response")
    # The rest of its doc has the examples and the settings, which would keep two runs' samples from being paired.
    question = {"query": doc.get("original_query") or doc["query"], "choices": choices, "gold_index": golds}
    sample = Sample(number, freeze(question), freeze(right[0] if len(right) == 1 else right), tuple(requests))
    return LoggedSample(sample, responses, {"none": {"metrics": plain(row["metric"]), "filtered": filtered}})
