"""The time left is steady and close to the truth, on simulated sweeps whose real end is known."""

import random
from dataclasses import dataclass

import pytest

from evalsweep.orchestrator.driver.forecast import Forecast, Work

TICK = 0.5
EVEN = [(100_000, 100)]
"""Each task has its tokens, and the seconds that they take."""
UNEVEN = [(90_000, 20), (10_000, 80)]


@dataclass
class Checkpoint:
    tasks: list
    model: str = "model"
    pause: float = 10
    spent: float = 0

    @property
    def seconds(self):
        return sum(seconds for _, seconds in self.tasks)

    def tokens_left(self, batch_seconds):
        """Responses come in batches."""
        spent, left = self.spent // batch_seconds * batch_seconds, 0
        for tokens, seconds in self.tasks:
            left += tokens * min(1, max(0, 1 - spent / seconds))
            spent -= seconds
        return round(left)


def run_of(count, tasks=EVEN, noise=0.0, **settings):
    chance = random.Random(0)
    factors = [chance.uniform(1 - noise, 1 + noise) for _ in range(count)]
    return [Checkpoint([(tokens, seconds * factor) for tokens, seconds in tasks], **settings) for factor in factors]


def simulate(checkpoints, workers=1, start=60, batch_seconds=TICK, swaps=True):
    """Returns for each tick its time, the estimate, and the time that was really left."""
    forecast, left, shown = Forecast(), dict(enumerate(checkpoints)), []
    waiting, ready_at = list(left), {}
    now = -TICK
    while True:
        now += TICK
        for number in [number for number in ready_at if left[number].spent >= left[number].seconds]:
            del left[number], ready_at[number]
        while waiting and len(ready_at) < workers:
            number = waiting.pop(0)
            ready_at[number] = now + (left[number].pause if now else start)
        if not left:
            return [(time, estimate, now - time) for time, estimate in shown]
        computing = {number for number, time in ready_at.items() if time <= now}
        jobs = {
            number: Work(checkpoint.model, checkpoint.tokens_left(batch_seconds), int(number in computing), swaps)
            for number, checkpoint in left.items()
        }
        forecast.update(now, jobs, workers)
        shown.append((now, forecast.seconds_left))
        for number in computing:
            left[number].spent += TICK


def errors(timeline, since):
    """Returns how far the expected end is from the real one, as a share of the whole sweep."""
    return [abs(estimate - real) / (time + real) for time, estimate, real in timeline if time >= since]


def largest_jump(timeline, since):
    """Returns the most that the expected end moves within a second, as a share of the whole sweep."""
    ends = [time + estimate for time, estimate, _ in timeline if time >= since]
    return max(abs(after - before) for before, after in zip(ends, ends[2:], strict=False)) / timeline[0][2]


@pytest.mark.parametrize(
    "settings",
    [
        {"checkpoints": run_of(12)},
        {"checkpoints": run_of(12, pause=150)},
        {"checkpoints": run_of(12, UNEVEN)},
        {"checkpoints": run_of(12, UNEVEN, noise=0.1), "batch_seconds": 15},
        {"checkpoints": run_of(48, UNEVEN, noise=0.1), "workers": 4},
    ],
    ids=["even", "slow downloads", "tasks of unlike speed", "noisy and in batches", "four workers"],
)
def test_estimate_is_steady_and_right_once_the_second_checkpoint_has_run(settings):
    since = 60 + 200 + settings["checkpoints"][0].pause + 30
    timeline = simulate(**settings)
    assert max(errors(timeline, since)) < 0.06
    assert largest_jump(timeline, since) < 0.005


def test_estimate_begins_with_the_first_responses_and_stays_through_every_load():
    timeline = simulate(run_of(4, pause=40))
    assert [time for time, estimate, _ in timeline if estimate is None] == [tick * TICK for tick in range(124)]
    assert largest_jump(timeline, 62) < 0.02


def test_estimate_counts_down_while_a_checkpoint_loads():
    loading = [(time, estimate) for time, estimate, _ in simulate(run_of(8, pause=40)) if 720 <= time <= 760]
    assert [time + estimate for time, estimate in loading] == pytest.approx([60 + 8 * 100 + 7 * 40] * 81, abs=2)


@pytest.mark.parametrize(("swaps", "pause"), [(True, 1), (False, 300)])
def test_engines_start_is_expected_again_only_where_weights_cannot_be_swapped(swaps, pause):
    assert max(errors(simulate(run_of(8, pause=pause), start=300, swaps=swaps), 302)) < 0.02


def test_each_model_has_its_own_pace():
    small, large = run_of(6, model="small"), run_of(6, [(100_000, 1000)], model="large")
    timeline = simulate([checkpoint for pair in zip(small, large, strict=True) for checkpoint in pair])
    assert max(errors(timeline, 400)) < 0.01


def test_checkpoint_that_was_resumed_near_its_end_does_not_make_the_others_seem_short():
    assert max(errors(simulate([*run_of(1, [(5_000, 5)]), *run_of(8)]), 120)) < 0.02


def test_estimate_follows_a_sweep_that_slows_down():
    assert max(errors(simulate([*run_of(5), *run_of(15, [(100_000, 200)])]), 2000)) < 0.02


def test_checkpoint_that_fails_is_not_taken_for_a_quick_one():
    forecast, whole = Forecast(), Work("model", 1000)
    for now in range(11):
        forecast.update(now, {0: Work("model", 1000 - 10 * now, workers=1), 1: whole}, 1)
    for now in range(11, 40):
        forecast.update(now, {1: Work("model", 1000 - 10 * (now - 11), workers=1)}, 1, failed={0})
    assert forecast.seconds_left_of == {1: pytest.approx(72)}


def test_workers_that_share_a_checkpoint_divide_its_time_and_an_idle_watch_has_no_estimate():
    forecast = Forecast()
    for now in range(11):
        forecast.update(now, {0: Work("model", 1000 - 20 * now, workers=2)}, 2)
    assert (forecast.seconds_left, forecast.seconds_left_of) == (pytest.approx(40), {0: pytest.approx(40)})
    forecast.update(11, {}, 2)
    assert (forecast.seconds_left, forecast.seconds_left_of) == (None, {})
