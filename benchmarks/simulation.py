"""Runs the real scheduler on a simulated clock. Its figures say nothing of real hardware beyond the model below."""

import heapq
import itertools
import random
from collections import deque

from evalsweep.orchestrator.scheduler.queue import Costs, singly
from evalsweep.orchestrator.scheduler.scheduler import Load, Open, Scheduler, Send

WORKERS, CHECKPOINTS, LOAD = 64, 100, 217.0
# A step of the engine takes STEP, plus a cost per answer that it extends and per prompt token that it reads.
STEP, PER_ANSWER, PER_PROMPT_TOKEN = 0.015, 0.0001, 0.00005
BATCH, CHUNK, CAPACITY, BUDGET = 128, 8192, 800_000, 32_768
TICK = 0.5


def tasks_of(checkpoint):
    """Returns, per task, each request's prompt, answer and budget. The same four questions are always long."""
    rng = random.Random(checkpoint)
    reasoning = [(300, int(1500 * (20 if n % 50 == 40 else 1) * rng.uniform(0.8, 1.05)), BUDGET) for n in range(198)]
    return [
        reasoning,
        [(900, rng.randrange(50, 250), 256) for _ in range(300)],
        [(600, 0, 0)] * 2000,
        [(60, 0, 0)] * 2000,
    ]


class Engine:
    def __init__(self):
        self.waiting, self.running, self.steps, self.spare = deque(), [], 0, 0.0

    def advance(self, seconds):
        """Returns the numbers of the requests that finish."""
        finished = []
        self.spare += seconds
        while self.spare > 0 and (self.waiting or self.running):
            read = 0
            while self.waiting and read < CHUNK and (len(self.running) < BATCH or not self.waiting[0][2]):
                key, prompt, answer = self.waiting.popleft()
                read += prompt
                heapq.heappush(self.running, (self.steps + answer, key)) if answer else finished.append(key)
            step = STEP + PER_ANSWER * len(self.running)
            steps = 1 if read or not self.running else min(self.running[0][0] - self.steps, int(self.spare / step) + 1)
            self.steps += steps
            self.spare -= steps * step + PER_PROMPT_TOKEN * read
            while self.running and self.running[0][0] <= self.steps:
                finished.append(heapq.heappop(self.running)[1])
        self.spare = min(self.spare, 0)
        return finished


def sweep(jobs, *, history):
    """Returns the time taken over jobs, each a list of requests. With `history`, long answers go first."""
    scheduler = Scheduler(range(len(jobs)), range(len(jobs)))
    scheduler.grow(WORKERS)
    now, loading, engines = 0.0, {}, {}
    while not scheduler.finished:
        opening = True
        while opening:
            opening = False
            for action in scheduler.schedule():
                match action:
                    case Open(job):
                        tokens = [
                            0,
                            *itertools.accumulate(prompt + min(budget, 512) for prompt, _, budget in jobs[job]),
                        ]
                        numbers = range(len(jobs[job]))
                        order = sorted(numbers, key=lambda n, job=job: history and jobs[job][n][1] < 3000)
                        scheduler.opened(job, singly(order), Costs(tokens, tokens, numbers))
                        opening = True
                    case Load(worker, job):
                        # A worker finishes a load that is no longer wanted before it begins the next.
                        loading[worker] = max(now, loading.get(worker, 0)) + LOAD
                        engines[worker] = job, Engine()
                    case Send(worker, job, requests):
                        engines[worker][1].waiting += ((n, *jobs[job][n][:2]) for n in itertools.chain(*requests))
        now += TICK
        for worker, (job, engine) in engines.items():
            if scheduler.job_of(worker) != job:
                continue
            if worker not in loading:
                if scheduler.answered(worker, singly(engine.advance(TICK)), TICK):
                    scheduler.close(job)
            elif loading[worker] <= now:
                del loading[worker]
                scheduler.loaded(worker, CAPACITY, LOAD)
    return now


def lower_bound(jobs):
    """No schedule ends sooner, even one that knows every answer's length.

    The worker that writes a checkpoint's longest answer spends its `chain`: a load, and a step for each token. The
    `rest` of the checkpoint's work falls on that worker too, unless another helps, at the cost of a further load. With
    more checkpoints than workers, some workers have two chains. A time is too short if too few pairs of chains fit in
    it, or if the help that they need, added to all the work, is more than the workers have time for.
    """
    longest = [max(answer for _, answer, _ in job) for job in jobs]
    chains = sorted(LOAD + (STEP + PER_ANSWER) * tokens for tokens in longest)
    rests = [
        sum(PER_PROMPT_TOKEN * prompt + PER_ANSWER * answer for prompt, answer, _ in job) - PER_ANSWER * tokens
        for job, tokens in zip(jobs, longest, strict=True)
    ]
    doubled = len(jobs) - WORKERS

    def pairs(seconds):
        """Returns the most pairs of chains that each fit in this time, up to those that are needed."""
        left, found = deque(chains), 0
        while len(left) > 1:
            if left.pop() + left[0] <= seconds:
                left.popleft()
                found += 1
        return min(found, doubled)

    def is_too_short(seconds):
        helps = 2 * doubled - pairs(seconds - min(rests)) - pairs(seconds - 2 * min(rests))
        return pairs(seconds) < doubled or sum(chains) + sum(rests) + helps * LOAD > WORKERS * seconds

    bound = next(seconds for seconds in itertools.count() if not is_too_short(seconds + 1))
    assert 0 < doubled <= WORKERS and bound < sum(chains[:3]), "the argument takes no worker to have three chains"
    return bound


def report(_):
    tasks = [tasks_of(checkpoint) for checkpoint in range(CHECKPOINTS)]
    jobs = [[request for task in job for request in task] for job in tasks]
    bound = lower_bound(jobs)
    print(f"simulated: {WORKERS} workers, {CHECKPOINTS} checkpoints, {LOAD:.0f} s a load; lower bound {bound:,.0f} s")
    for name, seconds in (
        ("evalsweep, knowing the long answers from earlier checkpoints", sweep(jobs, history=True)),
        ("evalsweep, with an empty store", sweep(jobs, history=False)),
        ("one job per checkpoint and task", sweep([task for job in tasks for task in job], history=False)),
    ):
        print(f"{name}: {seconds:,.0f} s, {seconds / bound:.3f} times the bound")
