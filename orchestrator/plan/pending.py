"""Finds what one job has in the store, and what it still waits for. Pending work is derived here, and never stored."""

import statistics
from collections.abc import Iterable, Sequence

from evalsweep.orchestrator.plan.jobs import Job, PlannedResult
from evalsweep.orchestrator.scheduler.scheduler import PendingRequest
from evalsweep.orchestrator.store import responses, results, sealed, shards
from evalsweep.orchestrator.store.database import Database
from evalsweep.tasks.errors import InputError


class PendingRequests:
    def __init__(self, database: Database, job: Job, since: int) -> None:
        """Only what run `since` or a later one has stored counts."""
        self._database = database
        self._job = job
        self._waiting: dict[str, tuple[PlannedResult, ...]] = {}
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

    @property
    def all_results_are_stored(self) -> bool:
        return len(self.stored) == len(self._job.results)

    def find(self) -> list[PendingRequest]:
        """Returns the shards' requests, less the stored responses, with those first that should take longest."""
        missing = [planned for planned in self._job.results if planned.prepared and planned not in self.stored]
        answered = responses.read_keys(self._database, self.scope) if missing else set()
        requests: list[PendingRequest] = []
        long_answers: dict[str, int] = {}
        for planned in sorted(missing, key=lambda planned: "gen" not in planned.options):
            assert planned.prepared
            self.left[planned] = 0
            alone = (planned,)  # Most requests are of one task, and share this tuple.
            lengths = iter(self._long_answers(planned))
            for shard in planned.prepared.shards:
                for row, (key, sample, tokens) in enumerate(shards.read_index(self._database.folder, shard)):
                    length = next(lengths, 0)
                    if key in answered or planned in (others := self._waiting.get(key, ())):
                        continue
                    self._waiting[key] = (*others, planned) if others else alone
                    self.left[planned] += 1
                    if not others:
                        shared = 0 if "gen" in planned.options else _shared(requests, shard, sample, tokens)
                        requests.append(PendingRequest(key, shard, row, sample, tokens, shared))
                    if length:
                        long_answers[key] = length
        return sorted(requests, key=lambda request: -long_answers.get(request.key, 0)) if long_answers else requests

    def _long_answers(self, planned: PlannedResult) -> list[int]:
        """Returns the length of each request's latest answer from any checkpoint, or 0 unless that was unusually long.

        The others keep their order, in which they share shards and prefixes.
        """
        if "gen" not in planned.options:
            return []
        file = results.latest_file(self._database, planned.task.name, planned.variant)
        try:
            lengths = sealed.read_lengths(self._database.folder / file) if file else [0]
        except InputError:
            return []
        usual = 2 * statistics.median(lengths)
        return [length if length > usual else 0 for length in lengths]

    def answer(self, keys: Iterable[str]) -> list[PlannedResult]:
        """Notes that these requests are answered, and returns the tasks that this completes."""
        completed = []
        for key in keys:
            for planned in self._waiting.pop(key):
                self.left[planned] -= 1
                if not self.left[planned]:
                    completed.append(planned)
        return completed

    def waiting_for(self, key: str) -> tuple[PlannedResult, ...]:
        return self._waiting.get(key, ())


def _shared(earlier: Sequence[PendingRequest], shard: str, sample: int, tokens: int) -> int:
    """Estimates what a choice shares with the one before, without reading their text: all but the shorter one's end."""
    if earlier and (before := earlier[-1]).sample == sample and before.shard == shard:
        return max(0, min(tokens, before.tokens) - 1)
    return 0


def has_names_of(stored: results.Stored, job: Job, planned: PlannedResult) -> bool:
    """Tells whether the result was stored for this very checkpoint and variant, and not for a copy."""
    checkpoint = job.checkpoint
    return (stored.model, stored.checkpoint, stored.variant) == (checkpoint.model, checkpoint.name, planned.variant)
