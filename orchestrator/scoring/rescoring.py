"""Scores stored responses again by their tasks' present definitions. It needs no checkpoint, dataset or engine."""

import contextlib
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.forks import CallFailed
from evalsweep.orchestrator.outcome import Problems
from evalsweep.orchestrator.plan import scoring_files
from evalsweep.orchestrator.plan.prepare import code_of, group_keys, task_hash, variant
from evalsweep.orchestrator.plan.scoring_files import covering
from evalsweep.orchestrator.scoring.scorer import Scored, ScoreGroup, Scoring, score_watched
from evalsweep.orchestrator.store import records, results, sealed
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.memory import Memory
from evalsweep.orchestrator.store.records import Record
from evalsweep.orchestrator.task_process import TaskProcess
from evalsweep.orchestrator.text import label
from evalsweep.tasks.catalog import is_user_defined
from evalsweep.tasks.definitions import Group, Task
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.harness.lengths import at_lengths
from evalsweep.tasks.samples import thaw

_ASKS_OTHERWISE = "its prompts or generation settings have changed since."


class Rescorer:
    """Adds a result wherever a definition has changed. The one that it was made from stays."""

    def __init__(self, database: Database, process: TaskProcess, run: int, timeout: float, problems: Problems) -> None:
        self._database = database
        self._process = process
        self._run = run
        self._timeout = timeout
        self._problems = problems
        self._tags = results.tags_by_result(database)
        self._hashes: dict[str, str] = {}
        """It maps each stored task hash to the one that the present definition gives."""
        self.added: list[int] = []
        self.unchanged: set[int] = set()

    def rescore(self, stored: Sequence[Any], named: Sequence[Task | Group], announce: Callable[[str], None]) -> None:
        """`stored` are rows of results. `named` may have several definitions of one name, from different groups."""
        by_checkpoint, by_name = defaultdict(list), defaultdict(list)
        # Responses of weights that have since been replaced must not supersede those of the new ones.
        newest = {_series(row): row.fingerprint for row in sorted(stored, key=lambda row: row.id)}
        for row in stored:
            if row.fingerprint == newest[_series(row)]:
                by_checkpoint[row.model, row.checkpoint, row.fingerprint, row.engine_key].append(row)
        for definition in named:
            by_name[definition.name].append(definition)
        for rows in by_checkpoint.values():
            where = label(rows[0].model, rows[0].checkpoint, rows[0].step)
            announce(f"rescoring {where}")
            known = {row.task_hash: row for row in rows}
            present: dict[str, tuple[int, Record]] = {}
            faults: dict[str, InputError] = {}
            for row in sorted(rows, key=lambda row: (row.file is None, -row.id)):
                try:
                    self._rescore_result(row, by_name[row.task], known, present)
                except (CallFailed, InputError) as error:
                    faults[row.task] = error if isinstance(error, InputError) else InputError(str(error))
            done = {record.result["task"] for _, record in present.values()}
            for task, fault in faults.items():
                # Results of prompts that are history are no fault, beside one of today's.
                if task not in done or fault.cause != _ASKS_OTHERWISE:
                    cause = f"{task} could not be rescored for {where}: {fault.cause.rstrip('.')}."
                    self._problems.add(InputError(cause, fault.remedy or "Mend the task."))

    def _rescore_result(
        self, row: Any, named: Sequence[Task | Group], known: dict[str, Any], present: dict[str, tuple[int, Record]]
    ) -> None:
        store = self._database.folder
        old = records.read(store, row.record).named_as(row)
        lengths = [row.options["length"]] if "length" in row.options else None
        candidates = [sized for definition in named for sized in at_lengths(definition, lengths)]
        new = None
        if row.file is None:
            new = self._rescore_group(old, candidates, {*known, *present}, present)
        elif self._hashes.get(row.task_hash) not in {*known, *present}:
            tasks = [task for task in candidates if isinstance(task, Task)]
            exact = (task for task in tasks if task.prompting() == old.task["prompting"])
            if (task := next(exact, None) or next((task for task in tasks if _asks_alike(task, old)), None)) is None:
                raise InputError(_ASKS_OTHERWISE, "Run the sweep again, or if a group set them, name that with -t.")
            memory, is_watched = Memory(self._database), scoring_files.may_have(task)
            paths = scoring_files.recall(memory, task) if is_watched else []
            call = RescoreTask(store, task, old, {*known, *present}, paths, self._timeout)
            self._hashes[row.task_hash], new, paths = self._process.submit(call).result()
            if is_watched:
                scoring_files.remember(memory, task, paths)
        now = self._hashes[row.task_hash]
        if new:
            self.added.append(results.add(self._database, new, self._run))
            results.tag(self._database, self.added[-1:], self._tags.get(row.id, ()))
            present[now] = self.added[-1], new
        elif now not in present:
            self.unchanged.add(known[now].id)
            present[now] = known[now].id, records.read(store, known[now].record)

    def _rescore_group(
        self, old: Record, named: Sequence[Task | Group], known: set[str], present: dict[str, tuple[int, Record]]
    ) -> Record | None:
        hashes = [self._hashes.get(member, member) for member in old.task["members"]]
        # A member that has been superseded since is not scored again, and says nothing against the group.
        if hashes == old.task["members"] and any(one.digest() == old.task["definition"] for one in named):
            self._hashes[old.result["task_hash"]] = old.result["task_hash"]
            return None
        members = [present[member][1] for member in hashes if member in present]
        names = sorted(member.result["task"] for member in members)
        groups = (
            group
            for group in named
            if isinstance(group, Group) and sorted(task.name for task in group.tasks()) == names
        )
        if (group := next(groups, None)) is None:
            raise InputError(_ASKS_OTHERWISE, "Run the sweep again.")
        new_hash, new_variant = group_keys(
            group, [(member.result["task_hash"], member.result["variant"]) for member in members]
        )
        self._hashes[old.result["task_hash"]] = new_hash
        if new_hash in known:
            return None
        parts = {
            member.result["task"]: Scored(member.scores, member.result["truncated"], member.result["capped"])
            for member in members
        }
        scored = self._process.submit(ScoreGroup(group, parts, self._timeout)).result()
        name = records.new_name(old.result["fingerprint"], new_hash, ".json")
        new = scored.fill(old.rekeyed(new_hash, new_variant, definition=group.digest(), members=hashes), name)
        records.write(self._database.folder, new)
        return new


