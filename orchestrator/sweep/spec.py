"""Defines a sweep: which checkpoints, which tasks, and with what settings."""

import difflib
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from evalsweep.orchestrator import ranges
from evalsweep.orchestrator.sweep.sweep_file import read_sweep_file
from evalsweep.orchestrator.sweep.trackers import Target
from evalsweep.tasks.dialogues.settings import DialogueSettings, Judging
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.options import ROLES, Options, check_gen
from evalsweep.tasks.redaction import redact
from evalsweep.workers.storage import addresses

_MERGED = ("gen", "engine_args", "columns", "task_args", "judge_engine_args", "judge_gen")


def _unquoted(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}(\.[0-9]+)?", value):
        return float(value) if "." in value else int(value)
    return value


def _limit(value: Any) -> int | float:
    value = _unquoted(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0 or (value > 1 and value % 1):
        raise ValueError("give a whole number of samples, or a fraction between 0 and 1")
    return value if value < 1 else int(value)


def _gen(value: dict[str, Any]) -> dict[str, Any]:
    try:
        check_gen(value)
    except InputError as error:
        raise ValueError(str(error)) from None
    return value


def _lengths(value: Any) -> tuple[int, ...]:
    parts = value if isinstance(value, list | tuple) else str(value).split(",")
    matches = [re.fullmatch(r"([1-9]\d{0,8})([km]?)", str(part).strip().lower()) for part in parts]
    if not matches or not all(matches):
        raise ValueError("give numbers of tokens, as in 4096,8192 or 4k,8k")
    return tuple(sorted({int(match[1]) << {"k": 10, "m": 20}.get(match[2], 0) for match in matches if match}))


def _columns(value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping) or value.keys() - set(ROLES):
        raise ValueError(f"name the columns as ROLE=NAME, where ROLE is one of {', '.join(ROLES)}")
    names = {role: name if isinstance(name, list) else [name] for role, name in value.items()}
    return {role: ",".join("" if name is None else str(name) for name in listed) for role, listed in names.items()}


def _command(value: str) -> str:
    if "{dst}" not in value or "{src}" not in value:
        raise ValueError("the command needs {src} for the checkpoint, and {dst} for the folder to write")
    if operators := {"|", "||", "&&", ";", ">", "<", ">>"} & set(shlex.split(value)):
        raise ValueError(f"it runs without a shell, so put a command with {min(operators)} in a script")
    return value


def _step_pattern(value: str) -> str:
    fields = sorted(re.findall(r"\{\w*\}", value))
    if fields not in (["{step}"], ["{run}", "{step}"]) or "/" in value or value.count("*") > 4:
        raise ValueError("write one folder's name, with {step} for its step and * for other text, as in 'run_{step}*'")
    return value


def _target(value: str) -> str:
    Target.parse(value)
    return value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike | Mapping) else value


def _as_entry(value: Any) -> Any:
    return {"path": value} if isinstance(value, str | int | float | os.PathLike) else value


