"""Tests a race's error rate by seeded simulation, and what its rounds cost."""

import numpy as np
import pytest

from evalsweep.orchestrator.policies.evidence import Block, Evidence
from evalsweep.orchestrator.policies.race import Race
from support import races

MARGIN, SIZE = 0.02, 500
RUNS = {
    "rising": np.linspace(0.4, 0.6, 8),
    "plateau": [0.6, 0.602, 0.598, 0.604, 0.6, 0.596, 0.6, 0.602],
    "near tie at the margin": [0.6 - MARGIN - 1 / SIZE] * 7 + [0.6],
    "steps of less than the margin": np.arange(8) * (MARGIN - 2 / SIZE) + 0.5,
}


def raced(marks, margin=MARGIN, error_rate=0.05, reach=1):
    race = Race(marks.shape[1], margin, error_rate)
    assert not race.advance(dict(enumerate(marks)), reach).checkpoints
    return race


def errs(race, marks):
    """The winner must be within the margin, and the truly best must not be called worse."""
    scores = marks.mean(axis=1)
    is_missed = race.out.get(int(scores.argmax()), ["tied"])[0] == "worse" and scores[race.winner] < scores.max()
    return is_missed or scores[race.winner] < scores.max() - race.margin - 1e-9


@pytest.mark.parametrize("error_rate", [0.05, 0.5])
@pytest.mark.parametrize("run", RUNS)
def test_error_rate_holds(run, error_rate):
    random = np.random.default_rng(0)
    marks = races.with_exact_scores(RUNS[run], SIZE, random, flips=0.15)
    trials = (races.shuffled(marks, random) for _ in range(100))
    assert np.mean([errs(raced(trial, error_rate=error_rate), trial) for trial in trials]) <= error_rate


def test_file_that_is_sorted_by_difficulty_misleads_only_in_its_own_order():
    """One checkpoint knows all the easy questions, and the better one the hard ones."""
    from evalsweep.orchestrator.scoring.marking import Measure
    from evalsweep.orchestrator.scoring.objective import Term, ranks_of

    marks = np.array([np.arange(SIZE) < 200, np.arange(SIZE) >= 250], float)
    assert raced(marks).winner == 0
    terms = [Term("sorted", Measure("acc", "none", 1, SIZE), 1)]
    trials = [marks[:, np.argsort(ranks_of(terms, seed)[0])] for seed in range(100)]
    assert np.mean([errs(raced(trial), trial) for trial in trials]) <= 0.05


def test_error_rate_holds_roughly_for_a_skewed_metric_without_bounds():
    random = np.random.default_rng(0)
    marks = -random.lognormal(0, 1, SIZE) - random.lognormal(-1, 0.7, (6, SIZE))
    marks += (np.array([0] + [-MARGIN - 0.001] * 5) - marks.mean(axis=1))[:, None]
    trials = (races.shuffled(marks, random) for _ in range(100))
    assert np.mean([errs(raced(trial, reach=None), trial) for trial in trials]) <= 0.05


@pytest.mark.parametrize(
    "draw",
    [lambda random: random.choice([-1, 0, 0, 1.0], (20, 4000)), lambda random: random.uniform(-0.1, 0.1, (20, 4000))],
)
def test_wealth_is_at_most_that_of_the_bets_themselves_and_rarely_grows_when_the_bound_holds(draw):
    random, bets = np.random.default_rng(0), np.array([0.9, 0.7, 0.5, 0.33, 0.2, 0.1, 0.04])
    evidence, exact, highest = Evidence(1, (4000,)), 0, 0
    for block in (draw(random) for _ in range(15)):
        evidence.add(Block(len(block), 0, block.sum(0), np.abs(block).sum(0), (block**2).sum(0)), 0)
        exact += np.log1p(-np.multiply.outer(bets, block)).sum(axis=1)
        highest = np.maximum(highest, evidence.log_wealth())
    assert (evidence.log_wealth() <= np.log(np.exp(exact).mean(axis=0)) + 1e-9).all()
    assert np.mean(highest >= np.log(10)) <= 0.1


def test_verdict_is_the_same_whatever_the_rounds():
    random = np.random.default_rng(0)
    marks = races.shuffled(races.training_run(np.linspace(0.5, 0.6, 12), 2000, random), random)
    expected = raced(marks)
    for settings in ({"load": 0.01}, {"load": 217}, {"load": 1, "workers": 5}, {"load": 217, "workers": 20}):
        races.play(race := Race(2000, MARGIN, 0.05), marks, **settings)
        assert (race.winner, race.out) == (expected.winner, expected.out)


def test_equal_checkpoints_are_tied_and_a_wrecked_one_is_worse():
    marks = races.training_run([0.6, 0.1], 2000, np.random.default_rng(0))[[0, 0, 1]]
    race = raced(races.shuffled(marks, np.random.default_rng(0)))
    assert (race.winner, race.out[1][0], race.out[2][0]) == (0, "tied", "worse")
    assert race.out[2][1] < 50 and race.out[1][1] < 500


def test_copy_of_a_leader_that_falls_behind_is_not_tied_with_the_winner():
    random = np.random.default_rng(0)
    marks = races.with_exact_scores([0.6, 0.62], 6000, random, flips=0.3)[[0, 1, 0]]
    outs = [raced(races.shuffled(marks, random), margin=0.01).out for _ in range(30)]
    copies = [out[2][0] for out in outs if out[0][0] == "worse"]
    assert "passed" in copies and "tied" not in copies


def test_rare_differences_without_bounds_are_not_taken_for_none():
    random = np.random.default_rng(0)
    marks = 100 * races.with_exact_scores([0.6, 0.61], 2000, random, flips=0.02)
    trials = (races.shuffled(marks, random) for _ in range(40))
    assert np.mean([errs(raced(trial, margin=0.5, reach=None), trial) for trial in trials]) <= 0.05


def test_what_a_failed_checkpoint_has_beaten_is_in_the_race_again():
    marks = races.shuffled(races.training_run([0.3, 0.5, 0.9], 500, np.random.default_rng(0)), np.random.default_rng(0))
    race = raced(marks)
    race.advance({0: marks[0], 1: marks[1]}, 1)
    assert race.winner == 1


@pytest.mark.parametrize("workers", [1, 4, 6, 16])
@pytest.mark.parametrize("sample", [0.001, 0.1, 3])
def test_plateau_with_slow_loads_takes_little_longer_than_a_full_sweep(workers, sample):
    random = np.random.default_rng(0)
    marks = races.shuffled(races.with_exact_scores([0.6] * 12, 2000, random, flips=0.3), random)
    played = races.play(Race(2000, 0, 0.05), marks, load=217, sample=sample, workers=workers)
    assert played.seconds <= 1.2 * played.full_seconds


def test_real_models_marks_need_few_requests(shared_data):
    random, marks = np.random.default_rng(0), races.cruxeval(shared_data)
    shares = []
    for _ in range(20):
        trial = races.shuffled(marks, random)
        shares.append(races.play(race := Race(1600, 0.01, 0.05), trial, sample=0.05).share)
        assert not errs(race, trial)
    assert np.mean(shares) <= 0.15
