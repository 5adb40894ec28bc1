"""Enters a run in the store before it plans, so that `status`, `logs` and `cancel` find it while tasks are prepared."""

import contextlib
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.driver.display import Display
from evalsweep.orchestrator.run_log import RunLog
from evalsweep.orchestrator.signals import Signals
from evalsweep.orchestrator.store import cancelling, runs
from evalsweep.orchestrator.store.database import Database
from evalsweep.tasks.errors import InputError
from evalsweep.workers import devices

_POLL_SECONDS = 1
_HEARTBEAT_SECONDS = runs.SILENCE_SECONDS / 8


class Registration:
    """Holds the run's row, copies its display to its log, and stops it when the store has a request to."""

    def __init__(
        self, database: Database, spec: Mapping[str, Any], log: Path, display: Display, signals: Signals, forced: bool
    ) -> None:
        self._database = database
        self._display = display
        self._signals = signals
        self._is_planning = True
        self._cancelled_by: str | None = None
        self._closed = threading.Event()
        self.run_id = runs.start(database, spec, devices.versions(), devices.hardware(), forced=forced, log=log.name)
        display.log = RunLog(log)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def hand_to_driver(self) -> int:
        """From now on the driver's loop updates the row, so that one which hangs loses its leases. Returns the id."""
        self._is_planning = False
        return self.run_id

    def close(self) -> None:
        """A sweep that was refused or interrupted while it planned leaves no run, unless it was cancelled."""
        self._closed.set()
        self._listener.join()
        if self._cancelled_by:
            self._display.notice(f"run {self.run_id} was cancelled by {self._cancelled_by}.")
        self._display.log = None
        with contextlib.suppress(InputError):  # On a full disk.
            if self._is_planning and self._cancelled_by:
                runs.update(self._database, self.run_id, state="interrupted")
            elif self._is_planning:
                runs.remove(self._database, self.run_id)

    def _listen(self) -> None:
        # A rerun with nothing to do is over before this opens the store.
        while not (self._cancelled_by or self._closed.wait(_POLL_SECONDS)):
            # The driver reports a fault of the store, which may also pass.
            with contextlib.suppress(InputError), contextlib.closing(Database(self._database.folder)) as database:
                self._cancelled_by = self._wait_for_request(database)
        if self._cancelled_by:
            self._signals.cancel()

    def _wait_for_request(self, database: Database) -> str | None:
        updated_at = time.monotonic()
        while not (requester := cancelling.requester(database, self.run_id)) and not self._closed.wait(_POLL_SECONDS):
            if self._is_planning and time.monotonic() - updated_at > _HEARTBEAT_SECONDS:
                runs.update(database, self.run_id)
                updated_at = time.monotonic()
        return requester
