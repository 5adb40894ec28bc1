"""Gathers the responses that have come in, so that one write to the journal stores many."""

import time
from collections.abc import Iterable

from evalsweep.orchestrator.store import responses
from evalsweep.orchestrator.store.database import Database
from evalsweep.workers.batches import Answers, size

_SAVE_SECONDS = 0.2


class UnsavedResponses:
    def __init__(self, database: Database, run_id: int) -> None:
        self._database = database
        self._run_id = run_id
        self._batches: list[tuple[responses.Scope, Answers]] = []
        self._saved_at = 0.0

    @property
    def count(self) -> int:
        return sum(size(batch.numbers) for _, batch in self._batches)

    def add(self, scope: responses.Scope, batches: Iterable[Answers]) -> None:
        self._batches += [(scope, batch) for batch in batches]

    def save_if_due(self) -> None:
        if time.monotonic() - self._saved_at >= _SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        if self._batches:
            responses.journal(self._database, self._run_id, self._batches)
            self._batches, self._saved_at = [], time.monotonic()
