"""Feeds scores to experiment trackers. One that fails or hangs costs only its own copy of them."""

import datetime
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from importlib.util import find_spec
from pathlib import Path

from evalsweep.orchestrator.history import series
from evalsweep.orchestrator.store.queries import Row
from evalsweep.orchestrator.sweep.trackers import Target
from evalsweep.orchestrator.task_process import TaskProcess
from evalsweep.orchestrator.text import describe_options
from evalsweep.orchestrator.trackers.clients import Log, Point

_RETRY_SECONDS = 60


class Tracking:
    def __init__(self, targets: Sequence[str], log: Path, fault: Callable[[str], None]) -> None:
        self._feeds = []
        for target in dict.fromkeys(map(Target.parse, targets)):
            if find_spec(target.tracker):
                self._feeds.append(_Feed(target, log, fault))
            else:
                fault(f"{target.tracker} is not installed.\nInstall evalsweep's `{target.tracker}` extra.")

    def __bool__(self) -> bool:
        return bool(self._feeds)

    def send(self, rows: Sequence[Row]) -> None:
        """Never waits. Call it now and then, also with no rows, so that what was held back goes out."""
        points = [point for row in rows for point in _points(row)]
        for feed in self._feeds:
            feed.waiting += points
            feed.advance()

    def finish(self, patience: float, is_interrupted: Callable[[], object] = lambda: False) -> None:
        deadline = time.monotonic() + patience
        while [own for own in self._feeds if not own.advance(to_end=True)]:
            if time.monotonic() > deadline or is_interrupted():
                break
            time.sleep(0.05)
        for feed in self._feeds:
            feed.close()


class _Feed:
    def __init__(self, target: Target, log: Path, fault: Callable[[str], None]) -> None:
        self._target = target
        self._fault = fault
        self._process = TaskProcess(log, trust_remote_code=False)
        self._sent: list[tuple[str, Point]] = []
        self._errand: futures.Future[None] | None = None
        self._ending = False
        self._failed_at: float | None = None
        self.waiting: list[tuple[str, Point]] = []

    def advance(self, *, to_end: bool = False) -> bool:
        """Returns whether it has ended."""
        if self._errand and not self._errand.done():
            return False
        if self._errand and (error := self._errand.exception()):
            if self._ending or self._failed_at is None:
                self._tell(f"failed ({error})")
            self._failed_at, self.waiting = time.monotonic(), self._sent + self.waiting
        self._errand = None
        if self._ending:
            return True
        rested = self._failed_at is None or time.monotonic() - self._failed_at > _RETRY_SECONDS
        if to_end or (self.waiting and rested):
            runs = defaultdict(list)
            self._sent, self.waiting, self._ending = self.waiting, [], to_end
            for run, point in self._sent:
                runs[run].append(point)
            self._errand = self._process.submit(Log(self._target, dict(runs), to_end))
        return False

    def close(self) -> None:
        if self._errand:
            self._tell("did not finish in time")
        self._process.close()

    def _tell(self, what: str) -> None:
        self._fault(f"{self._target} {what}.\nThe scores are in the store, and `export --to` sends them again.")


def _points(row: Row) -> Iterator[tuple[str, Point]]:
    """The names carry the keys, since a tracker joins whatever has one name into a curve."""
    model = series.checkpoint_name(row) if row["step"] is None else row["model"]
    run = f"{model} {series.engine_name(row)} {row['engine_key'][:6]}"
    about = " ".join(filter(None, [describe_options(row["options"]), row["variant"][:6]]))
    moment = datetime.datetime.fromisoformat(row["finished_at"]).timestamp()
    for group, value in ((row["task"], row["value"]), (f"{row['task']} stderr", row["stderr"])):
        if value is not None:
            name = f"{group.replace('/', '_')}/{series.metric_name(row)} {about}".replace(",", "")
            yield run, Point(re.sub(r"[^\w ./-]", "_", name), row["step"] or 0, value, moment)
