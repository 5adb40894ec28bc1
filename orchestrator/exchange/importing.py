"""Finds result files and stores, and adds what is new in them."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from evalsweep.orchestrator.checkpoints.discovery import Checkpoint, as_named
from evalsweep.orchestrator.exchange import lighteval_reader, lm_eval_reader, lm_eval_samples, merging
from evalsweep.orchestrator.exchange.foreign import Finding, Foreign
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
        problem: Callable[[str], None],
        notice: Callable[[str], None],
    ) -> None:
        self._store = store
        self._model = model
        self._tags = tags
        self._problem = problem
        self._notice = notice
        self._paths: dict[str, str] = {}
        self.failures = 0

    def take(self, paths: Sequence[Path]) -> list[Row]:
        """Returns a row for each file or store that could be read."""
        rows: list[Row] = []
        for given in paths:
            before = len(rows), self.failures
            for path in _search(Path(os.path.expanduser(given)), self._store):  # noqa: PTH111
                try:
                    rows += [self._merge(path)] if path.is_dir() else self._file(path, is_named=not given.is_dir())
                except InputError as error:
                    self._fail(str(error))
            if (len(rows), self.failures) == before:
                self._fail(f"{given} {'holds no results' if given.exists() else 'does not exist'}.\n{_REMEDY}")
        return rows

    def close(self) -> None:
        if "_run" in vars(self):
            runs.update(self._database, self._run, state="imported")
        if "_database" in vars(self):
            self._database.close()

    @functools.cached_property
    def _database(self) -> Database:
        """Made only when there is something to put in it."""
        return Database(self._store, create=True)

    @functools.cached_property
    def _run(self) -> int:
        return runs.start(self._database, {"import": True}, devices.versions(), devices.hardware(), forced=False)

    def _fail(self, text: str) -> None:
        self.failures += 1
        self._problem(text)

    def _merge(self, path: Path) -> Row:
        if path.resolve() == self._store.resolve():
            raise InputError(f"{path} is the store itself.", "Name the one to merge it into with --store.")
        self._run  # noqa: B018  While it lives, `gc` leaves alone the files that have no row yet.
        added, known = merging.merge(self._database, path, self._tags, self._fail)
        return {"path": str(path), "source": "evalsweep", "checkpoint": "", "added": added, "known": known}

    def _file(self, path: Path, *, is_named: bool) -> list[Row]:
        try:
            content = json.loads(read_text(path, _MOST_BYTES, None, None))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON ({error}).", "Copy it again.") from None
        readers = (
            own for own in (lighteval_reader, lm_eval_reader) if isinstance(content, dict) and own.recognises(content)
        )
        if (reader := next(readers, None)) is None:
            if is_named or path.name.startswith("results"):
                raise InputError(f"{path} is not a results file of lm-eval or lighteval.", _REMEDY)
            return []
        try:
            found: Foreign = reader.read(path, content, self._model)
            named = as_named(found.name, found.revision)
            blanks = _records(found, named, digest(content), self._model)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(
                f"{path} cannot be imported ({summarise(error)}).", "Check that it is unchanged."
            ) from None
        if not blanks:
            raise InputError(f"{path} holds no score.", "Check that its run finished.")
        self._check_name(path, named, blanks[0].result)
        added, first = self._add(found, blanks), blanks[0].result
        name = label(first["model"], first["checkpoint"], first["step"])
        return [
            {
                "path": str(path),
                "source": found.source,
                "checkpoint": name,
                "added": added,
                "known": len(blanks) - added,
            }
        ]

    def _add(self, found: Foreign, blanks: Sequence[Record]) -> int:
        """A task that was imported without its samples is added again when they come, and so are its groups."""
        database, first = self._database, blanks[0].result
        known = {
            own.task_hash: own.id for own in results.find(database, Scope(first["fingerprint"], first["engine_key"]))
        }
        before, hashes = len(known), dict[int, str]()
        for finding, record in zip(found.findings, blanks, strict=True):
            bare, members = record.result["task_hash"], [hashes[id(own)] for own in finding.members]
            task_hash = digest([bare, members])
            logged = self._samples(finding) if finding.samples and task_hash not in known else []
            if logged and len(logged) < (size := finding.scores[0].n or 0):
                self._notice(f"{finding.samples} has only {len(logged):,} of the task's {size:,} samples.")
                task_hash = digest([task_hash, len(logged)])
            hashes[id(finding)] = task_hash = task_hash if logged or members or task_hash in known else bare
            if task_hash not in known:
                result, task = record.result | {"task_hash": task_hash}, record.task | {"members": members}
                known[task_hash] = self._write(dataclasses.replace(record, result=result, task=task), logged)
        results.tag(database, [known[own] for own in hashes.values()], self._tags)
        return len(known) - before

    def _check_name(self, path: Path, named: Checkpoint, result: Row) -> None:
        """Two training runs must not become one curve. With --model, the user vouches for all but this command's."""
        if self._model:
            other = self._paths.setdefault(result["checkpoint"], named.path)
        else:
            known = results.imported_paths(self._database, named.model)
            others = [] if named.path in known else (own for own in known if not own.startswith(named.origin))
            other = next(iter(others), named.path)
        if other != named.path:
            raise InputError(
                f"{path}: {named.path} and {other} would both be {result['model']}.",
                "Import it on its own, with --model: a new name, or the same if it is the same run.",
            )

    def _samples(self, finding: Finding) -> list[lm_eval_samples.Logged]:
        assert finding.samples
        filters = list(dict.fromkeys(score.filter for score in finding.scores))
        try:
            return lm_eval_samples.read(finding.samples, filters, finding.options.get("length"))
        except InputError as error:
            self._fail(str(error))
            return []

    def _write(self, record: Record, logged: Sequence[lm_eval_samples.Logged]) -> int:
        run, result = self._run, record.result
        name = records.new_name(result["fingerprint"], result["task_hash"], ".parquet" if logged else ".json")
        record = dataclasses.replace(record, name=name)
        if logged:
            names = shards.write(self._store, ((own.sample, [0] * len(own.responses)) for own in logged))
            scores = record.scores
            if "length" in result["options"] and (only := scores[0]).n is None:
                scores = [dataclasses.replace(only, n=len(logged))]
            record = dataclasses.replace(record, sealed=name, task=record.task | {"shards": names}, scores=scores)
            sealed.write(self._store, record, [own.responses for own in logged], [own.marks for own in logged])
        else:
            records.write(self._store, record)
        return results.add(self._database, record, run, outdated=results.has_newer(self._database, record))


