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
from evalsweep.orchestrator.single.process import EngineProcess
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
# Each figure has a function that reads it from a reply, and says whether higher is better.
_FIGURES: dict[str, tuple[Callable[[Reply], float | None], bool]] = {
    "generated_per_s": (lambda reply: reply.rate, True),
    "prompt_per_s": (lambda reply: reply.prompt_rate, True),
    "first_token_s": (lambda reply: reply.first_token_seconds, False),
}
STATES = ("cold", "cached")


class SpeedCase(NamedTuple):
    """Says what is timed: a prompt, as a number of tokens or as the user's text, and the answer's tokens."""

    prompt: int | str
    answer: int


DEFAULT_CASES = (SpeedCase(38, 128), SpeedCase(1650, 32))


class Timing(NamedTuple):
    case: SpeedCase
    pairs: list[tuple[Reply, Reply]]
    """Each prompt is answered twice, cold and then cached."""

    @property
    def identical(self) -> float:
        return statistics.fmean(cold.text == cached.text for cold, cached in self.pairs)

    def values(self, figure: str, state: str) -> list[float]:
        values = (_FIGURES[figure][0](pair[STATES.index(state)]) for pair in self.pairs)
        return [value for value in values if value is not None]

    def scores(self) -> Iterator[Score]:
        """Yields the main score first, which is the rate of whichever is longer, the answer or the prompt."""
        prompt_is_longer = self.pairs[0][0].prompt_tokens > self.case.answer
        for figure in sorted(_FIGURES, key=lambda name: name == "generated_per_s" and prompt_is_longer):
            for state in STATES:
                values = self.values(figure, state)
                # This is the standard error of a median, for normal noise.
                stderr = math.sqrt(math.pi / 2 / len(values)) * statistics.stdev(values) if values[1:] else None
                median = statistics.median(values) if values else None
                yield Score(figure, state, median, stderr, len(values), _FIGURES[figure][1])
        yield Score("identical", "none", self.identical, None, len(self.pairs), True)

    def rows(self) -> Iterator[dict[str, Any]]:
        for place, state in enumerate(STATES):
            replies = [pair[place] for pair in self.pairs]
            row: dict[str, Any] = {"prompt_tokens": statistics.median_low(reply.prompt_tokens for reply in replies)}
            row |= {"generated_tokens": statistics.median_low(reply.tokens for reply in replies), "state": state}
            for figure in _FIGURES:
                values = self.values(figure, state)
                row[figure] = statistics.median(values) if values else None
                row |= {f"{figure}_low": min(values, default=None), f"{figure}_high": max(values, default=None)}
            yield row | {"runs": len(replies), "identical": self.identical == 1}


class SpeedRun:
    """Times checkpoints for one `speed` command, which the store records as a run."""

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
        self.problems: list[InputError] = []

    def time(
        self, candidate: Candidate, cases: Sequence[SpeedCase], count: int, announce: Callable[[str], None]
    ) -> Iterator[dict[str, Any]]:
        database = self._database
        label = candidate.checkpoint.label
        with contextlib.closing(EngineProcess(candidate, database, new_log(database.folder), self._notice)) as process:
            if process.job.limits.always_samples:
                self._notice(
                    f"the server of {label} gives no greedy answers, so it is timed sampling at temperature 1, "
                    "and repeated answers may differ."
                )
            for timing in _measure(process, cases, count, lambda text: announce(f"{label}: {text}")):
                hardware = _hardware(process, self._hardware)
                results.tag(database, [_store(database, self._run, process, timing, hardware)], self._tags)
                self._versions |= process.versions
                subject = {
                    "name": label,
                    **process.job.names(),
                    "engine": process.job.engine.name,
                    "hardware": hardware,
                }
                yield from (subject | row for row in timing.rows())

    def close(self) -> None:
        state = "incomplete" if self.problems else "timed"
        problems = [str(problem) for problem in self.problems]
        runs.update(self._database, self._run, state=state, versions=self._versions, problems=problems)


