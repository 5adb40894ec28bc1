"""Decides how a user's file is asked: as fixed prompts, or as a dialogue with turns or a judge."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalsweep.tasks.definitions import Config
from evalsweep.tasks.dialogues.settings import DialogueSettings
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.questions import cells, documents, scripts, tables
from evalsweep.tasks.text_files import read_text

REVISION = 1
"""It is part of the keys of a file that is a dialogue. Raise it when a change alters a prompt or a mark."""

_LONGEST_RUBRIC = 64 << 10


@dataclass(frozen=True, slots=True)
class FileDefinition:
    template: str | None
    """This built-in definition asks it. A dialogue has none."""
    config: Config
    notices: list[str]
    further: dict[str, list[Any]]


def define(path: Path, reading: Mapping[str, Any], settings: DialogueSettings) -> FileDefinition:
    file: dict[str, Any] = {"columns": {}, "answers": None, "encoding": None, **reading}
    notices: list[str] = []
    rows = cells.some_rows(path, file["encoding"], file["columns"], notices.append)
    is_asked_for = settings.judging or settings.baseline or settings.history == "own"
    is_open = settings.has_judge and not is_asked_for and not scripts.layout_of(path, rows, file["columns"]).choices
    if not (is_asked_for or is_open or scripts.has_turns(path, rows, file["columns"])):
        questions = documents.of_rows(path, rows, file["columns"], file["answers"])
        # `data_files` stays out of a task's hash, which has the samples instead.
        config: Config = {"dataset_kwargs": {"data_files": file | {"path": str(path.absolute())}}}
        return FileDefinition(f"_{questions.kind}.yaml", config, notices + questions.notices, questions.further)
    has_baseline_file = is_table(settings.baseline)
    how = scripts.Reading(
        str(path.absolute()),
        file["columns"],
        file["encoding"],
        _existing("--baseline", settings.baseline) if has_baseline_file else None,
        _existing("--references", settings.references),
        keeps_history=settings.history == "file",
        has_labels=settings.judging == "labels",
    )
    read = scripts.read(dataclasses.replace(how, path=str(path)), rows)
    judging = _judging(path, read.docs, settings)
    if settings.baseline and judging != "compare":
        raise InputError(f"--baseline is for comparing, and {path.name} is judged otherwise.", "Leave out --judging.")
    if settings.baseline and not has_baseline_file and "baseline" in read.docs[0]:
        raise InputError(f"{path.name} has a baseline in a column, and --baseline another.", "Add --column baseline=")
    config = {
        "dialogue": "file",
        "revision": REVISION,
        "judging": judging,
        "rubric": None if judging == "match" else _rubric(settings.rubric),
        "dataset_kwargs": {"data_files": dataclasses.asdict(how)},
        "metadata": {"questions": True},
    }
    return FileDefinition(None, config, notices + read.notices, read.further)


def is_table(name: str | None) -> bool:
    """A baseline that is no file of answers is a checkpoint."""
    return name is not None and Path(name).suffix.lower() in tables.SUFFIXES


def _existing(flag: str, name: str | None) -> str | None:
    if name and not (is_table(name) and Path(name).expanduser().is_file()):
        raise InputError(f"{flag} {name} is no file of answers.", "Check the path. It takes JSON, CSV or parquet.")
    return name and str(Path(name).expanduser().absolute())


def _judging(path: Path, docs: list[dict[str, Any]], settings: DialogueSettings) -> str:
    if settings.judging == "labels":
        return "labels"
    # An earlier turn's reference may only be a conversation's history, and then the question itself has none.
    needed = slice(None) if settings.judging == "grade" else slice(-1, None)
    lacking = sum(not any(doc["references"][needed]) for doc in docs)
    has_baseline = bool(settings.baseline) or "baseline" in docs[0]
    if not settings.has_judge:
        if settings.judging or settings.baseline:
            raise InputError(f"{path.name} is to be judged, and there is no judge.", "Name one with --judge.")
        if lacking:
            raise InputError(
                f"{lacking:,} of the {len(docs):,} questions of {path.name} have no answer to be marked against.",
                "Have a model rate the answers, with --judge.",
            )
        return "match"
    judging = settings.judging or ("compare" if has_baseline else "rate" if lacking else "grade")
    if judging == "compare" and not has_baseline:
        raise InputError(
            f"{path.name} has no baseline to compare with.", "Name a checkpoint or a file with --baseline."
        )
    if judging == "grade" and lacking:
        raise InputError(
            f"{lacking:,} of the {len(docs):,} questions of {path.name} have no answer to be graded against.",
            "Use --judging rate, or give the answers with --references.",
        )
    return judging


def _rubric(given: str | None) -> str | None:
    """Returns the text, or that of the file which it names. One word is taken for a file's name."""
    if not given:
        return None
    if os.path.isfile(path := os.path.expanduser(given)):  # noqa: PTH111, PTH113 - Path raises on a long text.
        given = read_text(Path(path), _LONGEST_RUBRIC)
    elif len(given.split()) == 1 and ("/" in given or Path(given).suffix[1:].isalpha()):
        raise InputError(f"the rubric {given} does not exist.", "Check the path, or give the rubric's text.")
    if not given.strip():
        raise InputError("the rubric is empty.", "Say in it what makes an answer good.")
    return given.strip()
