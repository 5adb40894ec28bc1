"""Draws curves over steps in the terminal."""

import itertools
import shutil
import sys
import textwrap
from collections.abc import Sequence

from evalsweep.orchestrator.cli.output import Row
from evalsweep.orchestrator.history import series
from evalsweep.orchestrator.text import figure, listed, printable
from evalsweep.tasks.errors import InputError

_HEIGHT = 16
_MARKERS = "●×▲■◆○+△□◇"  # noqa: RUF001


def print_curves(rows: Sequence[Row]) -> None:
    if not (points := [row for row in rows if row["step"] is not None and row["value"] is not None]):
        raise InputError("none of these checkpoints has a step in its name, so there is no curve.", "Leave out --plot.")
    names = series.Names(rows)
    width = shutil.get_terminal_size().columns
    for place, scores in enumerate(series.by_measure(points)):
        lower = ", lower is better" if series.sign(scores[0]) < 0 else ""
        print("\n" * bool(place) + printable(f"{names.task(scores[0])}: {series.metric_name(scores[0])}{lower}"))
        curves = list(zip(itertools.cycle(_MARKERS), series.grouped(scores, series.line).values()))
        print(_draw(curves, width))
        for marker, curve in curves:
            last = curve[-1]
            marked = sum(bool(series.caveats(row)) for row in curve)
            stderr = "" if last["stderr"] is None else f" ± {figure(last['stderr'])}"
            text = f"{marker} {names.line(last)}: {figure(last['value'])}{stderr} at step {last['step']}"
            text += f"; {marked} of {len(curve)} points have notes in --long" if marked else ""
            print(textwrap.fill(printable(text), width, subsequent_indent="  "))
    if stepless := list(dict.fromkeys(names.subject(row) for row in rows if row["step"] is None)):
        print(textwrap.fill(printable(f"Not drawn, with no step: {listed(stepless)}."), width), file=sys.stderr)


def _draw(curves: Sequence[tuple[str, list[Row]]], width: int) -> str:
    import plotext

    plotext.terminal.limit(False, False)
    plot = plotext.figure
    plot.clear()
    plot.theme("colorless")
    plot.plot_size(width, _HEIGHT)
    for markers in (["braille"] * len(curves), [marker for marker, _ in curves]):
        for marker, (_, curve) in zip(markers, curves, strict=True):
            signal = plot.signal([row["step"] for row in curve], [row["value"] for row in curve], marker=marker)
            plot.draw(signal.lines() if marker == "braille" else signal)
    steps = sorted({row["step"] for _, curve in curves for row in curve})
    targets = [steps[0] + (steps[-1] - steps[0]) * quarter / 4 for quarter in range(5)]
    ticks = sorted({min(steps, key=lambda step: abs(step - target)) for target in targets})
    plot.ruler("x").ticks(ticks, list(map(str, ticks)))
    return "\n".join(line.rstrip() for line in plot.build().string(colorless=True).splitlines())
