"""Gives a run's results their tags, and passes them on to its trackers."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from evalsweep.orchestrator.history import scores
from evalsweep.orchestrator.store import results
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.sweep.spec import Sweep
from evalsweep.orchestrator.trackers.feeding import TrackerFeeds

_FINISH_SECONDS = 120


class Publisher:
    def __init__(self, database: Database, sweep: Sweep, log: Path, notice: Callable[[str], None]) -> None:
        self._database = database
        self._tags = sweep.tag
        self._metrics = sweep.log_metric
        notice_once = functools.cache(notice)
        self._feeds = TrackerFeeds(sweep.log_to, log, lambda error: notice_once(str(error)))

    def publish(self, ids: Sequence[int]) -> None:
        results.tag(self._database, ids, self._tags)
        if self._feeds:
            rows = scores.of_results(self._database, ids, self._metrics) if ids else []
            self._feeds.send(self._database, [row for row in rows if not row["superseded"]])

    def finish(self, is_interrupted: Callable[[], object]) -> None:
        self._feeds.finish(_FINISH_SECONDS, is_interrupted)
