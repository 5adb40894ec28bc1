"""Finds result files and stores, and adds what is new in them."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from evalsweep.orchestrator.checkpoints.discovery import Checkpoint, as_named
from evalsweep.orchestrator.exchange import lighteval_reader, lm_eval_reader, lm_eval_samples, merging
from evalsweep.orchestrator.exchange.results_file import ResultsFile, TaskResult
from evalsweep.orchestrator.store import records, results, runs, sealed, shards
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.queries import Row
from evalsweep.orchestrator.store.records import Record
from evalsweep.orchestrator.store.responses import Scope
from evalsweep.orchestrator.text import label
from evalsweep.tasks.errors import InputError, summarise
from evalsweep.tasks.keys import digest
from evalsweep.tasks.scores import plain
from evalsweep.tasks.text_files import read_text
from evalsweep.workers import devices

_MOST_BYTES = 256 << 20
_REMEDY = "Name a results file of lm-eval or lighteval, a folder of them, or a store."


class Importer:
    def __init__(
        self,
        store: Path,
        model: str | None,
        tags: Sequence[str],
        on_error: Callable[[InputError], None],
        notice: Callable[[str], None],
    ) -> None:
        self._store = store
        self._model = model
        self._tags = tags
        self._on_error = on_error
        self._notice = notice
        self._paths: dict[str, str] = {}
        self.failures = 0

    def take(self, paths: Sequence[Path]) -> list[Row]:
        """Imports what is new under these paths, and returns a row for each file or store that could be read."""
        rows: list[Row] = []
        for root in paths:
            before = len(rows), self.failures
            for path in _search(Path(os.path.expanduser(root)), self._store):  # noqa: PTH111
                try:
                    if path.is_dir():
                        rows.append(self._merge(path))
                    elif row := self._import_file(path, is_named=not root.is_dir()):
                        rows.append(row)
                except InputError as error:
                    self._fail(error)
            if (len(rows), self.failures) == before:
                self._fail(InputError(f"{root} {'holds no results' if root.exists() else 'does not exist'}.", _REMEDY))
        return rows

    def close(self) -> None:
        if "_run" in vars(self):
            runs.update(self._database, self._run, state="imported")
        if "_database" in vars(self):
            self._database.close()

    @functools.cached_property
    def _database(self) -> Database:
        """Makes the store only when there is something to put in it."""
        return Database(self._store, create=True)

    @functools.cached_property
    def _run(self) -> int:
        return runs.start(self._database, {"import": True}, devices.versions(), devices.hardware(), forced=False)

    def _fail(self, error: InputError) -> None:
        self.failures += 1
        self._on_error(error)

    def _merge(self, path: Path) -> Row:
        if path.resolve() == self._store.resolve():
            raise InputError(f"{path} is the store itself.", "Name the one to merge it into with --store.")
        self._run  # noqa: B018  While it lives, `gc` leaves alone the files that have no row yet.
        added, known = merging.merge(self._database, path, self._tags, self._fail)
        return {"path": str(path), "source": "evalsweep", "checkpoint": "", "added": added, "known": known}

    def _import_file(self, path: Path, *, is_named: bool) -> Row | None:
        try:
            content = json.loads(read_text(path, _MOST_BYTES))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON ({error}).", "Copy it again.") from None
        readers = (lighteval_reader, lm_eval_reader) if isinstance(content, dict) else ()
        if (reader := next((reader for reader in readers if reader.recognises(content)), None)) is None:
            if is_named or path.name.startswith("results"):
                raise InputError(f"{path} is not a results file of lm-eval or lighteval.", _REMEDY)
            return None
        try:
            file: ResultsFile = reader.read(path, content, self._model)
            named = as_named(file.name, file.revision)
            drafts = _records(file, named, digest(content), self._model)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(
                f"{path} cannot be imported ({summarise(error)}).", "Check that it is unchanged."
            ) from None
        if not drafts:
            raise InputError(f"{path} holds no score.", "Check that its run finished.")
        first = drafts[0].result
        self._check_name(path, named, first)
        added = self._add(file, drafts)
        row = {"path": str(path), "source": file.source}
        row["checkpoint"] = label(first["model"], first["checkpoint"], first["step"])
        return row | {"added": added, "known": len(drafts) - added}

    def _add(self, file: ResultsFile, drafts: Sequence[Record]) -> int:
        """Returns how many results were new. A task and its groups are added again when its samples come later."""
        first = drafts[0].result
        stored = results.find(self._database, Scope(first["fingerprint"], first["engine_key"]))
        ids = {result.task_hash: result.id for result in stored}
        before = len(ids)
        hashes: dict[int, str] = {}
        for task, record in zip(file.results, drafts, strict=True):
            hash_without_samples = record.result["task_hash"]
            members = [hashes[id(member)] for member in task.members]
            task_hash = digest([hash_without_samples, members])
            logged = self._samples(task) if task.samples and task_hash not in ids else []
            if logged and len(logged) < (size := task.scores[0].n or 0):
                self._notice(f"{task.samples} has only {len(logged):,} of the task's {size:,} samples.")
                task_hash = digest([task_hash, len(logged)])
            if not (logged or members or task_hash in ids):
                task_hash = hash_without_samples
            hashes[id(task)] = task_hash
            if task_hash not in ids:
                result = record.result | {"task_hash": task_hash}
                whole = dataclasses.replace(record, result=result, task=record.task | {"members": members})
                ids[task_hash] = self._write(whole, logged)
        results.tag(self._database, [ids[task_hash] for task_hash in hashes.values()], self._tags)
        return len(ids) - before

    def _check_name(self, path: Path, named: Checkpoint, result: Row) -> None:
        """Refuses to make one curve of two training runs. With --model, only this command's files are compared."""
        if self._model:
            other = self._paths.setdefault(result["checkpoint"], named.path)
        else:
            earlier = results.imported_paths(self._database, named.model)
            others = (other for other in earlier if not other.startswith(named.origin))
            other = named.path if named.path in earlier else next(others, named.path)
        if other != named.path:
            raise InputError(
                f"{path}: {named.path} and {other} would both be {result['model']}.",
                "Import it on its own, with --model: a new name, or the same if it is the same run.",
            )

    def _samples(self, task: TaskResult) -> list[lm_eval_samples.LoggedSample]:
        assert task.samples
        filters = list(dict.fromkeys(score.filter for score in task.scores))
        try:
            return lm_eval_samples.read(task.samples, filters, task.options.get("length"))
        except InputError as error:
            self._fail(error)
            return []

    def _write(self, record: Record, logged: Sequence[lm_eval_samples.LoggedSample]) -> int:
        run = self._run  # Starting it makes the store's folder.
        result = record.result
        name = records.new_name(result["fingerprint"], result["task_hash"], ".parquet" if logged else ".json")
        record = dataclasses.replace(record, name=name)
        if logged:
            names = shards.write(self._store, ((entry.sample, [0] * len(entry.responses)) for entry in logged))
            scores = record.scores
            if "length" in result["options"] and (score := scores[0]).n is None:
                scores = [dataclasses.replace(score, n=len(logged))]
            record = dataclasses.replace(record, sealed=name, task=record.task | {"shards": names}, scores=scores)
            responses = [entry.responses for entry in logged]
            sealed.write(self._store, record, responses, [entry.marks for entry in logged])
        else:
            records.write(self._store, record)
        return results.add(self._database, record, run, outdated=results.has_newer(self._database, record))


