"""Times a checkpoint's answers, and stores the figures as a result, beside its scores."""

import contextlib
import math
import os
import secrets
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from evalsweep.orchestrator.plan.selection import Candidate
from evalsweep.orchestrator.single.calls import Reply
from evalsweep.orchestrator.single.process import Trial
from evalsweep.orchestrator.store import new_log, records, results, runs
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.records import Record
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.keys import digest
from evalsweep.tasks.redaction import redact
from evalsweep.tasks.requests import Request, Sampling
from evalsweep.tasks.scores import Score
from evalsweep.workers import devices
from evalsweep.workers.engines.servers.client import is_here

REVISION = 1
"""Raise it when the figures come to mean something else."""

_FILLER = (
    "On day {n} the keeper climbed the tower, trimmed the lamp, and wrote down the wind, the tide and each ship that "
    "passed. Then she mended a net, baked some bread, and began a long letter to her brother in the city. "
)
_FIGURES: dict[str, tuple[Callable[[Reply], float | None], bool]] = {
    "generated_per_s": (lambda reply: reply.rate, True),
    "prompt_per_s": (lambda reply: reply.prompt_rate, True),
    "first_token_s": (lambda reply: reply.first_token_seconds, False),
}
STATES = ("cold", "cached")


class Load(NamedTuple):
    """What is timed: a prompt of this many tokens, or the user's own, and an answer of that many."""

    prompt: int | str
    answer: int


USUAL = (Load(38, 128), Load(1650, 32))


class Timing(NamedTuple):
    load: Load
    pairs: list[tuple[Reply, Reply]]
    """Each prompt's answers, cold and then cached."""

    @property
    def identical(self) -> float:
        return statistics.fmean(cold.text == cached.text for cold, cached in self.pairs)

    def values(self, figure: str, state: str) -> list[float]:
        found = (_FIGURES[figure][0](pair[STATES.index(state)]) for pair in self.pairs)
        return [own for own in found if own is not None]

    def scores(self) -> Iterator[Score]:
        """The first is the main one: the rate of whichever is longer, the answer or the prompt."""
        reads_most = self.pairs[0][0].prompt_tokens > self.load.answer
        for figure in sorted(_FIGURES, key=lambda name: name == "generated_per_s" and reads_most):
            for state in STATES:
                own = self.values(figure, state)
                # That of a median, for normal noise.
                stderr = math.sqrt(math.pi / 2 / len(own)) * statistics.stdev(own) if own[1:] else None
                median = statistics.median(own) if own else None
                yield Score(figure, state, median, stderr, len(own), _FIGURES[figure][1])
        yield Score("identical", "none", self.identical, None, len(self.pairs), True)

    def rows(self) -> Iterator[dict[str, Any]]:
        for place, state in enumerate(STATES):
            replies = [pair[place] for pair in self.pairs]
            row: dict[str, Any] = {"prompt_tokens": statistics.median_low(own.prompt_tokens for own in replies)}
            row |= {"generated_tokens": statistics.median_low(own.tokens for own in replies), "state": state}
            for figure in _FIGURES:
                own = self.values(figure, state)
                row[figure] = statistics.median(own) if own else None
                row |= {f"{figure}_low": min(own, default=None), f"{figure}_high": max(own, default=None)}
            yield row | {"runs": len(replies), "identical": self.identical == 1}


class Meter:
    """One `speed` command, which the store knows as a run."""

    def __init__(
        self, database: Database, hardware: str | None, tags: Sequence[str], notice: Callable[[str], None]
    ) -> None:
        self._database = database
        self._hardware = hardware
        self._tags = tags
        self._notice = notice
        self._versions = devices.versions()
        self._run = runs.start(
            database, {"tasks": [{"name": "speed"}]}, self._versions, devices.hardware(), forced=False
        )
        self.problems: list[str] = []

    def time(
        self, candidate: Candidate, loads: Sequence[Load], count: int, announce: Callable[[str], None]
    ) -> Iterator[dict[str, Any]]:
        database, own = self._database, candidate.checkpoint
        with contextlib.closing(Trial(candidate, database, new_log(database.folder), self._notice)) as trial:
            if trial.job.limits.always_samples:
                self._notice(
                    f"the server of {own.label} gives no greedy answers, so it is timed sampling at temperature 1, "
                    "and repeated answers may differ."
                )
            for timing in _measure(trial, loads, count, lambda text: announce(f"{own.label}: {text}")):
                hardware = _hardware(trial, self._hardware)
                results.tag(database, [_store(database, self._run, trial, timing, hardware)], self._tags)
                self._versions |= trial.versions
                about = {"name": own.label, **trial.job.names(), "engine": trial.job.engine.name, "hardware": hardware}
                yield from (about | row for row in timing.rows())

    def close(self) -> None:
        state = "incomplete" if self.problems else "timed"
        runs.update(self._database, self._run, state=state, versions=self._versions, problems=self.problems)


