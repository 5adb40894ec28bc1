"""Simulates a large cluster under the real scheduler, to show where one driver saturates.

What a message and a result cost the driver and the pool is measured first, on real Ray. The rest is a model: a GPU
answers `RATE` requests a second, and there are always cores to score with.
"""

import heapq
import itertools
import random
import time
from collections import deque
from typing import NamedTuple

import release
from overhead import sweep, write_checkpoints, write_task

from evalsweep.orchestrator.scheduler.queue import Costs
from evalsweep.orchestrator.scheduler.scheduler import Load, Open, Scheduler, Send

CHECKPOINTS, RATE, START, SWAP = 1000, 1000, 217.0, 20.0
CAPACITY, PROMPT = 800_000, 700
MMLU_REQUESTS, MMLU_TASKS = 56_168, 57
LOST_SHARE = 0.01
"""This share of the workers lose their node, each at a random time, and do not come back."""
REPORT_SECONDS, DUE_SHARE = 0.25, 0.25
STEP = 0.05


class Prices(NamedTuple):
    """Each is in CPU seconds."""

    driver_message: float
    pool_message: float
    driver_result: float


def measure_prices(folder):
    """Each price is the difference between two sweeps. An engine that takes one token gets a message per question."""
    questions, checkpoints, tasks = 5000, 20, 50
    write_checkpoints(folder, 1)
    write_task(folder, "many", (f"Question {n}:" for n in range(questions)), "ABCD")
    sweep(release.CURRENT, folder, "--dry-run")
    few, many = (
        sweep(release.CURRENT, folder, "--force", "--engine-arg", f"capacity={tokens}", with_children=True)
        for tokens in (1_000_000, 1)
    )
    write_checkpoints(folder := folder / "results", checkpoints)
    runs = []
    for added in (range(1), range(1, tasks + 2)):
        for task in added:
            write_task(folder, str(task), [f"Question {task}:"], "ABCD")
        sweep(release.CURRENT, folder, "--dry-run")
        runs.append(sweep(release.CURRENT, folder))
    return Prices(
        (many.cpu_seconds - few.cpu_seconds) / questions,
        (many.pool_cpu_seconds - few.pool_cpu_seconds) / questions,
        (runs[1].cpu_seconds - runs[0].cpu_seconds) / (checkpoints * tasks),
    )


class Server:
    """It stands for a process that does one thing at a time."""

    def __init__(self):
        self.free_at = self.busy = 0.0

    def serve(self, now, seconds):
        """Returns when the work is done."""
        self.free_at = max(now, self.free_at) + seconds
        self.busy += seconds
        return self.free_at


class Engine:
    """Answers its requests in order."""

    def __init__(self, job):
        self.job, self.queue, self.held, self.done_at = job, deque(), 0, 0.0

    def add(self, now, requests):
        count = sum(map(len, requests))
        self.queue += requests
        self.held += count
        self.done_at = max(now, self.done_at) + count / RATE

    def finished(self, now):
        return self.held - max(0, int((self.done_at - now) * RATE))

    def due(self, now):
        return now + min(REPORT_SECONDS, max(0, DUE_SHARE * self.held - self.finished(now)) / RATE)

    def collect(self, now):
        left, answered = self.finished(now), []
        self.held -= left
        while left:
            numbers = self.queue.popleft()
            answered.append(numbers[:left])
            if numbers[left:]:
                self.queue.appendleft(numbers[left:])
            left -= len(answered[-1])
        return answered


