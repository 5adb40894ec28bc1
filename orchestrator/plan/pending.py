"""Finds what one job has in the store, and what it still waits for. Pending work is derived here, and never stored."""

import functools
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalsweep.orchestrator.plan.jobs import Job, PlannedResult
from evalsweep.orchestrator.store import responses, results, sealed
from evalsweep.orchestrator.store.database import Database
from evalsweep.tasks.errors import InputError

if TYPE_CHECKING:
    from evalsweep.orchestrator.plan.index import RequestIndex

_INDEXES_HELD = 4

Indexes = Callable[[tuple[tuple[tuple[str, ...], bool], ...]], "RequestIndex"]


def indexes_of(store: Path) -> Indexes:
    """Returns what gives a list of tasks its index. Most of a sweep's checkpoints want the same one."""

    @functools.lru_cache(_INDEXES_HELD)
    def index(tasks: Sequence[tuple[tuple[str, ...], bool]]) -> "RequestIndex":
        from evalsweep.orchestrator.plan.index import IndexedTask, RequestIndex

        return RequestIndex(store, [IndexedTask(*task) for task in tasks])

    return index


class PendingRequests:
    index: "RequestIndex"
    """It numbers the requests, once `find` has found some."""

    def __init__(self, database: Database, job: Job, since: int) -> None:
        """Only what run `since` or a later one has stored counts."""
        self._database = database
        self._job = job
        self.scope = responses.Scope(*job.response_keys, since)
        self.stored: dict[PlannedResult, results.Stored] = {}
        """These results have the job's weights and settings, under this checkpoint's name or another."""
        self.left: dict[PlannedResult, int] = {}
        """For each task without a result, it counts the distinct requests that are unanswered."""
        by_hash: dict[str, list[results.Stored]] = {}
        for stored in results.find(database, self.scope):
            by_hash.setdefault(stored.task_hash, []).append(stored)
        for planned in job.results:
            if alike := by_hash.get(planned.task_hash):
                self.stored[planned] = next(
                    (stored for stored in alike if has_names_of(stored, job, planned)), alike[0]
                )
        missing = (planned for planned in job.results if planned.prepared and planned not in self.stored)
        self._missing = sorted(missing, key=lambda planned: "gen" not in planned.options)

    @property
    def all_results_are_stored(self) -> bool:
        return len(self.stored) == len(self._job.results)

    @property
    def dialogues(self) -> list[PlannedResult]:
        """Lists those that have no result. What they still lack shows only when they are run."""
        return [planned for planned in self._job.results if planned.dialogue and planned not in self.stored]

    def find(self, indexes: Indexes, foreseen: Sequence[Any] = ()) -> list[range]:
        """Returns the shards' requests, less the stored responses, with those first that should take longest.

        `foreseen` has Arrow arrays of further keys that count as answered.
        """
        if not self._missing:
            return []
        self.index = indexes(
            tuple(
                (tuple(planned.prepared.shards), "gen" in planned.options)
                for planned in self._missing
                if planned.prepared
            )
        )
        long_answers = {
            (task, place): length
            for task, planned in enumerate(self._missing)
            for place, length in self._long_answers(planned).items()
        }
        answered = [*responses.read_keys(self._database, self.scope), *foreseen]
        requests = self.index.pending(answered, sorted(long_answers, key=lambda request: -long_answers[request]))
        counts = self.index.count_by_task(requests)
        self.left = {planned: counts[task] for task, planned in enumerate(self._missing)}
        return requests

    def _long_answers(self, planned: PlannedResult) -> dict[int, int]:
        """Returns the places and lengths of the task's latest answers, from any checkpoint, that were unusually long.

        The others keep their order, in which they share shards and prefixes.
        """
        if "gen" not in planned.options:
            return {}
        file = results.latest_file(self._database, planned.task.name, planned.variant)
        try:
            lengths = sealed.read_lengths(self._database.folder / file) if file else [0]
        except InputError:
            return {}
        usual = 2 * statistics.median(lengths)
        return {place: length for place, length in enumerate(lengths) if length > usual}

    def answer(self, requests: Iterable[range]) -> list[PlannedResult]:
        """Notes that these requests are answered, and returns the tasks that this completes."""
        completed = []
        for task, count in sorted(self.index.count_by_task(requests).items()):
            self.left[planned := self._missing[task]] -= count
            if not self.left[planned]:
                completed.append(planned)
        return completed

    def waiting_for(self, number: int) -> list[PlannedResult]:
        return [self._missing[task] for task in self.index.count_by_task([range(number, number + 1)])]


def has_names_of(stored: results.Stored, job: Job, planned: PlannedResult) -> bool:
    """Tells whether the result was stored for this very checkpoint and variant, and not for a copy."""
    checkpoint = job.checkpoint
    return (stored.model, stored.checkpoint, stored.variant) == (checkpoint.model, checkpoint.name, planned.variant)
