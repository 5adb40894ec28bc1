"""Tests by seeded simulation what a bisection finds, and whom it blames."""

from collections import Counter

import numpy as np
import pytest

from evalsweep.orchestrator.policies.bisect import Bisection
from support import races

STEPS, SIZE = np.arange(32), 2000


def bisected(scores, random, *, knows_good=False, reach=1):
    marks = races.shuffled(races.training_run(scores, SIZE, random), random)
    bisection = Bisection(SIZE, 0.01, 0.05, knows_good=knows_good)
    assert not bisection.advance(dict(enumerate(marks)), reach).checkpoints
    return bisection.finding, tuple(drop.after for drop in bisection.drops)


def test_drop_of_five_points_is_found_for_the_price_of_a_few_evaluations():
    random, found, shares = np.random.default_rng(0), [], []
    for step in random.integers(1, 32, 60):
        marks = races.shuffled(races.training_run(0.6 - 0.05 * (step <= STEPS), SIZE, random), random)
        shares.append(races.play(bisection := Bisection(SIZE, 0.01, 0.05, knows_good=False), marks, sample=0.05).share)
        found.append([drop.after for drop in bisection.drops] == [step])
    assert np.mean(found) >= 0.95 and np.mean(shares) * 32 <= 5


@pytest.mark.parametrize("reach", [1, None])
@pytest.mark.parametrize("scores", [np.full(32, 0.6), 0.6 - 0.3 * np.exp(-STEPS / 6)], ids=["flat", "rising"])
def test_nobody_is_blamed_in_a_healthy_run(scores, reach):
    random = np.random.default_rng(0)
    assert np.mean([bisected(scores, random, reach=reach)[0] != "none" for _ in range(40)]) <= 0.05


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        (0.6 - 0.1 * STEPS / 31, ("gradual", ())),
        (0.6 - 0.08 * (STEPS >= 7) - 0.08 * (STEPS >= 22), ("several", (7, 22))),
        (0.3 + 0.3 * np.minimum(STEPS, 10) / 10 - 0.06 * (STEPS >= 21), ("drop", (21,))),
        (np.minimum(0.2 + 0.04 * STEPS, 0.7 - 0.01 * STEPS), ("gradual", ())),
        (np.minimum(0.2 + 0.08 * STEPS, 0.7) - 0.12 * (STEPS >= 14) - 0.1 * (STEPS >= 26), ("several", (14, 26))),
        (np.array([0.6, 0.5]), ("drop", (1,))),
    ],
    ids=[
        "gradual",
        "two drops",
        "a drop after a larger rise",
        "a decline after one",
        "two drops after one",
        "two checkpoints",
    ],
)
def test_kind_of_drop_is_told(scores, expected):
    random = np.random.default_rng(0)
    assert Counter(bisected(scores, random) for _ in range(20))[expected] >= 16
