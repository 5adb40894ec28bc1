"""These tests drive the real scheduler without Ray."""

import itertools
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalsweep.orchestrator.scheduler.queue import Costs, singly
from evalsweep.orchestrator.scheduler.recovery import JobFaults, Recovery, Verdict
from evalsweep.orchestrator.scheduler.scheduler import MAX_HASHING, Hash, Load, Open, Scheduler, Send


def costs(count, tokens=10):
    """Each sample has four requests, which share nothing."""
    totals = range(0, (count + 1) * tokens, tokens)
    return Costs(totals, totals, [number // 4 for number in range(count)])


def numbers(send):
    return [number for requests in send.requests for number in requests]


def settle(scheduler, sizes):
    """Returns the actions up to the next wait, with jobs opened as the driver would."""
    actions = []
    while True:
        actions += (new := scheduler.schedule())
        if not new or not isinstance(new[-1], Open):
            return actions
        job = new[-1].job
        scheduler.opened(job, [range(sizes[job])], costs(sizes[job])) if sizes[job] else scheduler.close(job)


class World:
    """Its workers do what the scheduler says, and fail in every way."""

    def __init__(self, sizes, workers, rng):
        self.sizes, self.workers, self.rng = sizes, workers, rng
        self.scheduler = Scheduler()
        self.recovery = Recovery(self.scheduler)
        self.faults = [JobFaults(job) for job in range(len(sizes))]
        self.unadmitted = list(range(len(sizes)))
        self.keys = [(job, number) for job, size in enumerate(sizes) for number in range(size)]
        self.poisons = set(rng.sample(self.keys, min(len(self.keys), rng.choice([0, 0, 1, 2]))))
        self.hashing, self.loading, self.held, self.absent, self.grown = {}, set(), {}, set(), False
        self.answers, self.blamed, self.given_up = Counter(), Counter(), set()

    def follow(self):
        scheduler = self.scheduler
        for action in settle(scheduler, self.sizes):
            match action:
                case Hash(job, worker):
                    self.hashing[job] = worker
                case Load(worker, job):
                    assert not self.held.get(worker) and worker not in self.absent
                    self.loading.add(worker)
                case Send(worker, job):
                    assert worker not in self.loading and scheduler.job_of(worker) == job
                    self.held.setdefault(worker, []).extend((job, number) for number in numbers(action))
        assert len(self.hashing) <= MAX_HASHING
        self.loading = {worker for worker in self.loading if scheduler.job_of(worker) is not None}

    def events(self):
        found = [(self.hashed, job) for job in self.hashing] + [(self.loaded, worker) for worker in self.loading]
        found += [(self.answer, worker) for worker, keys in self.held.items() if keys]
        found += [(self.arrive, worker) for worker in self.absent] + [(self.admit, job) for job in self.unadmitted]
        return found + [(self.grow, self.workers)] * (not self.grown)

    def admit(self, job):
        self.unadmitted.remove(job)
        self.scheduler.add(job, hashed=self.rng.random() < 0.3, first=self.rng.random() < 0.5)

    def grow(self, workers):
        self.scheduler.grow(workers)
        self.grown = True

    def hashed(self, job):
        del self.hashing[job]
        self.scheduler.hashed(job)

    def arrive(self, worker):
        self.absent.remove(worker)
        self.scheduler.arrived(worker)

    def loaded(self, worker):
        self.loading.remove(worker)
        self.scheduler.loaded(worker, self.rng.choice([1, 50, 1000]))

    def answer(self, worker):
        keys, job = (
            self.rng.sample(self.held[worker], self.rng.randint(1, len(self.held[worker]))),
            self.scheduler.job_of(worker),
        )
        if self.poisons.intersection(keys):
            return self.crash(worker)
        self.held[worker] = [key for key in self.held[worker] if key not in keys]
        self.answers.update(keys)
        self.recovery.progressed(self.faults[job], worker)
        return self.scheduler.answered(worker, singly(number for _, number in keys)) and self.scheduler.close(job)

    def lose_node(self, worker):
        self.loading.discard(worker)
        self.held.pop(worker, None)
        self.hashing = {job: other for job, other in self.hashing.items() if other != worker}
        self.absent.add(worker)
        self.scheduler.departed(worker)

    def crash(self, worker):
        job = self.scheduler.job_of(worker)
        self.held.pop(worker, None)
        if worker in self.loading:
            self.loading.remove(worker)
            self.scheduler.requeue(worker)
            verdict, blamed = self.recovery.could_not_take(self.faults[job], worker, None), []
        else:
            verdict, blamed = self.recovery.crashed(self.faults[job], worker)
        self.blamed.update((job, number) for number in blamed)
        if verdict == Verdict.give_up:
            self.given_up.add(job)
            self.held = {other: keys for other, keys in self.held.items() if self.scheduler.job_of(other) != job}
        if verdict == Verdict.give_up or self.scheduler.is_exhausted(job):
            self.recovery.resume_workers(job)
            self.scheduler.close(job)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=8), st.integers(1, 6), st.booleans(), st.integers(0, 2**32))
