"""Keeps track of the files that a user's task reads only when it is scored. Their content is part of its keys.

They are known only once it has been scored. So the store remembers their paths, and each plan hashes them anew.
"""

import contextlib
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from evalsweep.orchestrator.forks import forked
from evalsweep.orchestrator.store import records, sealed, shards
from evalsweep.orchestrator.store.memory import Memory
from evalsweep.orchestrator.store.records import Record
from evalsweep.tasks.catalog import is_user_defined
from evalsweep.tasks.definitions import Task
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.keys import digest
from evalsweep.tasks.requests import Response
from evalsweep.tasks.samples import Sample
from evalsweep.workers.checkpoint.files import File, digest_file

Hashes = dict[str, str]
"""It maps each path to its file's SHA-256, or to a hash of a folder's names. That is empty if nothing is there."""

_SECONDS = 1800


def may_have(task: Task) -> bool:
    return is_user_defined(task) and bool(task.modules())


def recall(memory: Memory, task: Task) -> list[str] | None:
    """Returns the paths, or None if the store has not watched the task being scored."""
    paths: list[str] | None = memory.recall(_key(task))
    return paths


def remember(memory: Memory, task: Task, paths: Iterable[str]) -> None:
    known = recall(memory, task)
    if (together := sorted({*(known or ()), *paths})) != known:
        memory.remember(_key(task), together)


def _key(task: Task) -> list[str]:
    return ["scoring files", task.digest(), str(task.folder)]


def hashes(paths: Iterable[str], memory: Memory | None = None) -> Hashes:
    found = dict.fromkeys(paths, "")
    for path in found:
        file = File(str(Path(path).absolute()))
        with contextlib.suppress(InputError, OSError):
            if Path(path).is_dir():
                found[path] = digest(sorted(entry.name for entry in Path(path).glob("[!._]*")))
            else:
                found[path] = (memory.digest({path: file})[path] if memory else digest_file(file)).sha256
    return found


def covering(key: str, files: Hashes) -> str:
    """Returns a key that covers these files too. Without files it is the key as it was."""
    contents = [files[path] for path in sorted(files) if files[path]]
    return digest([key, contents]) if contents else key


def stored_answers(store: Path, record: Record) -> tuple[list[Sample], list[list[Response]]]:
    samples = [sample for shard in record.task["shards"] for sample, _ in shards.read_samples(store, shard)]
    stream = sealed.read_responses(store / str(record.sealed))
    return samples, [list(itertools.islice(stream, len(sample.requests))) for sample in samples]


@dataclass(frozen=True, slots=True)
class FindScoringFiles:
    """Scores a stored result again only to see what is read. Version 0.1 did not watch, and nor has a rebuilt store."""

    store: Path
    task: Task
    record: str
    side_files: list[str]

    def run(self) -> list[str]:
        from evalsweep.tasks.harness.scoring import score_task
        from evalsweep.tasks.harness.scoring_files import ScoringWatch

        def watch_scoring(_: Path) -> list[str]:
            record = records.read(self.store, self.record)
            samples, responses = stored_answers(self.store, record)
            watch = ScoringWatch(self.task)
            with contextlib.suppress(Exception):  # What it has read by then has changed, and the run will tell.
                score_task(self.task, record.result["options"], samples, responses)
            return watch.files(self.side_files)

        return forked(watch_scoring, _SECONDS)