def _search(path: Path, destination: Path) -> Iterator[Path]:
    """Yields the stores and JSON files under a path. A file of samples stands for the results beside it."""
    if path.is_file():
        if path.name == "results.db":
            yield path.parent
        elif path.suffix == ".jsonl":
            yield from sorted(path.parent.glob(f"*_{path.stem.rpartition('_')[2]}.json"))
        else:
            yield path
    for folder, children, names in os.walk(path):
        if "results.db" in names:
            children.clear()
            if Path(folder) == path or Path(folder).resolve() != destination.resolve():
                yield Path(folder)
            continue
        children[:] = sorted(child for child in children if child == ".evalsweep" or not child.startswith("."))
        yield from (Path(folder, name) for name in sorted(names) if name.lower().endswith(".json") and name[0] != ".")


def _records(file: ResultsFile, named: Checkpoint, content_hash: str, renamed: str | None) -> list[Record]:
    """Makes records without samples. Their keys hash names, where a run's hash files, so that no run reuses them."""
    model = renamed or named.model
    checkpoint = model if named.name == named.model else named.name
    shared: Row = {"model": model, "checkpoint": checkpoint, "step": named.step, "path": named.path}
    shared["source"] = file.source
    shared |= {"fingerprint": digest(["imported", model, checkpoint]), "engine_key": digest(file.engine)}
    shared |= {"window": None, "truncated": None, "capped": None, "finished_at": file.finished_at}
    drafts = []
    for imported in file.results:
        options = plain(imported.options)
        variant = digest([file.engine["tool"], imported.task, options, imported.definition])
        result = shared | {"task": imported.task, "task_hash": digest([content_hash, variant])}
        result |= {"variant": variant, "options": options}
        task: Row = {"definition": variant, "data": None, "prompting": None, "total": imported.total}
        task |= {"shards": [], "members": []}
        drafts.append(Record("", result, {}, file.engine, task, imported.scores, None))
    return drafts