def test_every_request_is_answered_once_under_any_order_of_faults(sizes, workers, kills, seed):
    world = World(sizes, workers, rng := random.Random(seed))
    for _ in range(10_000):
        if not world.scheduler.available:
            world.recovery.resume_all_workers()
        world.follow()
        if world.scheduler.finished and not world.unadmitted:
            break
        events = world.events()
        assert events, "the scheduler waits for nothing"
        event, subject = rng.choice(events)
        if event in (world.loaded, world.answer) and rng.random() < 0.15:
            event = world.crash if kills and rng.random() < 0.5 else world.lose_node
        event(subject)
    assert world.scheduler.finished
    outcomes = world.answers + world.blamed
    assert set(outcomes.values()) <= {1}
    assert {key[0] for key in world.keys if key not in outcomes} <= world.given_up
    if not kills:
        assert world.blamed.keys() <= world.poisons, "a lost node counted against a request"
        assert world.poisons or not world.given_up


def test_one_bad_request_among_thousands_is_found_in_a_few_restarts():
    scheduler = Scheduler([0], [0])
    recovery, faults = Recovery(scheduler), JobFaults(0)
    answered, restarts, blamed = 0, 0, []
    while not blamed or not scheduler.is_exhausted(0):
        for action in settle(scheduler, [8000]):
            if isinstance(action, Load):
                scheduler.loaded(0, 10**9)
            elif isinstance(action, Send) and 0 in numbers(action):
                verdict, blamed = recovery.crashed(faults, 0)
                assert verdict == Verdict.retry
                restarts += 1
            elif isinstance(action, Send):
                scheduler.answered(0, action.requests)
                recovery.progressed(faults, 0)
                answered += len(numbers(action))
    assert (blamed, answered, restarts) == ([0], 7999, 7)


def test_next_checkpoint_is_hashed_while_this_one_runs_and_not_opened():
    scheduler = Scheduler(range(3), [0])
    assert settle(scheduler, [8, 8, 8]) == [Open(0), Hash(1, 0), Load(0, 0)]
    scheduler.hashed(1)
    assert settle(scheduler, [8, 8, 8]) == []


def test_workers_take_different_checkpoints_before_they_share_one():
    scheduler = Scheduler(range(2), [0, 1])
    scheduler.grow(3)
    loads = [action for action in settle(scheduler, [8, 80]) if isinstance(action, Load)]
    assert [load.job for load in loads] == [0, 1, 1]


def test_supply_is_bounded_in_tokens_and_keeps_a_samples_requests_together():
    scheduler = Scheduler([0], [0])
    settle(scheduler, [100])
    scheduler.loaded(0, 55)
    assert settle(scheduler, [100]) == [Send(0, 0, [range(8)])]
    assert settle(scheduler, [100]) == []


