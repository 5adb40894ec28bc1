"""Makes up training runs' marks, and plays a policy's visits on a simulated clock."""

import csv
import hashlib
import heapq
import json
from typing import NamedTuple

import numpy as np
from scipy import special

from evalsweep.orchestrator.policies.rounds import Prices, Rounds


def training_run(scores, size, random, flips=0.05):
    """Returns a row of marks for each score, with the easy samples first. Two checkpoints differ on about `flips`."""
    hardness = special.ndtri((np.arange(size) + 0.5) / size)
    noise = flips / 0.45
    skills = special.ndtri(np.array(scores))[:, None] * np.hypot(1, noise)
    return (skills + random.normal(0, noise, (len(scores), size)) > hardness).astype(float)


def with_exact_scores(scores, size, random, flips=0.05):
    """Like `training_run`, but each row's mean is its score."""
    ease = random.normal(0, flips / 0.45, (len(scores), size)) - special.ndtri((np.arange(size) + 0.5) / size)
    ranks = np.argsort(np.argsort(-ease, axis=1), axis=1)
    return (ranks < np.round(np.array(scores) * size)[:, None]).astype(float)


def cruxeval(data):
    with (data / "outcomes" / "cruxeval.csv").open() as lines:
        return np.array([row[1:] for row in csv.reader(lines)][1:], float).T


def shuffled(marks, random):
    return marks[:, random.permutation(marks.shape[1])]


class Played(NamedTuple):
    share: float
    """It asked this share of a full sweep's requests."""
    loads: int
    seconds: float
    full_seconds: float


def play(policy, marks, load=1.0, sample=0.004, workers=1, reach=1):
    """Marks are known as soon as a part of a visit ends. A worker keeps its checkpoint for as long as it may."""
    count, size = marks.shape
    rounds, now, parts, waiting = Rounds(policy, count, reach), 0.0, [], []

    def go_on(checkpoint, wait):
        start = rounds.reached[checkpoint]
        if (end := rounds.go_on(checkpoint, is_awaited=bool(waiting))) > start:
            heapq.heappush(parts, (now + wait + (end - start) * sample, checkpoint, start, end))
        return end > start

    while not rounds.is_over:
        busy = {checkpoint for _, checkpoint, _, _ in parts}
        waiting += [checkpoint for checkpoint in rounds.due() if checkpoint not in {*busy, *waiting}]
        while waiting and len(parts) < workers:
            rounds.loads += go_on(waiting.pop(0), load)
        now, checkpoint, start, end = heapq.heappop(parts)
        rounds.priced(Prices(load, sample))
        go_on(checkpoint, 0)
        rounds.marked(checkpoint, marks[checkpoint, start:end])
    full_seconds = -(-count // workers) * (load + size * sample)
    return Played(sum(rounds.reached.values()) / marks.size, rounds.loads, now, full_seconds)


def scripted_run(folder, model, skills, size):
    """Writes a run, and a task `quiz` on which the scripted engine has these skills. Returns the sweep's flags."""
    from support import tiny

    checkpoints = tiny.training_run(model, folder / "math", range(len(skills)))
    hashes = [hashlib.sha256((one / "model.safetensors").read_bytes()).hexdigest() for one in checkpoints]
    (folder / "skills.json").write_text(json.dumps(dict(zip(hashes, skills, strict=True))))
    rows = (f"Is it {number}?,yes,no,A\n" for number in range(size))
    (folder / "quiz.csv").write_text("question,A,B,answer\n" + "".join(rows))
    return ["-c", "math", "-t", "quiz.csv", "--engine", "scripted", "--engine-arg", f"skills={folder / 'skills.json'}"]
