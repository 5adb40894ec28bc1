"""Shows a run's progress on stderr: live in a terminal, and otherwise as occasional lines, as in its log."""

import sys
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Protocol, Self

from evalsweep.orchestrator.driver.forecast import Forecast
from evalsweep.orchestrator.driver.jobs import JobState, Stage
from evalsweep.orchestrator.run_log import RunLog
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
        self.log: RunLog | None = None
        """It gets each line, also where a terminal has a table in their place."""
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
        self._report(printable(activity))

    def notice(self, text: str) -> None:
        self._print(labelled("notice", text))

    def problem(self, text: str) -> None:
        self.shown.add(text)
        self._print(labelled("error", text))

    def show(self, jobs: Sequence[JobState], forecast: Forecast) -> None:
        if self._terminal:
            self._draw(self.picture.draw() if self.picture else _table(jobs, forecast))
        for line in self.picture.news() if self.picture else ():
            self._report(line)
        due = time.monotonic() - self._last_line > _LINE_SECONDS
        for job in jobs:
            changed = self._printed_stages.get(job.number) is not job.stage
            if job.is_visit and job.stage is not Stage.RUNNING:
                continue
            has_computed = job.number in self._printed_stages or job.meter.tokens_computed
            if job.stage in (Stage.LOADING, Stage.RUNNING) and (changed or due):
                parts = [f"{printable(job.label)}: {job.stage}", *_figures(job, forecast)]
                if jobs[1:] and forecast.seconds_left is not None:
                    parts.append(f"about {duration(forecast.seconds_left)} for the sweep")
                self._report(", ".join(filter(None, parts)))
            elif job.stage is Stage.SCORING and changed:
                self._report(f"{printable(job.label)}: scoring, {_scored([job])}")
            elif job.stage is Stage.DONE and changed and has_computed:
                self._report(f"{printable(job.label)}: done")
            else:
                continue
            self._printed_stages[job.number] = job.stage
            self._last_line = time.monotonic()
        if due and (scoring := [job for job in jobs if job.stage is Stage.SCORING]):
            self._report(f"scoring {len(scoring):,} checkpoint(s), {_scored(scoring)}")
            self._last_line = time.monotonic()

    def _report(self, progress: str) -> None:
        if not self._terminal:
            self._print(progress)
        elif self.log:
            self.log.write(progress)

    def _print(self, text: str) -> None:
        if self.log:
            self.log.write(text)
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


def _figures(job: JobState, forecast: Forecast) -> list[str]:
    meter, rate, left = job.meter, job.meter.rate(), forecast.seconds_left_of.get(job.number)
    return [
        f"{meter.done:,}/{meter.total:,} requests",
        f"{rate:,.0f} tokens/s" if rate else "",
        "" if left is None else f"{duration(left)} left",
    ]


def _results(jobs: Sequence[JobState]) -> tuple[int, int]:
    """Counts the results that are stored, and all that are wanted."""
    return sum(len(job.results.ids) for job in jobs), sum(len(job.job.results) for job in jobs)


def _scored(jobs: Sequence[JobState]) -> str:
    return "{:,}/{:,} results".format(*_results(jobs))


def _table(jobs: Sequence[JobState], forecast: Forecast) -> "RenderableType":
    from rich.console import Group
    from rich.progress_bar import ProgressBar
    from rich.table import Column, Table
    from rich.text import Text

    figures = [Column(justify="right", no_wrap=True) for _ in range(3)]
    table = Table.grid(Column(overflow="fold"), Column(no_wrap=True), Column(), *figures, padding=(0, 1))
    active = [job for job in jobs if job.stage in (Stage.HASHING, Stage.LOADING, Stage.RUNNING, Stage.SCORING)]
    for job in jobs if len(jobs) <= _MOST_ROWS else active[:_MOST_ROWS]:
        count, *rates = [_scored([job])] if job.stage is Stage.SCORING else _figures(job, forecast)
        done, total = _results([job]) if job.stage is Stage.SCORING else (job.meter.done, job.meter.total)
        bar = ProgressBar(total, done, width=12)
        table.add_row(Text(printable(job.label)), job.stage, bar, count.removesuffix(" requests"), *rates)
    finished = sum(job.has_ended for job in jobs)
    summary = f"{finished} of {len(jobs)} checkpoints finished, {_scored(jobs)}" if jobs else "waiting for a checkpoint"
    if forecast.seconds_left is not None:
        summary += f", about {duration(forecast.seconds_left)} left"
    return Group(table, Text(summary, style="dim"))