def _measure(trial: Trial, loads: Sequence[Load], count: int, announce: Callable[[str], None]) -> Iterator[Timing]:
    # The usual long prompt is shortened to fit. One that the user asked for is not.
    loads = loads or [Load(min(int(own.prompt), trial.window - own.answer - 1), own.answer) for own in USUAL]
    prepared = [(load, [_request(trial, load) for _ in range(1 + count)]) for load in loads]
    trial.hash()
    announce("loading")
    trial.load(max(length + load.answer for load, own in prepared for _, length in own), timing=True)
    for load, ((warm_up, length), *requests) in prepared:
        announce(f"timing {length:,} + {load.answer:,} tokens")
        trial.answer(warm_up)
        yield Timing(load, [(trial.answer(request), trial.answer(request)) for request, _ in requests])


def _request(trial: Trial, load: Load) -> tuple[Request, int]:
    """A random number begins each prompt, so that no cache knows it, not even a server's from an earlier command."""
    length = load.prompt if isinstance(load.prompt, int) else None
    text = load.prompt if length is None else "".join(_FILLER.format(n=n) for n in range(1, length // 30 + 2))
    sampling = Sampling(load.answer, temperature=float(trial.job.limits.always_samples))
    asked = Request("generate_until", f"{secrets.randbelow(900_000) + 100_000} {text}", sampling=sampling)
    request, tokens = trial.render(asked, None if trial.job.limits.completes else [], length=length)
    if request.sampling != asked.sampling:
        raise InputError(
            f"{len(tokens):,} + {load.answer:,} tokens do not fit the window of {trial.job.checkpoint.label}, "
            f"which is {trial.window:,}.",
            "Time a shorter prompt or answer.",
        )
    return request, len(tokens)


def _hardware(trial: Trial, described: str | None) -> str:
    """This machine's says nothing of a server elsewhere."""
    if described:
        return described
    if (serving := trial.job.serving) and not is_here(serving.address):
        return f"the server at {serving.address.host}"
    found = devices.hardware()
    cpu = f"{os.environ.get('OMP_NUM_THREADS') or found['cores']} cores of {found['cpu'] or found['machine']}"
    used = Counter(found["gpus"][: None if serving else trial.job.engine.gpus])
    return " and ".join([*(f"{count} x {name}" for name, count in used.items()), cpu])


def _store(database: Database, run: int, trial: Trial, timing: Timing, hardware: str) -> int:
    """The hardware is part of the variant, so that two machines' figures never join one series."""
    job, load = trial.job, timing.load
    prompt = load.prompt if isinstance(load.prompt, int) else f"text {digest(load.prompt)[:6]}"
    options: dict[str, Any] = {"speed": {"prompt": prompt, "answer": load.answer, "hardware": hardware}}
    # These change no score, and so are not in the engine key. But they do change the speed.
    neutral = {name: own for name, own in job.arguments.engine_args.items() if name not in job.engine.identity}
    options["speed"] |= {"settings": redact(neutral)} if neutral and not job.serving else {}
    options["speed"] |= {"temperature": 1} if job.limits.always_samples else {}
    key = digest(["speed", REVISION, options])
    result = job.names() | {"task": "speed", "task_hash": key, "variant": key, "options": options}
    result |= {"window": None, "truncated": 0, "capped": 0, "finished_at": time.time()}
    task: dict[str, Any] = {"definition": key, "data": None, "prompting": None, "total": None}
    task |= {"shards": [], "members": []}
    files = {name: own.sha256 for name, own in job.digests.items()}
    name = records.new_name(job.fingerprint, key, ".json")
    record = Record(name, result, files, dict(job.engine.identity), task, list(timing.scores()), None)
    records.write(database.folder, record)
    return results.add(database, record, run)
