"""What one job has in the store, and what it still waits for. Pending work is derived here, and never stored."""

import statistics
from collections.abc import Iterable

from evalsweep.orchestrator.plan.jobs import Job, PlannedResult
from evalsweep.orchestrator.scheduler.scheduler import PendingRequest
from evalsweep.orchestrator.store import responses, results, sealed, shards
from evalsweep.orchestrator.store.database import Database
from evalsweep.tasks.errors import InputError


class PendingRequests:
    def __init__(self, database: Database, job: Job, since: int) -> None:
        """Only what run `since` or a later one stored counts."""
        self._database = database
        self.job = job
        self.scope = responses.Scope(job.fingerprint, job.engine.key, since)
        self.stored: dict[PlannedResult, results.Stored] = {}
        """Results of these weights and settings, under this checkpoint's name or another."""
        self.left: dict[PlannedResult, int] = {}
        """For each task without a result, how many distinct requests are unanswered."""
        self._waiting: dict[str, tuple[PlannedResult, ...]] = {}
        by_hash: dict[str, list[results.Stored]] = {}
        for found in results.find(database, self.scope):
            by_hash.setdefault(found.task_hash, []).append(found)
        for item in job.items:
            if alike := by_hash.get(item.task_hash):
                self.stored[item] = next((found for found in alike if self.is_own(item, found)), alike[0])

    def is_own(self, item: PlannedResult, found: results.Stored) -> bool:
        checkpoint = self.job.checkpoint
        return (found.model, found.checkpoint, found.variant) == (checkpoint.model, checkpoint.name, item.variant)

    @property
    def complete(self) -> bool:
        return len(self.stored) == len(self.job.items)

    def expand(self) -> list[PendingRequest]:
        """The shards' requests, less the stored responses, with those first that should take longest."""
        items = [item for item in self.job.items if item.prepared and item not in self.stored]
        answered = responses.read_keys(self._database, self.scope) if items else set()
        units: list[PendingRequest] = []
        long: dict[str, int] = {}
        for item in sorted(items, key=lambda item: "gen" not in item.options):
            assert item.prepared
            self.left[item], alone = 0, (item,)
            lengths = iter(self._long_answers(item))
            for shard in item.prepared.shards:
                for row, (key, sample, tokens) in enumerate(shards.read_index(self._database.folder, shard)):
                    length = next(lengths, 0)
                    if key in answered or item in (others := self._waiting.get(key, ())):
                        continue
                    self._waiting[key] = (*others, item) if others else alone
                    self.left[item] += 1
                    if not others:
                        units.append(PendingRequest(key, shard, row, sample, tokens))
                    if length:
                        long[key] = length
        return sorted(units, key=lambda unit: -long.get(unit.key, 0)) if long else units

    def _long_answers(self, item: PlannedResult) -> list[int]:
        """Per request, the length of the latest answer to it from any checkpoint, or 0 unless that was unusually long.

        The others keep their order, in which they share shards and prefixes.
        """
        file = results.latest_file(self._database, item.task.name, item.variant) if "gen" in item.options else None
        try:
            lengths = sealed.read_lengths(self._database.folder / file) if file else [0]
        except InputError:
            return []
        usual = 2 * statistics.median(lengths)
        return [length if length > usual else 0 for length in lengths]

    def answer(self, keys: Iterable[str]) -> list[PlannedResult]:
        """Returns the tasks that this completes."""
        completed = []
        for key in keys:
            for item in self._waiting.pop(key):
                self.left[item] -= 1
                if not self.left[item]:
                    completed.append(item)
        return completed

    def waiting_for(self, key: str) -> tuple[PlannedResult, ...]:
        return self._waiting.get(key, ())
