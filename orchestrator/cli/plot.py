"""Draws curves over steps, tokens or FLOPs in the terminal."""

import itertools
import shutil
import sys
import textwrap
from collections.abc import Sequence

from evalsweep.orchestrator.cli.output import Row
from evalsweep.orchestrator.history import axes, series
from evalsweep.orchestrator.text import amount, figure, listed, printable, spread
from evalsweep.tasks.errors import InputError

_HEIGHT = 16
_MARKERS = "●×▲■◆○+△□◇"  # noqa: RUF001


def print_curves(rows: Sequence[Row], axis: axes.Axis) -> None:
    if not (points := series.on_curves(rows, axis)):
        raise InputError("none of these checkpoints has a step in its name, so there is no curve.", "Leave out --plot.")
    names = series.Names(rows)
    width = shutil.get_terminal_size().columns
    for place, scores in enumerate(series.by_measure(points)):
        lower = ", lower is better" if series.sign(scores[0]) < 0 else ""
        task = ", ".join(filter(None, [names.task(scores[0]), scores[0].get("category")]))
        print("\n" * bool(place) + printable(f"{task}: {series.metric_name(scores[0])}{lower}"))
        lines = [curve for _, curve in sorted(series.grouped(scores, series.line).items())]
        curves = list(zip(itertools.cycle(_MARKERS), lines))
        print(_draw(curves, axis, width))
        for marker, curve in curves:
            last = curve[-1]
            marked = sum(bool(series.caveats(row)) for row in curve)
            error = spread(last["value"], last["stderr"], last["low"], last["high"]).replace("±", "± ")
            where = f"step {last['step']}" if axis == "step" else f"{amount(last[axis])} {axes.NAMES[axis]}"
            score = f"{figure(last['value'])} {error}".rstrip()
            text = f"{marker} {names.line(last)}: {score} at {where}"
            text += f"; {marked} of {len(curve)} points have notes in --long" if marked else ""
            print(textwrap.fill(printable(text), width, subsequent_indent="  "))
    if unplaced := list(dict.fromkeys(names.subject(row) for row in rows if row[axis] is None)):
        text = f"Not drawn, with no {axes.NAMES[axis]}: {listed(unplaced)}."
        print(textwrap.fill(printable(text), width), file=sys.stderr)


def _draw(curves: Sequence[tuple[str, list[Row]]], axis: axes.Axis, width: int) -> str:
    import plotext

    plotext.terminal.limit(False, False)
    plot = plotext.figure
    plot.clear()
    plot.theme("colorless")
    plot.plot_size(width, _HEIGHT)
    for markers in (["braille"] * len(curves), [marker for marker, _ in curves]):
        for marker, (_, curve) in zip(markers, curves, strict=True):
            signal = plot.signal([row[axis] for row in curve], [row["value"] for row in curve], marker=marker)
            plot.draw(signal.lines() if marker == "braille" else signal)
    steps = sorted({row[axis] for _, curve in curves for row in curve})
    targets = [steps[0] + (steps[-1] - steps[0]) * quarter / 4 for quarter in range(5)]
    ticks = sorted({min(steps, key=lambda step: abs(step - target)) for target in targets})
    plot.ruler("x").ticks(ticks, [str(tick) if axis == "step" else amount(tick) for tick in ticks])
    values = [row["value"] for _, curve in curves for row in curve]
    if max(values) - min(values) < 1e-9 * max(1, abs(values[0])):  # plotext would reach 1 each way.
        reach = abs(values[0]) / 10 or 0.05
        top = min(1, values[0] + reach) if values[0] <= 1 else values[0] + reach
        plot.ruler("y").lim(values[0] - reach if values[0] else 0, top)
    return "\n".join(line.rstrip() for line in plot.build().string(colorless=True).splitlines())