def _measure(
    process: EngineProcess, cases: Sequence[SpeedCase], count: int, announce: Callable[[str], None]
) -> Iterator[Timing]:
    # The usual long prompt is shortened to fit. One that the user asked for is not.
    cases = cases or [
        SpeedCase(min(int(case.prompt), process.window - case.answer - 1), case.answer) for case in DEFAULT_CASES
    ]
    prepared = [(case, [_request(process, case) for _ in range(1 + count)]) for case in cases]
    process.hash_weights()
    announce("loading")
    process.load(max(length + case.answer for case, requests in prepared for _, length in requests), timing=True)
    for case, ((warm_up, length), *requests) in prepared:
        announce(f"timing {length:,} + {case.answer:,} tokens")
        process.answer(warm_up)
        yield Timing(case, [(process.answer(request), process.answer(request)) for request, _ in requests])


def _request(process: EngineProcess, case: SpeedCase) -> tuple[Request, int]:
    """Returns a request and its prompt's length. A random number begins it, so that not even a server has it cached."""
    length = case.prompt if isinstance(case.prompt, int) else None
    text = case.prompt if length is None else "".join(_FILLER.format(n=n) for n in range(1, length // 30 + 2))
    sampling = Sampling(case.answer, temperature=float(process.job.limits.always_samples))
    unfitted = Request("generate_until", f"{secrets.randbelow(900_000) + 100_000} {text}", sampling=sampling)
    request, tokens = process.render(unfitted, None if process.job.limits.completes else [], length=length)
    if request.sampling != unfitted.sampling:
        raise InputError(
            f"{len(tokens):,} + {case.answer:,} tokens do not fit the window of {process.job.checkpoint.label}, "
            f"which is {process.window:,}.",
            "Time a shorter prompt or answer.",
        )
    return request, len(tokens)


def _hardware(process: EngineProcess, described: str | None) -> str:
    """Describes what the engine runs on. This machine's hardware says nothing of a server elsewhere."""
    if described:
        return described
    if (serving := process.job.serving) and not is_here(serving.address):
        return f"the server at {serving.address.host}"
    machine = devices.hardware()
    cpu = f"{os.environ.get('OMP_NUM_THREADS') or machine['cores']} cores of {machine['cpu'] or machine['machine']}"
    gpus = Counter(machine["gpus"][: None if serving else process.job.engine.gpus])
    return " and ".join([*(f"{count} x {name}" for name, count in gpus.items()), cpu])


def _store(database: Database, run: int, process: EngineProcess, timing: Timing, hardware: str) -> int:
    """Adds the result. Its variant covers the hardware, so that two machines' figures never join one series."""
    job, case = process.job, timing.case
    prompt = case.prompt if isinstance(case.prompt, int) else f"text {digest(case.prompt)[:6]}"
    options: dict[str, Any] = {"speed": {"prompt": prompt, "answer": case.answer, "hardware": hardware}}
    # These change no score, and so are not in the engine key. But they do change the speed.
    neutral = {name: value for name, value in job.arguments.engine_args.items() if name not in job.engine.identity}
    options["speed"] |= {"settings": redact(neutral)} if neutral and not job.serving else {}
    options["speed"] |= {"temperature": 1} if job.limits.always_samples else {}
    key = digest(["speed", REVISION, options])
    result = job.names() | {"task": "speed", "task_hash": key, "variant": key, "options": options}
    result |= {"window": None, "truncated": 0, "capped": 0, "finished_at": time.time()}
    task: dict[str, Any] = {"definition": key, "data": None, "prompting": None, "total": None}
    task |= {"shards": [], "members": []}
    files = {name: file.sha256 for name, file in job.digests.items()}
    name = records.new_name(job.fingerprint, key, ".json")
    record = Record(name, result, files, dict(job.engine.identity), task, list(timing.scores()), None)
    records.write(database.folder, record)
    return results.add(database, record, run)
