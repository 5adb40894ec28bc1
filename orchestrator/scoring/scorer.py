"""Scores a task or a group in the task process. It reads the store, and leaves writing the database to the driver."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from evalsweep.orchestrator.forks import ForkedCall, TimedOut
from evalsweep.orchestrator.plan import scoring_files
from evalsweep.orchestrator.plan.prepare import Prepared
from evalsweep.orchestrator.store import sealed, shards
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.records import Record, new_name
from evalsweep.orchestrator.store.responses import Scope, batches_of, by_key, read_responses
from evalsweep.tasks import reasoning
from evalsweep.tasks.catalog import is_user_defined
from evalsweep.tasks.definitions import Function, Group, Task, walk
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Response
from evalsweep.tasks.samples import Sample
from evalsweep.tasks.scores import Score
from evalsweep.workers.checkpoint.files import File, digest_file

T = TypeVar("T")

_MOST_TIMEOUTS = 2
_TIMEOUT_REMEDY = "Its responses are kept. Mend its scorer or raise --score-timeout, and run again."
_timeouts: Counter[str] = Counter()


@dataclass(frozen=True, slots=True)
class Scored:
    scores: list[Score]
    truncated: int
    capped: int
    """It counts the samples with an answer that ran out of its budget."""
    file: str | None = None
    unparsed: int | None = None
    """For a dialogue, it counts the tool calls that could not be parsed."""
    caveat: str | None = None

    def fill(self, blank: Record, name: str) -> Record:
        counts = {"truncated": self.truncated, "capped": self.capped, "finished_at": time.time()}
        counts |= {} if self.unparsed is None else {"unparsed": self.unparsed}
        return replace(blank, name=name, result=blank.result | counts, scores=self.scores, sealed=self.file)


class WarmScorer:
    """Imports lm-eval while the first engine loads, not when its first task is waiting to be scored."""

    def run(self) -> None:
        import evalsweep.tasks.harness.scoring  # noqa: F401


class Scoring(ForkedCall[T]):
    """Runs a scorer within its `timeout`. One that never returns is not tried on every checkpoint."""

    __slots__ = ()
    timeout: float

    @property
    def scorer(self) -> str:
        """Its timeouts are counted under this name."""
        raise NotImplementedError

    @property
    def time_limit(self) -> float:
        return self.timeout

    def before_fork(self) -> None:
        if _timeouts[self.scorer] >= _MOST_TIMEOUTS:
            raise InputError(f"its scorer timed out on {_MOST_TIMEOUTS} checkpoints in a row.", _TIMEOUT_REMEDY)
        WarmScorer().run()

    def after_fork(self, reply: T | Exception) -> T | Exception:
        if isinstance(reply, TimedOut):
            _timeouts[self.scorer] += 1
            return InputError(f"{reply}.", _TIMEOUT_REMEDY)
        del _timeouts[self.scorer]
        return reply


def has_code(config: Any) -> bool:
    """A task's modules may keep state, and some register filters under the same name."""
    functions: list[Function] = []
    walk(config, Function, functions.append)
    return bool(functions)


@dataclass(frozen=True, slots=True)
class Sealed:
    """This is a task's result, whose file is written."""

    record: Record
    scoring_files: list[str]
    caveat: str | None


def check_unedited(task: Task, prepared: Prepared) -> None:
    edited = any(digest_file(File(path)).sha256 != known for path, known in prepared.side_files.items())
    if edited or task.digest() != prepared.definition:
        raise InputError("its code was changed during the run")


def score_watched(
    task: Task,
    options: Mapping[str, Any],
    answers: tuple[Sequence[Sample], Sequence[Sequence[Response]]],
    side_files: Collection[str],
    known: Iterable[str],
) -> tuple[list[Score], list[Any], scoring_files.Hashes]:
    """Returns the scores and marks, and the files that scoring has read, now or as is `known` before."""
    from evalsweep.tasks.harness.scoring import score_task
    from evalsweep.tasks.harness.scoring_files import ScoringWatch

    watch = ScoringWatch(task) if scoring_files.may_have(task) else None
    scores, marks = score_task(task, options, *answers)
    return scores, marks, scoring_files.hashes({*known, *watch.files(side_files)} if watch else ())