def _search(path: Path, own_store: Path) -> Iterator[Path]:
    """Stores, and JSON files. A file of samples stands for the results beside it."""
    if path.is_file():
        siblings = path.parent.glob(f"*_{path.stem.rpartition('_')[2]}.json") if path.suffix == ".jsonl" else [path]
        yield from [path.parent] if path.name == "results.db" else sorted(siblings)
    for folder, children, names in os.walk(path):
        if "results.db" in names:
            children.clear()
            yield from [Path(folder)] if Path(folder) == path or Path(folder).resolve() != own_store.resolve() else []
            continue
        children[:] = sorted(own for own in children if own == ".evalsweep" or not own.startswith("."))
        yield from (Path(folder, name) for name in sorted(names) if name.lower().endswith(".json") and name[0] != ".")


def _records(found: Foreign, named: Checkpoint, content: str, renamed: str | None) -> list[Record]:
    """Their keys are hashes of names, where a run's are hashes of files. So no run takes them for its own."""
    model, checkpoint, step, path = named.model, named.name, named.step, named.path
    model, checkpoint = renamed or model, renamed if renamed and checkpoint == model else checkpoint
    about: Row = {"model": model, "checkpoint": checkpoint, "step": step, "path": path, "source": found.source}
    about |= {"fingerprint": digest(["imported", model, checkpoint]), "engine_key": digest(found.engine)}
    about |= {"window": None, "truncated": None, "capped": None, "finished_at": found.finished_at}
    blanks = []
    for own in found.findings:
        options = plain(own.options)
        variant = digest([found.engine["tool"], own.task, options, own.definition])
        result = about | {
            "task": own.task,
            "task_hash": digest([content, variant]),
            "variant": variant,
            "options": options,
        }
        task: Row = {"definition": variant, "data": None, "prompting": None, "total": own.total}
        task |= {"shards": [], "members": []}
        blanks.append(Record("", result, {}, found.engine, task, own.scores, None))
    return blanks