def _asks_alike(task: Task, old: Record) -> bool:
    """A group can give its tasks a number of examples or a tag. Neither changes what a stored response was asked."""
    rest = {name: value for name, value in task.config.items() if name not in ("num_fewshot", "tag")}
    counts = task.config.get("num_fewshot"), old.result["options"].get("fewshot")
    shots = [{}, *({"num_fewshot": count} for count in counts)]
    tags = [{}, {"tag": task.config.get("tag")}]
    spellings = (Task(task.name, rest | count | tag, task.folder) for count in shots for tag in tags)
    return task.digest() == old.task["definition"] or any(one.prompting() == old.task["prompting"] for one in spellings)


def _series(row: Any) -> tuple[str, ...]:
    return row.model, row.checkpoint, row.engine_key, row.task, repr(row.options)


@dataclass(frozen=True, slots=True)
class RescoreTask(Scoring[tuple[str, Record | None, list[str]]]):
    store: Path
    task: Task
    old: Record
    known: Collection[str]
    """The checkpoint already has a result for these task hashes."""
    scoring_paths: list[str] | None
    """The task is known to read these when it is scored. If that is unknown, it is scored to find out."""
    timeout: float

    @property
    def scorer(self) -> str:
        return self.task.name

    def in_fork(self, scratch: Path, tell: Callable[[Any], None]) -> tuple[str, Record | None, list[str]]:
        """Returns the present task hash, the new result if there is one, and the files that scoring reads."""
        old, options, paths = self.old, self.old.result["options"], self.scoring_paths
        samples, responses = scoring_files.stored_answers(self.store, old)
        code, side_files = self._code(thaw(samples[0].doc), samples[0].requests[0].prompt)
        keys = task_hash(code, samples), variant(code, old.task["data"], options), code
        if paths is not None and (new_hash := covering(keys[0], scoring_files.hashes(paths))) in self.known:
            return new_hash, None, paths
        scores, marks, read = score_watched(self.task, options, (samples, responses), side_files, paths or ())
        new_hash, new_variant, code = (covering(key, read) for key in keys)
        if new_hash in self.known:
            return new_hash, None, list(read)
        name = records.new_name(old.result["fingerprint"], new_hash, ".parquet")
        blank = old.rekeyed(new_hash, new_variant, definition=code)
        new = Scored(scores, old.result["truncated"], old.result["capped"], name).fill(blank, name)
        sealed.write(self.store, new, responses, marks)
        return new_hash, new, list(read)

    def _code(self, doc: Any, prompt: str) -> tuple[str, list[str]]:
        """Returns the hash of the definition, and the files that a user's task imports, as preparing would find."""
        from evalsweep.tasks.harness.data import redirect, side_files
        from evalsweep.tasks.harness.scoring import build_on

        if not is_user_defined(self.task):
            return self.task.digest(), []
        with tempfile.TemporaryDirectory(prefix="evalsweep-") as scratch, contextlib.ExitStack() as later:
            later.callback(setattr, tempfile, "tempdir", tempfile.tempdir)
            sources, before = redirect(None, Path(scratch), watch_files=True), set(sys.modules)
            text = build_on(self.task, [doc]).doc_to_text(doc)
            files = side_files(sources, self.task.folder, sys.modules.keys() - before)
        code = code_of(self.task.digest(), files)
        # One module often holds both the scorer and the function that writes the prompt.
        if code != self.old.task["definition"] and isinstance(text, str) and text.strip() not in prompt:
            raise InputError(_ASKS_OTHERWISE, "Run the sweep again.")
        return code, list(files)