Text = Annotated[str, BeforeValidator(lambda v: os.fspath(v) if isinstance(v, os.PathLike) else v), Field(min_length=1)]
Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser())]
Whole = Annotated[int, Field(strict=True), BeforeValidator(_unquoted)]
Count = Annotated[Whole, Field(ge=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Seconds = Annotated[float, BeforeValidator(ranges.seconds)]


class _Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, coerce_numbers_to_str=True)


class _TaskOptions(_Spec):
    fewshot: Annotated[Whole, Field(ge=0)] | None = None
    """This many solved examples precede each sample. By default the task decides."""
    chat: bool | None = None
    """Applies the checkpoint's chat template, with the examples as turns."""
    system: str | None = None
    """This instruction precedes every prompt."""
    gen: Annotated[dict[str, Any], AfterValidator(_gen)] = {}
    """These generation settings override the task's own."""
    limit: Annotated[int | float, BeforeValidator(_limit)] | None = None
    """Uses only the first samples of each task: a number, or a fraction."""
    seed: int | None = None
    """Seeds sampled answers, and nothing else."""
    truncate: Literal["left"] | None = None
    """Cuts prompts that do not fit the window, as lm-eval does."""
    repeats: Annotated[Count, Field(le=4096)] | None = None
    """Each sample gets this many sampled answers."""
    think: bool | None = None
    """Sets the chat template's switch for reasoning. By default the template decides."""
    think_end: str | None = None
    """This text ends the model's reasoning. By default the checkpoint says. If it is empty, all is scored."""
    think_start: str | None = None
    """This text begins the model's reasoning. A response that begins otherwise is all answer."""
    lengths: Annotated[tuple[int, ...], BeforeValidator(_lengths)] | None = None
    """RULER runs at these context lengths."""
    prompt_seeds: tuple[Seed, Seed, Seed, Seed] | None = None
    """lm-eval's four seeds pick the examples and shuffle choices."""


class _FileOptions(_Spec):
    columns: Annotated[dict[str, str], BeforeValidator(_columns)] = {}
    """Names the `question`, `answer`, `choices` and `context` columns of a file of questions."""
    answers: Literal["text", "letter", "from0", "from1"] | None = None
    """Says how that file gives the right choice, where that is ambiguous."""
    encoding: Text | None = None
    """Names that file's encoding, where it is not Unicode or Windows-1252."""


class _DialogueOptions(_Spec):
    judging: Judging | None = None
    """Says what the judge does with a file's answers. By default the file and the baseline decide."""
    rubric: Text | None = None
    """This text, or the file with this name, tells the judge what makes an answer good."""
    baseline: Text | None = None
    """The judge compares each answer with that of this checkpoint, or with the one in this file."""
    references: Text | None = None
    """This file has right answers to the questions."""
    history: Literal["own", "file"] | None = None
    """Says whose answers a conversation's earlier turns have. With a judge they are by default the model's own."""
    task_args: dict[str, Any] = {}
    """These are the arguments of an Inspect task."""


class _CheckpointOptions(_TaskOptions):
    model: Text | None = None
    """Results are kept under this name. By default it comes from the path."""
    tokenizer: Text | None = None
    """This folder or hub id is used in place of the checkpoint's own tokenizer."""
    engine: Text = "auto"
    engine_args: dict[str, Any] = {}
    trust_remote_code: bool = False
    """Runs the Python code that comes with the checkpoint."""
    base: Text | None = None
    """This folder or hub id is used in place of the base that a LoRA adapter names."""
    convert: Annotated[str, AfterValidator(_command)] | None = None
    """This command turns a distributed checkpoint in `{src}` into a Hugging Face checkpoint in `{dst}`."""
    step_pattern: Annotated[str, AfterValidator(_step_pattern)] | None = None
    """Says where a folder's name has its step, as `Exp1_{step}` does. `{run}` names a curve, and `*` is any text."""
    tokens_per_step: Annotated[int, BeforeValidator(ranges.tokens)] | None = None
    """A step of the training has this many tokens, so that queries can place the checkpoints by tokens."""
    every: Count | None = None
    """Takes the first checkpoint at or after each multiple of this many steps."""
    last: Count | None = None
    """Takes only this many of each model's newest checkpoints."""
    steps: Annotated[tuple[int, int | None], BeforeValidator(ranges.steps)] | None = None
    """Takes only the checkpoints from the first of these steps to the second."""


class TaskSpec(_TaskOptions, _FileOptions, _DialogueOptions):
    name: Text
    """Names a task, group or tag, a pattern of names, a YAML file, a file of questions, or `inspect:` and a task."""


class CheckpointSpec(_CheckpointOptions):
    path: Text
    """Names a folder, a file, a glob, a training run, `org/name[@revision]`, or a label for a server's weights."""
    nested: bool = True
    """Also takes the checkpoints within a folder that is itself one."""


class Sweep(_CheckpointOptions, _FileOptions, _DialogueOptions):
    """Settings given here are defaults. A checkpoint's entry overrides them, and a task's entry overrides both."""

    checkpoints: list[CheckpointSpec] = []
    """Only a session's sweep may have none."""
    tasks: Annotated[list[TaskSpec], Field(min_length=1)]
    judge: Annotated[CheckpointSpec | None, BeforeValidator(_as_entry)] = None
    """This checkpoint or server judges the answers. It takes none of the settings of the sweep's checkpoints."""
    judge_engine: Text | None = None
    judge_engine_args: dict[str, Any] = {}
    judge_gen: Annotated[dict[str, Any], AfterValidator(_gen)] = {}
    """These three override the `engine`, the `engine_args` and the `gen` of the judge's entry."""
    workers: Count | None = None
    """By default there is one per GPU or tensor-parallel group, or one on a CPU."""
    ray: Text | None = None
    """Joins the Ray cluster at this address. By default Ray is started on this machine."""
    swap: bool = True
    """Swaps weights in a live engine between checkpoints that differ in nothing else."""
    data_dir: Folder | None = None
    """Names a local mirror of datasets."""
    include_path: Annotated[list[Folder], BeforeValidator(_as_list)] = []
    """These folders hold your own task definitions."""
    allow_code_execution: bool = False
    """Runs the programs that the model writes, for the tasks that are scored so."""
    tag: Annotated[list[Text], BeforeValidator(_as_list)] = []
    """Labels the sweep's results, also those that were already stored."""
    log_to: Annotated[list[Annotated[Text, AfterValidator(_target)]], BeforeValidator(_as_list)] = []
    """These trackers get each score as it is stored: `tensorboard:DIR`, `wandb:PROJECT` or `mlflow:URI`."""
    log_metric: Annotated[list[Literal["answer_bpb", "answer_prob", "answer_margin"]], BeforeValidator(_as_list)] = []
    """The trackers get these smooth metrics too."""
    watch: bool = False
    """Goes on evaluating checkpoints as a trainer writes them."""
    idle_exit: Seconds | None = None
    """Ends the watch after this long with no work and no checkpoint being written."""
    idle_release: Seconds = 60
    """A worker that has been idle for this long gives its GPUs back."""
    stage: Folder | None = None
    """Hard-links or copies checkpoints into this folder when they are found, so that a trainer may delete them."""
    load_timeout: Seconds = 1800
    """An engine may take this long to load a checkpoint."""
    stall_timeout: Seconds = 600
    """An engine that has work may compute nothing for this long."""
    score_timeout: Seconds = 1800
    """A task's scorer may take this long on one checkpoint."""

    def __init__(self, /, **settings: Any) -> None:
        """Raises `InputError` for a setting that is unknown or out of range."""
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise _explain(error) from None
        if self.log_metric and not self.log_to:
            raise InputError("--log-metric is for a tracker, and there is none.", "Add --log-to, or leave it out.")
        if not self.judge and (self.judge_engine or self.judge_engine_args or self.judge_gen):
            raise InputError(
                "there are settings for a judge, but no judge.", "Name its weights or its label with --judge."
            )
        for flag, folder in (("--stage", self.stage), *(("--include-path", path) for path in self.include_path)):
            addresses.refuse(folder or "", flag, "Name a local or a mounted folder.")
        if self.data_dir:
            addresses.parse(self.data_dir)  # One that holds credentials must be refused before the sweep is stored.
        if self.idle_exit and not self.watch:
            raise InputError("--idle-exit ends a watch, and there is none.", "Add --watch, or leave it out.")

    @classmethod
    def load(cls, file: str | os.PathLike[str], **overrides: Any) -> Self:
        """Reads a sweep file. Overrides replace its top-level settings, and add to its mappings, such as `gen`."""
        settings = read_sweep_file(Path(file))
        for name, value in overrides.items():
            below = settings.get(name)
            settings[name] = below | value if name in _MERGED and isinstance(below, dict) else value
        try:
            return cls(**settings)
        except InputError as error:
            raise error.prefixed(f"{file}: ") from None

    @field_validator("checkpoints", mode="before")
    @classmethod
    def _paths(cls, value: Any) -> Any:
        value = _as_list(value)
        if not isinstance(value, list | tuple):
            return value
        return [{"path": item} if isinstance(item, str | os.PathLike) else item for item in value]

    @field_validator("tasks", mode="before")
    @classmethod
    def _names(cls, value: Any) -> Any:
        value = _as_list(value)
        if not isinstance(value, list | tuple):
            return value
        entries: list[Any] = []
        for item in value:
            if isinstance(item, str | os.PathLike):
                entries += [{"name": name.strip()} for name in os.fspath(item).split(",") if name.strip()]
            else:
                entries.append(item)
        return entries


def checkpoint_entries(sweep: Sweep) -> list[CheckpointSpec]:
    """Returns the sweep's checkpoint entries, with its defaults filled in."""
    entries = (entry.model_copy(update=_layered(_CheckpointOptions, sweep, entry)) for entry in sweep.checkpoints)
    return list(map(_resolved, entries))


def submitted_entry(sweep: Sweep, path: str) -> CheckpointSpec:
    """A checkpoint that is submitted to a session has the sweep's defaults, but is never passed over."""
    entry = checkpoint_entry(path=path, every=None, last=None, steps=None)
    return _resolved(entry.model_copy(update=_layered(_CheckpointOptions, sweep, entry)))


def judge_entry(sweep: Sweep) -> CheckpointSpec | None:
    if not (entry := sweep.judge):
        return None
    settings = {
        "engine": sweep.judge_engine or entry.engine,
        "engine_args": entry.engine_args | sweep.judge_engine_args,
        "gen": check_gen(entry.gen) | check_gen(sweep.judge_gen),
        "trust_remote_code": entry.trust_remote_code or sweep.trust_remote_code,
        "nested": False,
    }
    return _resolved(entry.model_copy(update=settings))


def baseline_entry(sweep: Sweep, task: TaskSpec) -> CheckpointSpec | None:
    """A baseline is run as the sweep's checkpoints are, but is not named or picked as they are."""
    if not (path := dialogue_settings(sweep, task).baseline):
        return None
    taken = {name: getattr(sweep, name) for name in ("engine", "engine_args", "trust_remote_code")}
    return checkpoint_entry(path=path, nested=False, **taken)


def checkpoint_entry(**settings: Any) -> CheckpointSpec:
    """Makes an entry for a command that takes no sweep, or raises `InputError`."""
    try:
        return _resolved(CheckpointSpec(**settings))
    except ValidationError as error:
        raise _explain(error) from None


def _resolved(entry: CheckpointSpec) -> CheckpointSpec:
    is_served = entry.engine == "auto" and "url" in entry.engine_args
    return entry.model_copy(update={"engine": "server"}) if is_served else entry


def task_options(checkpoint: CheckpointSpec, task: TaskSpec) -> Options:
    settings = _layered(_TaskOptions, checkpoint, task)
    settings |= {
        "lengths": None,
        "truncate": bool(settings["truncate"]),
        "gen": check_gen(settings["gen"]),
    }
    return Options(**{name: value for name, value in settings.items() if value is not None})


def task_lengths(checkpoint: CheckpointSpec, task: TaskSpec) -> tuple[int, ...] | None:
    return task.lengths or checkpoint.lengths


def file_options(sweep: Sweep, task: TaskSpec) -> dict[str, Any]:
    return _layered(_FileOptions, sweep, task)


def dialogue_settings(sweep: Sweep, task: TaskSpec) -> DialogueSettings:
    settings = _layered(_DialogueOptions, sweep, task)
    return DialogueSettings(bool(sweep.judge), **settings, allow_code_execution=sweep.allow_code_execution)


def _layered(kind: type[BaseModel], below: BaseModel, above: BaseModel) -> dict[str, Any]:
    settings = {name: getattr(below, name) for name in kind.model_fields}
    for name in above.model_fields_set & settings.keys():
        value = getattr(above, name)
        if name == "gen":
            # One budget has several names, and the upper layer's must win under any of them.
            value = check_gen(settings[name]) | check_gen(value)
        elif name in _MERGED:
            value = settings[name] | value
        settings[name] = value
    return settings


def none_given(kind: str) -> InputError:
    return InputError(f"no {kind} are given.", f"Name them with -{kind[0]}, or under `{kind}` in a sweep file.")


def _explain(error: ValidationError) -> InputError:
    # A misspelt name also makes the right one missing, and is the better thing to point at.
    fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"]).lstrip(".")
    if fault["type"] == "extra_forbidden":
        owners: dict[object, type[BaseModel]] = {"tasks": TaskSpec, "checkpoints": CheckpointSpec}
        owners["judge"] = CheckpointSpec
        names = list(owners.get(fault["loc"][0], Sweep).model_fields)
        near = difflib.get_close_matches(str(fault["loc"][-1]), names, n=1)
        remedy = f"Did you mean {near[0]}?" if near else f"The settings are {', '.join(sorted(names))}."
        return InputError(f"unknown setting {place}.", remedy)
    if place in ("checkpoints", "tasks") and (fault["type"] in ("missing", "too_short") or fault["input"] is None):
        return none_given(place)
    if fault["type"] == "missing":
        return InputError(f"{place} is missing.", "Add it to the entry.")
    message = fault["msg"].removeprefix("Value error, ")
    if isinstance(fault["input"], Mapping | list) or place.endswith("engine_args"):
        return InputError(f"{place}: {message.rstrip('.')}.")
    return InputError(f"{place} cannot be {redact(fault['input'])!r}.", f"{message[0].upper()}{message[1:]}.")
