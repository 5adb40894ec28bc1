"""Finds result files and stores, and adds what is new in them."""

import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from evalsweep.orchestrator.exchange import (
    lighteval_details,
    lighteval_reader,
    lm_eval_reader,
    lm_eval_samples,
    merging,
    placing,
)
from evalsweep.orchestrator.exchange.placing import Found
from evalsweep.orchestrator.exchange.results_file import LoggedSample, TaskResult
from evalsweep.orchestrator.store import records, renames, results, runs, sealed, shards
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.queries import Row
from evalsweep.orchestrator.store.records import Record
from evalsweep.orchestrator.text import label, listed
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
        step_pattern: str | None = None,
    ) -> None:
        self._pattern = step_pattern
        self._store = store
        self._model = model
        self._tags = tags
        self._on_error = on_error
        self._notice = notice
        self._paths: dict[str, str] = {}
        self._taken: dict[int, Found] = {}
        """It has the file of this command that each result is known to be of."""
        self.failures = 0

    def take(self, paths: Sequence[Path]) -> list[Row]:
        """Imports what is new under these paths, and returns a row for each file or store that could be read."""
        sources: list[Found | Path] = []
        for root in (Path(os.path.expanduser(path)) for path in paths):  # noqa: PTH111
            before = len(sources), self.failures
            for path in _search(root, self._store):
                try:
                    sources += [path] if path.is_dir() else self._read(path, root)
                except InputError as error:
                    self._fail(error)
            if (len(sources), self.failures) == before:
                self._fail(InputError(f"{root} {'holds no results' if root.exists() else 'does not exist'}.", _REMEDY))
        # Which checkpoint a file is of can depend on the other files.
        placing.place(
            [found for found in sources if isinstance(found, Found)], self._model, self._pattern, self._notice
        )
        rows, given = [], [] if self._model else renames.read(self._store)
        for source in sources:
            if isinstance(source, Found):
                _follow(source, given)
            try:
                rows.append(self._import(source) if isinstance(source, Found) else self._merge(source))
            except InputError as error:
                self._fail(error)
        return rows

    def close(self) -> None:
        if "_run" in vars(self):
            runs.update(self._database, self._run, state="imported")
        if "_database" in vars(self):
            records.pack(self._store)
            self._database.close()

    @functools.cached_property
    def _database(self) -> Database:
        """Makes the store only when there is something to put in it."""
        return Database(self._store, create=True)

    @functools.cached_property
    def _run(self) -> int:
        return runs.start(self._database, {"import": True}, devices.versions(), devices.hardware(), forced=False)

    @functools.cached_property
    def _known(self) -> dict[str, list[results.Imported]]:
        return results.imported(self._database)

    def _fail(self, error: InputError) -> None:
        self.failures += 1
        self._on_error(error)

    def _merge(self, path: Path) -> Row:
        if path.resolve() == self._store.resolve():
            raise InputError(f"{path} is the store itself.", "Name the one to merge it into with --store.")
        self._run  # noqa: B018  While it lives, `gc` leaves alone the files that have no row yet.
        added, known = merging.merge(self._database, path, self._model, self._tags, self._fail, self._notice)
        vars(self).pop("_known", None)
        return {"path": str(path), "source": "evalsweep", "checkpoint": "", "added": added, "known": known}

    def _read(self, path: Path, root: Path) -> list[Found]:
        try:
            content = json.loads(read_text(path, _MOST_BYTES))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON ({error}).", "Copy it again.") from None
        readers = (lighteval_reader, lm_eval_reader) if isinstance(content, dict) else ()
        if (reader := next((reader for reader in readers if reader.recognises(content)), None)) is None:
            if not root.is_dir() or path.name.startswith("results"):
                raise InputError(f"{path} is not a results file of lm-eval or lighteval.", _REMEDY)
            return []
        try:
            found = Found(path, root, reader.read(path, content, self._model), digest(content))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(
                f"{path} cannot be imported ({summarise(error)}).", "Check that it is unchanged."
            ) from None
        if not found.file.results:
            raise InputError(f"{path} holds no score.", "Check that its run finished.")
        return [found]

    def _import(self, found: Found) -> Row:
        drafts = _records(found)
        self._check_name(found)
        added = self._add(found, drafts)
        row = {"path": str(found.path), "source": found.file.source}
        row["checkpoint"] = label(found.names.model, found.names.name, found.names.step)
        return row | {"added": added, "known": len(drafts) - added}

    def _add(self, found: Found, drafts: Sequence[Record]) -> int:
        """Returns how many results were new. A task and its groups are added again when its samples come later."""
        hashes: dict[int, str] = {}
        ids, added, hidden = [], 0, []
        for task, record in zip(found.file.results, drafts, strict=True):
            stored = functools.partial(self._stored, found, record)
            hash_without_samples = record.result["task_hash"]
            members = [hashes[id(member)] for member in task.members]
            task_hash = digest([hash_without_samples, members])
            is_upgrade = stored(hash_without_samples) or members
            logged = self._samples(found, task) if task.samples and not stored(task_hash) else []
            if logged and len(logged) < (size := task.scores[0].n or 0):
                self._notice(f"{task.samples} has only {len(logged):,} of the task's {size:,} samples.")
                task_hash = digest([task_hash, len(logged)])
            if not (logged or members or stored(task_hash)):
                task_hash = hash_without_samples
            hashes[id(task)] = task_hash
            if (result := stored(task_hash)) is None:
                if not is_upgrade and results.has_current(self._database, record):
                    hidden.append(task.task)
                result = self._write(record.rekeyed(task_hash, record.result["variant"], members=members), logged)
                names = found.names.model, found.names.name, found.names.step
                self._known.setdefault(task_hash, []).append(results.Imported(result, *names))
                self._taken[result] = found
                added += 1
            ids.append(result)
        results.tag(self._database, ids, self._tags)
        if hidden:
            self._notice(
                f"{found.path} has {listed(hidden, 3)} for {label(*names)}, as an earlier import has. The older is "
                "superseded, and shown only by `scores --all`.\n"
                "If they are of different checkpoints, import their folders in one command, or name each with --model."
            )
        return added

    def _stored(self, found: Found, record: Record, task_hash: str) -> int | None:
        """Returns the result if it has been imported. One that was named less well then gets today's names."""
        names, known = found.names, self._known.get(task_hash, [])
        wanted = names.model, names.name, names.step
        own_names = (
            [names.run, names.model] if self._model else [names.run, found.file.name, *Path(found.file.name).parts]
        )
        for place, row in sorted(enumerate(known), key=lambda pair: pair[1][1:3] != wanted[:2]):
            is_alike = row.model in own_names or (not self._model and row.model.startswith(f"{names.run}-"))
            is_vague = row.step is None or row.model == row.checkpoint or self._pattern
            is_free = self._taken.get(row.id, found) is found
            if row[1:3] == wanted[:2] or (is_alike and is_free and (is_vague or names.step is None)):
                if row[1:] != wanted and found.is_told_apart and is_vague:
                    results.move_imported(self._database, row.id, record)
                    known[place] = results.Imported(row.id, *wanted)
                self._taken[row.id] = found
                return row.id
        return None

    def _check_name(self, found: Found) -> None:
        """Refuses to make one curve of two training runs. With --model, only this command's files are compared."""
        names, path = found.names, found.model_path
        if self._model:
            other = self._paths.setdefault(f"{names.model}@{names.name}", path)
        else:
            earlier = results.imported_paths(self._database, names.model)
            others = (other for other in earlier if not other.startswith(names.origin))
            other = path if path in earlier else next(others, path)
        if other != path:
            raise InputError(
                f"{found.path}: {path} and {other} would both be {names.model}.",
                "Import it on its own, with --model: a new name, or the same if it is the same run.",
            )

    def _samples(self, found: Found, task: TaskResult) -> list[LoggedSample]:
        assert task.samples
        filters = list(dict.fromkeys(score.filter for score in task.scores))
        try:
            if found.file.source == "lighteval":
                return lighteval_details.read(task.samples)
            return lm_eval_samples.read(task.samples, filters, task.options.get("length"))
        except InputError as error:
            self._fail(error)
            return []

    def _write(self, record: Record, logged: Sequence[LoggedSample]) -> int:
        run = self._run  # Starting it makes the store's folder.
        result = record.result
        name = records.new_name(result["fingerprint"], result["task_hash"], ".parquet" if logged else ".json")
        record = dataclasses.replace(record, name=name)
        if logged:
            names = shards.write(
                self._store,
                ((entry.sample, entry.sample.request_keys(), [0] * len(entry.responses)) for entry in logged),
            )
            scores = record.scores
            # lighteval writes no count where a limit was set, and lm-eval none for one of RULER's lengths.
            if "length" in result["options"] or result["source"] == "lighteval":
                scores = [dataclasses.replace(score, n=score.n or len(logged)) for score in scores]
            record = dataclasses.replace(record, sealed=name, task=record.task | {"shards": names}, scores=scores)
            responses = [entry.responses for entry in logged]
            sealed.write(self._store, record, responses, [entry.marks for entry in logged])
        else:
            records.write(self._store, record)
        return results.add(self._database, record, run, outdated=results.has_newer(self._database, record))


def _follow(found: Found, given: Sequence[renames.Rename]) -> None:
    """Gives a file the name that its model has been renamed to."""
    names = found.names
    for origin in (found.model_path, names.origin):
        model, checkpoint = renames.applied(given, names.model, names.name, origin)
        if model != names.model:
            found.names = dataclasses.replace(names, run=model, branch="", name=checkpoint)


def _search(path: Path, destination: Path) -> Iterator[Path]:
    """Yields the stores and JSON files under a path. A file of samples stands for the results beside it."""
    if path.is_file():
        if path.name == "results.db":
            yield path.parent
        elif path.suffix == ".jsonl":
            yield from sorted(path.parent.glob(f"*_{path.stem.rpartition('_')[2]}.json"))
        elif path.suffix == ".parquet":
            yield from itertools.islice(lighteval_details.results_of(path), 1)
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


def _records(found: Found) -> list[Record]:
    """Makes records without samples. Their keys hash names, where a run's hash files, so that no run reuses them."""
    file, model, checkpoint, content_hash = found.file, found.names.model, found.names.name, found.content_hash
    shared: Row = {"model": model, "checkpoint": checkpoint, "step": found.names.step, "path": found.model_path}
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
