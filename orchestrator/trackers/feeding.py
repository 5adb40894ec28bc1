"""Feeds scores to experiment trackers. One that fails or hangs costs only its own copy of them."""

import datetime
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent import futures
from importlib.util import find_spec
from pathlib import Path

from evalsweep.orchestrator.history import series
from evalsweep.orchestrator.store import training
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.queries import Row
from evalsweep.orchestrator.sweep.trackers import Target
from evalsweep.orchestrator.task_process import TaskProcess
from evalsweep.orchestrator.text import describe_options, is_numbered
from evalsweep.orchestrator.trackers.clients import Point, SendPoints
from evalsweep.tasks.errors import InputError

_RETRY_SECONDS = 60


class TrackerFeeds:
    def __init__(self, targets: Sequence[str], log: Path, on_error: Callable[[InputError], None]) -> None:
        self._feeds = []
        for target in dict.fromkeys(map(Target.parse, targets)):
            if find_spec(target.tracker):
                self._feeds.append(_Feed(target, log, on_error))
            else:
                remedy = f"Install evalsweep's `{target.tracker}` extra."
                on_error(InputError(f"{target.tracker} is not installed.", remedy))

    def __bool__(self) -> bool:
        return bool(self._feeds)

    def send(self, database: Database, rows: Sequence[Row]) -> None:
        """Queues the rows without waiting. Call it now and then with none, so that what was held back goes out."""
        steps = {} if all(map(series.has_number, rows)) else _numbered_steps(database)
        points = [point for row in rows for point in _points(row, steps.get(row["model"], ()))]
        for feed in self._feeds:
            feed.waiting += points
            feed.advance()

    def finish(self, timeout: float, is_interrupted: Callable[[], object] = lambda: False) -> None:
        deadline = time.monotonic() + timeout
        while [feed for feed in self._feeds if not feed.advance(to_end=True)]:
            if time.monotonic() > deadline or is_interrupted():
                break
            time.sleep(0.05)
        for feed in self._feeds:
            feed.close()


class _Feed:
    """Sends points to one tracker, one call at a time, and tries again some time after a failure."""

    def __init__(self, target: Target, log: Path, on_error: Callable[[InputError], None]) -> None:
        self._target = target
        self._on_error = on_error
        self._process = TaskProcess(log, trust_remote_code=False)
        self._sent: list[tuple[str, Point]] = []
        self._call: futures.Future[None] | None = None
        self._ending = False
        self._failed_at: float | None = None
        self.waiting: list[tuple[str, Point]] = []

    def advance(self, *, to_end: bool = False) -> bool:
        """Starts the next call if one is due, and returns whether the feed has ended."""
        if self._call and not self._call.done():
            return False
        if self._call and (error := self._call.exception()):
            if self._ending or self._failed_at is None:
                self._report(f"failed ({error})")
            self._failed_at = time.monotonic()
            self.waiting = self._sent + self.waiting
        self._call = None
        if self._ending:
            return True
        may_retry = self._failed_at is None or time.monotonic() - self._failed_at > _RETRY_SECONDS
        if to_end or (self.waiting and may_retry):
            runs = defaultdict(list)
            self._sent, self.waiting = self.waiting, []
            self._ending = to_end
            for run, point in self._sent:
                runs[run].append(point)
            self._call = self._process.submit(SendPoints(self._target, dict(runs), to_end))
        return False

    def close(self) -> None:
        if self._call:
            self._report("did not finish in time")
        self._process.close()

    def _report(self, what: str) -> None:
        remedy = "The scores are in the store, and `export --to` sends them again."
        self._on_error(InputError(f"{self._target} {what}.", remedy))


def _numbered_steps(database: Database) -> dict[str, set[int]]:
    steps = defaultdict(set)
    for model, checkpoint, step in training.places(database):
        if is_numbered(model, checkpoint, step):
            steps[model].add(step)
    return steps


def _points(row: Row, steps: Collection[int]) -> Iterator[tuple[str, Point]]:
    """Yields a score's points with their run. Names carry keys, since a tracker joins all of one name in a curve.

    A final save gets a run of its own, at its model's last step, unless it has a step that no checkpoint has.
    """
    model, step = row["model"], max(steps, default=0) if row["step"] is None else row["step"]
    if not series.has_number(row) and (row["step"] is None or step in steps):
        model = f"{model}@final" if steps and row["checkpoint"] == model else series.checkpoint_name(row)
    run = f"{model} {series.engine_name(row)} {row['engine_key'][:6]}"
    variant = " ".join(filter(None, [describe_options(row["options"]), row["variant"][:6]]))
    moment = datetime.datetime.fromisoformat(row["finished_at"]).timestamp()
    for group, value in ((row["task"], row["value"]), (f"{row['task']} stderr", row["stderr"])):
        if value is not None:
            name = f"{group.replace('/', '_')}/{series.metric_name(row)} {variant}".replace(",", "")
            yield run, Point(re.sub(r"[^\w ./-]", "_", name), step, value, moment)
