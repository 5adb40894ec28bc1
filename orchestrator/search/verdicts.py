"""Says what a race or a bisection has found so far: as the fields of its JSON, and as one sentence."""

import math
from collections.abc import Sequence
from typing import Any

from evalsweep.orchestrator.driver.steering import Steering
from evalsweep.orchestrator.history import intervals
from evalsweep.orchestrator.outcome import Outcome
from evalsweep.orchestrator.plan.jobs import Job
from evalsweep.orchestrator.policies.bisect import Bisection
from evalsweep.orchestrator.policies.policy import Array
from evalsweep.orchestrator.policies.race import Race
from evalsweep.orchestrator.scoring.objective import Objective
from evalsweep.orchestrator.text import figure, listed

Verdict = dict[str, Any]

_OF_KIND: dict[str, Verdict] = {
    "race": {"best": None, "tied": []},
    "bisect": {"last_good": None, "first_bad": None, "finding": None, "drops": [], "broke": None, "broken": []},
}


def blank(kind: str, margin: float, error_rate: float) -> Verdict:
    settings = {"kind": kind, "margin": margin, "error_rate": error_rate}
    return (
        settings
        | dict.fromkeys(("task", "metric", "samples", "guarantee", "sentence"))
        | _OF_KIND[kind]
        | {"checkpoints": []}
    )


def of(
    policy: Race | Bisection, steering: Steering, objective: Objective, jobs: Sequence[Job], outcome: Outcome
) -> Verdict:
    rounds, names = steering.rounds, [job.checkpoint.label for job in jobs]
    is_exact = rounds.reach is not None
    verdict: Verdict = {"task": objective.name, "metric": objective.metric, "samples": objective.size}
    verdict |= {"guarantee": "exact" if is_exact else "approximate", "higher_is_better": objective.sign > 0}
    verdict["models"] = sorted({job.checkpoint.model for job in jobs})
    verdict["share"] = outcome.requests.computed / max(1, outcome.requests.total)
    rows: list[Verdict] = []
    for number, name in enumerate(names):
        state = _state(policy, number) if number in rounds.marks else "failed"
        state = "diverged" if number in steering.diverged else state
        marks = None if state in ("failed", "diverged") else rounds.marks[number]
        row = {"name": name, "step": jobs[number].checkpoint.step} | _estimate(marks, objective, rounds.reach)
        rows.append(row | {"dropped": state not in ("best", "running", "tried"), "state": state})
    order = sorted(range(len(jobs)), key=lambda number: jobs[number].checkpoint.place())
    verdict["checkpoints"] = [rows[number] for number in order]
    if not rounds.is_over:
        return verdict
    rate = f"an error rate of {'' if is_exact else 'about '}{100 * policy.error_rate:g}%"
    verdict |= (
        _of_race(policy, rows, objective, rate)
        if isinstance(policy, Race)
        else _of_bisection(policy, rows, objective, rate)
    )
    left_out = [
        row["name"] for row in rows if row["state"] == "failed" or (row["state"] == "diverged" and policy.is_broad)
    ]
    if left_out and "sentence" in verdict:
        verdict["sentence"] = f"Without {listed(left_out)}, which could not be evaluated: {verdict['sentence']}"
    return verdict


def _state(policy: Race | Bisection, number: int) -> str:
    if isinstance(policy, Bisection):
        return "tried"
    if number in policy.out:
        return policy.out[number][0]
    return "best" if number == policy.winner else "running"


def _estimate(marks: Array | None, objective: Objective, reach: float | None) -> Verdict:
    """The interval is for reading, and decides nothing. It is of the score on all samples, and so closes at last."""
    if marks is None or not (n := len(marks)):
        return {"n": 0, "value": None, "low": None, "high": None}
    mean = float(marks.mean())
    ends = [mean, mean]
    if unseen := 1 - n / objective.size:
        ends = [math.nan] * 2
        if reach is not None and math.isclose(reach, 1):
            ends = [objective.sign * end for end in intervals.wilson(min(1, abs(mean)), n / unseen)]
        elif n > 1:
            ends = [mean + way * intervals.Z * float(marks.std(ddof=1)) * math.sqrt(unseen / n) for way in (-1, 1)]
    low, high = (None if math.isnan(end) else end for end in sorted(map(objective.score, ends)))
    return {"n": n, "value": objective.score(mean) + 0.0, "low": low, "high": high}


def _of_race(race: Race, rows: Sequence[Verdict], objective: Objective, rate: str) -> Verdict:
    if race.winner is None:
        return {}
    best = rows[race.winner]
    tied = [row["name"] for row in rows if row["state"] == "tied"]
    ties = f"; {listed(tied)} {'is' if len(tied) == 1 else 'are'} tied with it" if tied else ""
    entrants = sum(row["state"] not in ("failed", "diverged") for row in rows)
    sentence = (
        f"{best['name']} is the best of {entrants} on {objective.name}, "
        f"with {objective.metric} {figure(best['value'])}, to within a margin of {race.margin:g} and at {rate}{ties}."
    )
    return {"best": best["name"], "tied": tied, "sentence": sentence}


def _of_bisection(bisection: Bisection, rows: Sequence[Verdict], objective: Objective, rate: str) -> Verdict:
    if bisection.finding is None:
        return {}
    drops = [
        {"last_good": rows[drop.before]["name"], "first_bad": rows[drop.after]["name"], "n": drop.samples}
        | {"size": None if rows[drop.after]["state"] == "diverged" else drop.size}
        for drop in bisection.drops
    ]
    what, terms = f"{objective.name}'s {objective.metric}", f"with a margin of {bisection.margin:g} and at {rate}"
    if drops:
        places = [
            ("as the run diverged" if drop["size"] is None else f"by about {figure(drop['size'])}")
            + f" between {drop['last_good']} and {drop['first_bad']}"
            for drop in drops
        ]
        times = f" {len(drops)} times:" if drops[1:] else ""
        sentence = f"{what} got worse{times} {', and '.join(places)}, {terms}."
    elif whole := bisection.whole:
        ends = f"from {rows[whole.before]['name']} to {rows[whole.after]['name']}"
        sentence = f"{what} got worse gradually, by about {figure(whole.size)} {ends}"
        sentence += f" with no one step shown to be to blame, {terms}."
    elif doubt := max(bisection.doubtful, key=lambda drop: drop.size, default=None):
        ends = f"from {rows[doubt.before]['name']} to {rows[doubt.after]['name']}"
        sentence = (
            f"Nobody can be blamed, {terms}: {what} looks worse by {figure(doubt.size)} {ends}, "
            f"but {doubt.samples:,} samples are too few to tell that from chance."
        )
    else:
        tried = f"the {sum(row['n'] > 0 for row in rows)} of {len(rows)} checkpoints that were tried"
        sentence = f"Nobody can be blamed, {terms}: no drop in {what} shows among {tried}."
    first = {name: drops[0][name] for name in ("last_good", "first_bad")} if drops else {}
    return first | {"finding": bisection.finding, "drops": drops, "sentence": sentence}
