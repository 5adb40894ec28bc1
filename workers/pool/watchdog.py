"""Tells, from the messages that pass, whether a worker's engine has stopped making progress."""

from evalsweep.workers.batches import size
from evalsweep.workers.messages import Add, Command, Deadlines, Event, Load, Loaded, Output

# If this process was itself suspended, as a batch scheduler may do to a whole Slurm job, the engine is not to blame.
_LONGEST_TICK = 5.0


class Watchdog:
    def __init__(self, deadlines: Deadlines) -> None:
        self._deadlines = deadlines
        self._serial = 0
        self._unfinished = 0
        self._quiet = 0.0
        self.loading = False

    @property
    def is_idle(self) -> bool:
        return not (self.loading or self._unfinished)

    def sent(self, command: Command) -> None:
        if isinstance(command, Load):
            self._serial, self._unfinished, self._quiet, self.loading = command.serial, 0, 0, True
        elif isinstance(command, Add):
            self._unfinished += command.requests

    def received(self, event: Event) -> None:
        if isinstance(event, Loaded | Output):
            self._quiet = 0
            if event.serial == self._serial and isinstance(event, Loaded):
                self.loading = False
            elif event.serial == self._serial and isinstance(event, Output):
                self._unfinished -= size(event.answered) + len(event.failures)

    def tick(self, seconds: float, *, replied: bool) -> str | None:
        """Returns what is overdue, if anything. A worker that does not reply at all is timed even without an engine."""
        working = self._unfinished and not self.loading
        self._quiet = self._quiet + min(seconds, _LONGEST_TICK) if working or self.loading or not replied else 0
        if working and self._quiet > self._deadlines.stall:
            return f"no progress within the --stall-timeout of {self._deadlines.stall:g} s"
        if not working and self._quiet > self._deadlines.load:
            return f"not ready within the --load-timeout of {self._deadlines.load:g} s"
        return None