@dataclass(frozen=True, slots=True)
class ScoreTask(Scoring[Sealed]):
    store: Path
    scope: Scope
    task: Task
    prepared: Prepared
    blank: Record
    timeout: float
    answers: list[bytes] | None = None
    """On another node, which has no database, these Arrow streams are its responses."""

    @property
    def scorer(self) -> str:
        return self.prepared.task_hash

    @property
    def leaves_no_state(self) -> bool:
        return not has_code(self.task.config) and not self.runs_alone

    @property
    def runs_alone(self) -> bool:
        """A model's programs have a time limit, which they must not miss for want of a core."""
        return bool(self.task.config.get("unsafe_code"))

    def in_fork(self, scratch: Path, tell: Callable[[Any], None]) -> Sealed:
        prepared = self.prepared
        check_unedited(self.task, prepared)
        rows = [row for shard in prepared.shards for row in shards.read_samples(self.store, shard)]
        found = self._responses({key for _, keys in rows for key in keys})
        samples, responses = [sample for sample, _ in rows], [[found[key] for key in keys] for _, keys in rows]
        scores, marks, read = score_watched(
            self.task, prepared.options, (samples, responses), prepared.side_files, prepared.scoring_files
        )
        # The first scoring of a task can show that its keys are not those that were planned.
        prepared = replace(prepared, scoring_files=read)
        blank = self.blank.rekeyed(*prepared.keys, definition=prepared.code)
        capped = sum(any(response.finish_reason == "length" for response in of_sample) for of_sample in responses)
        name = new_name(self.scope.fingerprint, blank.result["task_hash"], ".parquet")
        record = Scored(scores, prepared.truncated, capped, name).fill(blank, name)
        sealed.write(self.store, record, responses, marks)
        scores_all = prepared.options.get("think_end") == ""
        return Sealed(
            record, list(read), None if scores_all else unexpected_reasoning(self.task.name, samples, responses)
        )

    def _responses(self, keys: set[str]) -> dict[str, Response]:
        if self.answers is not None:
            return by_key(self.answers)
        with contextlib.closing(Database(self.store)) as database:
            return read_responses(database, self.scope, keys, self.prepared.shards)

    # The methods from here on let another node run it. See `helpers.Portable`.

    @property
    def is_portable(self) -> bool:
        """A user's own code may read anything of this machine."""
        return not (
            self.runs_alone or self.prepared.side_files or (has_code(self.task.config) and is_user_defined(self.task))
        )

    def packed(self) -> tuple[Self, dict[str, Path]]:
        with contextlib.closing(Database(self.store)) as database:
            answers = batches_of(database, self.scope, self.prepared.shards)
        files = {str(shards.path(Path("store"), name)): shards.path(self.store, name) for name in self.prepared.shards}
        return replace(self, answers=answers), files

    def moved_to(self, folder: Path) -> Self:
        return replace(self, store=folder / "store")

    def brought_back(self, result: Sealed, folder: Path) -> Sealed:
        return result


def unexpected_reasoning(task: str, samples: Sequence[Sample], responses: Sequence[Sequence[Response]]) -> str | None:
    """Returns a notice if the responses do not reason in the way that was looked for."""
    firsts = ((sample.requests[0].sampling, own[0]) for sample, own in zip(samples, responses, strict=True))
    written = [(sampling, response, response.text or "") for sampling, response in firsts if sampling]
    for sampling, _, text in written:
        if (marks := reasoning.opened_by(text)) and sampling.answer(text) == text:
            return (
                f"answers to {task} begin with {marks.start}, and their reasoning was scored as the answer.\n"
                f"To score what follows it, add --think-start '{marks.start}' --think-end '{marks.end}'."
            )
    if written and all(text and sampling.is_reasoning(text) for sampling, _, text in written):
        is_capped = any(response.finish_reason == "length" for _, response, _ in written)
        return f"no answer to {task} ends its reasoning with {written[0][0].think_end}, so all count as empty.\n" + (
            "Raise --gen max_gen_toks." if is_capped else "Name the model's own mark with --think-end."
        )
    return None


@dataclass(frozen=True, slots=True)
class ScoreGroup(Scoring[Scored]):
    group: Group
    members: Mapping[str, Scored]
    timeout: float

    @property
    def scorer(self) -> str:
        return self.group.name

    @property
    def leaves_no_state(self) -> bool:
        return not has_code(self.group.aggregation)

    def in_fork(self, scratch: Path, tell: Callable[[Any], None]) -> Scored:
        from evalsweep.tasks.harness.scoring import score_group

        members: Sequence[Scored] = list(self.members.values())
        scores = score_group(self.group, {name: member.scores for name, member in self.members.items()})
        truncated = sum(member.truncated for member in members)
        capped = sum(member.capped for member in members)
        return Scored(scores, truncated, capped, caveat=self._caveat(scores))

    def _caveat(self, scores: Sequence[Score]) -> str | None:
        if not scores:
            return f"the group {self.group.name} has no average: none of its tasks has the metrics that it names."
        for score in scores:
            for name, member in self.members.items():
                if (score.metric, score.filter) not in {(other.metric, other.filter) for other in member.scores}:
                    return f"{self.group.name}'s {score.metric} leaves out the tasks that lack it, such as {name}."
        return None