class Cluster:
    def __init__(self, workers, suites, prices):
        """A checkpoint's work is MMLU so many times over."""
        self.prices, self.requests, self.results = prices, suites * MMLU_REQUESTS, suites * MMLU_TASKS
        distinct = [0, *itertools.accumulate(1 if number % 4 else PROMPT for number in range(self.requests))]
        tokens = range(0, (self.requests + 1) * PROMPT, PROMPT)
        self.costs = Costs(tokens, distinct, [number // 4 for number in range(self.requests)])
        self.scheduler = Scheduler(range(CHECKPOINTS), range(CHECKPOINTS))
        self.scheduler.grow(workers)
        self.driver, self.pool = Server(), Server()
        self.now, self.events, self.serials = 0.0, [], itertools.count()
        self.uncommitted = 0.0
        """The driver owes this much work on results, which it does between messages."""
        self.engines, self.loaded_at, self.replied = {}, {}, []
        rng, work = random.Random(0), CHECKPOINTS * self.requests / RATE
        self.losses = [rng.uniform(0, START + work / workers) for _ in range(round(LOST_SHARE * workers))]
        for worker, when in zip(rng.sample(range(workers), len(self.losses)), self.losses, strict=True):
            self.at(when, self.lose, worker)
        # No schedule ends sooner: every worker starts an engine, and every further checkpoint takes a swap.
        alive = workers - len(self.losses)
        needed = work + max(0, CHECKPOINTS - workers) * SWAP - sum(max(0, when - START) for when in self.losses)
        self.bound = START + needed / alive

    def at(self, when, *event):
        heapq.heappush(self.events, (when, next(self.serials), event))

    def run(self):
        """Returns the times of the last answer and of the last result."""
        while not self.scheduler.finished:
            busy = self.driver.busy
            self.schedule()
            self.now += STEP
            while self.events and self.events[0][0] <= self.now:
                when, _, (handle, worker, *details) = heapq.heappop(self.events)
                if not details or (
                    self.engines.get(worker) is details[0] and self.scheduler.job_of(worker) is not None
                ):
                    handle(when, worker, *details)
            self.uncommitted = max(0, self.uncommitted - max(0, STEP - (self.driver.busy - busy)))
        return self.now, self.now + self.uncommitted

    def schedule(self):
        started, opening = time.process_time(), True
        while opening:
            opening = False
            for action in self.scheduler.schedule():
                match action:
                    case Open(job):
                        self.scheduler.opened(job, [range(self.requests)], self.costs)
                        opening = True
                    case Load(worker, job):
                        # A worker finishes a load that is no longer wanted before it begins the next.
                        seconds = SWAP if worker in self.loaded_at else START
                        self.loaded_at[worker] = max(self.now, self.loaded_at.get(worker, 0)) + seconds
                        self.engines[worker] = Engine(job)
                        self.at(self.loaded_at[worker], self.loaded, worker, self.engines[worker], seconds)
                    case Send(worker, _, requests):
                        self.engines[worker].add(self.now, requests)
        self.driver.serve(self.now, time.process_time() - started)
        for worker, engine in self.replied:
            self.at(engine.due(self.now), self.report, worker, engine)
        self.replied = []

    def loaded(self, _, worker, engine, seconds):
        self.scheduler.loaded(worker, CAPACITY, seconds, swapped=seconds == SWAP, can_swap=True)
        self.replied.append((worker, engine))

    def report(self, now, worker, engine):
        self.at(self.pool.serve(now, self.prices.pool_message), self.relayed, worker, engine, engine.collect(now))

    def relayed(self, now, worker, engine, answered):
        self.at(self.driver.serve(now, self.prices.driver_message), self.answered, worker, engine, answered)
        self.uncommitted += sum(map(len, answered)) * self.results / self.requests * self.prices.driver_result

    def answered(self, _, worker, engine, answered):
        self.replied.append((worker, engine))
        if self.scheduler.answered(worker, answered, sum(map(len, answered)) / RATE):
            self.scheduler.close(engine.job)

    def lose(self, _, worker):
        self.engines.pop(worker, None)
        self.scheduler.departed(worker)


def simulate(prices):
    for suites, workers in ((1, 64), (1, 256), (1, 1024), (5, 1024), (5, 2048)):
        cluster = Cluster(workers, suites, prices)
        answered, scored = cluster.run()
        driver, pool = (server.busy / (answered - START) for server in (cluster.driver, cluster.pool))
        print(
            f"simulated: {workers:,} workers, {CHECKPOINTS:,} checkpoints of {cluster.requests:,} requests: "
            f"the last answer at {answered:,.0f} s, {answered / cluster.bound:.3f} times the bound of "
            f"{cluster.bound:,.0f} s, and the last result at {scored:,.0f} s. "
            f"Messages take {driver:.0%} of the driver's time after the first load, and {pool:.0%} of the pool's",
            flush=True,
        )


def report(folder):
    prices = measure_prices(folder)
    print("measured:", ", ".join(f"{name} {price * 1000:.2f} ms" for name, price in prices._asdict().items()))
    simulate(prices)