@pytest.mark.parametrize(("load_seconds", "joins"), [(50, True), (150, False)])
def test_idle_worker_joins_only_if_the_work_left_outweighs_the_load(load_seconds, joins):
    scheduler = Scheduler([0], [0])
    settle(scheduler, [104])
    scheduler.loaded(0, 40, load_seconds)
    settle(scheduler, [104])
    scheduler.answered(0, [range(4)], seconds=4)
    scheduler.grow(2)
    assert (Load(1, 0) in settle(scheduler, [104])) == joins


def test_worker_that_can_swap_joins_although_its_first_load_was_long():
    scheduler = Scheduler([0, 1], [0, 1])
    scheduler.grow(2)
    settle(scheduler, [104, 4])
    for worker in (0, 1):
        scheduler.loaded(worker, 40, 500, can_swap=True)
    settle(scheduler, [104, 4])
    for worker in (0, 1):
        scheduler.answered(worker, [range(4)], seconds=4)
    scheduler.close(1)
    assert Load(1, 0) in settle(scheduler, [104, 4])


def fail_loads(nodes, healthy=()):
    """Workers on these nodes take one job. Returns the nodes that failed before it was given up or loaded."""
    scheduler = Scheduler([0], [0])
    scheduler.grow(len(nodes))
    recovery, faults = Recovery(scheduler), JobFaults(0)
    failed, loading = "", []
    scheduler.nodes = len(set(nodes))
    while True:
        loading += [action.worker for action in settle(scheduler, [1]) if isinstance(action, Load)]
        if nodes[worker := loading.pop(0)] in healthy:
            return failed, "loaded"
        scheduler.requeue(worker)
        failed += nodes[worker]
        if recovery.could_not_take(faults, worker, nodes[worker]) == Verdict.give_up:
            recovery.resume_workers(0)
            assert scheduler.available == len(nodes)
            return failed, "given up"


def test_checkpoint_is_given_up_after_three_loads_but_not_by_one_node_alone():
    assert fail_loads("a") == fail_loads("aaaaa") == ("aaa", "given up")
    assert fail_loads("aaaabbbb") == ("aaaab", "given up")
    assert fail_loads("aaaabbbb", healthy="b") == ("aaaa", "loaded")


def test_loads_that_fail_side_by_side_are_one_attempt():
    scheduler = Scheduler([0], [0])
    scheduler.grow(5)
    recovery, faults = Recovery(scheduler), JobFaults(0)
    assert sum(isinstance(action, Load) for action in settle(scheduler, [100])) == 5
    for worker in range(4):
        scheduler.requeue(worker)
        assert recovery.could_not_take(faults, worker, None) == Verdict.suspend


def test_prompt_that_choices_share_counts_once_against_an_engines_capacity():
    scheduler = Scheduler([0], hashed=[0])
    scheduler.schedule()
    distinct = [0, *itertools.accumulate(1 if number % 4 else 1000 for number in range(400))]
    scheduler.opened(0, [range(400)], costs(400, 1000)._replace(distinct=distinct))
    scheduler.schedule()
    scheduler.loaded(0, 10_000)
    (first,) = scheduler.schedule()
    scheduler.answered(0, [range(12)])
    (second,) = scheduler.schedule()
    assert (first.requests, second.requests) == ([range(40)], [range(40, 52)])


def test_sample_stays_together_although_one_of_its_requests_is_stored():
    scheduler = Scheduler([0], hashed=[0])
    scheduler.schedule()
    scheduler.opened(0, [range(1), range(2, 12)], costs(12))
    scheduler.schedule()
    scheduler.loaded(0, 10)
    assert scheduler.schedule() == [Send(0, 0, [range(1), range(2, 4)])]


def test_each_node_of_a_large_cluster_may_hash_a_checkpoint():
    scheduler = Scheduler(range(100))
    scheduler.grow(64)
    scheduler.nodes = 8
    assert scheduler.schedule() == [Hash(number, number) for number in range(8)]
    assert scheduler.waits_for(63) == "hashing"
