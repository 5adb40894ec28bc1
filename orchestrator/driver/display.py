"""Shows a run's progress on stderr: live in a terminal, and as occasional lines in a log."""

import sys
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Protocol, Self

from evalsweep.orchestrator.driver.jobs import JobState, Stage
from evalsweep.orchestrator.driver.meter import Meter
from evalsweep.orchestrator.text import duration, labelled, printable

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

_LINE_SECONDS = 30
_MOST_ROWS = 16


class Picture(Protocol):
    """It is shown in place of the jobs' progress, while a policy steers the run."""

    def draw(self) -> "RenderableType": ...

    def news(self) -> Iterable[str]:
        """Returns the lines for a log, where nothing can be drawn."""


class Display:
    def __init__(self, *, enabled: bool = True) -> None:
        self._enabled = enabled
        self._terminal = enabled and sys.stderr.isatty()
        self._live: Live | None = None
        self._printed_stages: dict[int, Stage] = {}
        self._last_line = time.monotonic()
        self.picture: Picture | None = None
        self.shown: set[str] = set()
        """These problems have been printed."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def announce(self, activity: str) -> None:
        if self._terminal:
            from rich.spinner import Spinner
            from rich.text import Text

            self._draw(Spinner("dots", Text(printable(activity))))
        else:
            self._print(printable(activity))

    def notice(self, text: str) -> None:
        self._print(labelled("notice", text))

    def problem(self, text: str) -> None:
        self.shown.add(text)
        self._print(labelled("error", text))

    def show(self, jobs: Sequence[JobState]) -> None:
        if self._terminal:
            self._draw(self.picture.draw() if self.picture else _table(jobs))
            return
        for line in self.picture.news() if self.picture else ():
            self._print(line)
        due = time.monotonic() - self._last_line > _LINE_SECONDS
        for job in jobs:
            changed = self._printed_stages.get(job.number) is not job.stage
            if job.is_visit and job.stage is not Stage.RUNNING:
                continue
            has_computed = job.number in self._printed_stages or job.meter.tokens_computed
            if job.stage in (Stage.LOADING, Stage.RUNNING) and (changed or due):
                self._print(", ".join(filter(None, [f"{printable(job.label)}: {job.stage}", *_figures(job.meter)])))
            elif job.stage is Stage.SCORING and changed:
                self._print(f"{printable(job.label)}: scoring, {_scored([job])}")
            elif job.stage is Stage.DONE and changed and has_computed:
                self._print(f"{printable(job.label)}: done")
            else:
                continue
            self._printed_stages[job.number] = job.stage
            self._last_line = time.monotonic()
        if due and (scoring := [job for job in jobs if job.stage is Stage.SCORING]):
            self._print(f"scoring {len(scoring):,} checkpoint(s), {_scored(scoring)}")
            self._last_line = time.monotonic()

    def _print(self, text: str) -> None:
        if self._live:
            self._live.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)
        elif self._enabled:
            print(text, file=sys.stderr, flush=True)

    def _draw(self, content: "RenderableType") -> None:
        if self._live is None:
            from rich.console import Console
            from rich.live import Live

            console = Console(stderr=True)
            self._live = Live(console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
            self._live.start()
        self._live.update(content)


def _figures(meter: Meter) -> list[str]:
    rates = meter.rates()
    return [
        f"{meter.done:,}/{meter.total:,} requests",
        f"{rates.computed:,.0f} tokens/s" if rates.computed else "",
        f"{duration(meter.tokens_left / rates.answered)} left" if rates.answered else "",
    ]


def _results(jobs: Sequence[JobState]) -> tuple[int, int]:
    """Counts the results that are stored, and all that are wanted."""
    return sum(len(job.results.ids) for job in jobs), sum(len(job.job.results) for job in jobs)


def _scored(jobs: Sequence[JobState]) -> str:
    return "{:,}/{:,} results".format(*_results(jobs))


def _table(jobs: Sequence[JobState]) -> "RenderableType":
    from rich.console import Group
    from rich.progress_bar import ProgressBar
    from rich.table import Column, Table
    from rich.text import Text

    figures = [Column(justify="right", no_wrap=True) for _ in range(3)]
    table = Table.grid(Column(overflow="fold"), Column(no_wrap=True), Column(), *figures, padding=(0, 1))
    active = [job for job in jobs if job.stage in (Stage.HASHING, Stage.LOADING, Stage.RUNNING, Stage.SCORING)]
    for job in jobs if len(jobs) <= _MOST_ROWS else active[:_MOST_ROWS]:
        count, *rates = [_scored([job])] if job.stage is Stage.SCORING else _figures(job.meter)
        done, total = _results([job]) if job.stage is Stage.SCORING else (job.meter.done, job.meter.total)
        bar = ProgressBar(total, done, width=12)
        table.add_row(Text(printable(job.label)), job.stage, bar, count.removesuffix(" requests"), *rates)
    finished = sum(job.has_ended for job in jobs)
    summary = f"{finished} of {len(jobs)} checkpoints finished, {_scored(jobs)}" if jobs else "waiting for a checkpoint"
    if rate := sum(job.meter.rates().answered for job in jobs):
        summary += f", about {duration(sum(job.meter.tokens_left for job in jobs) / rate)} left"
    return Group(table, Text(summary, style="dim"))
