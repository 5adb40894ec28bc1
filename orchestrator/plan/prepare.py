"""Prepares a task for one tokenizer and window: renders it, checks its lengths, and writes its shards."""

import dataclasses
import glob
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.plan.limits import Limits
from evalsweep.orchestrator.plan.probe import TokenizerSource
from evalsweep.orchestrator.plan.scoring_files import Hashes, covering
from evalsweep.orchestrator.store import shards
from evalsweep.orchestrator.task_process import forked
from evalsweep.tasks.definitions import Group, Task
from evalsweep.tasks.errors import InputError, Unsuited
from evalsweep.tasks.harness.lengths import takes_lengths
from evalsweep.tasks.keys import canonical, digest
from evalsweep.tasks.options import Options, as_asked
from evalsweep.tasks.prompting import ModelInterface
from evalsweep.tasks.samples import Sample
from evalsweep.workers.encoding import Encoder, fit

REVISION = 1
"""It is part of every task hash. Raise it when a fix changes how samples are made or scored."""

_ENCODE_AT_ONCE = 1 << 21
# Few answers use a large budget. Counting all of it against a worker's supply would leave its batch nearly empty.
_EXPECTED_ANSWER = 512


@dataclass(frozen=True, slots=True)
class Prepared:
    """Describes a task whose shards are written. The store remembers it under the names of these fields."""

    task_hash: str
    variant: str
    definition: str
    side_files: dict[str, str]
    """It maps each file that a user's task imports or reads beside its definition to its hash."""
    data: str
    options: dict[str, Any]
    shards: list[str]
    total: int
    """The task has this many samples without the limit."""
    requests: int
    tokens: int
    """This counts all requests, with an allowance for each answer."""
    longest: int
    truncated: int
    """This many samples have a prompt that was cut."""
    window: int | None
    """The window is set only if it changed a request."""
    unused: dict[str, str]
    """It says of each flag or metric that has no effect why that is."""
    scoring_files: Hashes = dataclasses.field(default_factory=dict)
    """A user's task reads these when it is scored. `task_hash` and `variant` do not cover them, but `keys` do."""

    @property
    def code(self) -> str:
        return covering(code_of(self.definition, self.side_files), self.scoring_files)

    @property
    def keys(self) -> tuple[str, str]:
        """Returns the task hash and the variant under which its results are stored."""
        return covering(self.task_hash, self.scoring_files), covering(self.variant, self.scoring_files)


def code_of(definition: str, side_files: dict[str, str]) -> str:
    return digest([definition, sorted(side_files.values())]) if side_files else definition


@dataclass(frozen=True, slots=True)
class Preparation:
    prepared: Prepared | None
    refusal: Unsuited | None
    """It says why this tokenizer or window cannot take the task."""
    patterns: list[str]
    hub: list[tuple[str, str]]


@dataclass(frozen=True, slots=True)
class Prepare:
    task: Task
    definition: str
    options: Options
    tokenizer: TokenizerSource
    window: int
    data_dir: Path | None
    store: Path
    limits: Limits

    def run(self) -> Preparation:
        # These are imported and loaded before the fork, so that the next task finds them ready.
        from evalsweep.tasks.harness import needles, render  # noqa: F401

        needles.import_for(self.task)
        try:
            encoder = self.tokenizer.encoder()
        except InputError as error:
            return Preparation(None, Unsuited(error.cause, error.remedy), [], [])
        return forked(lambda scratch: self._prepare(encoder, scratch))

    def _prepare(self, encoder: Encoder, scratch: Path) -> Preparation:
        from evalsweep.tasks.harness.render import render

        try:
            if takes_lengths(self.task):
                self.limits.check_counts()
            model = ModelInterface(encoder.tokenizer, encoder.chat, self.window)
            rendered = render(self.task, self.options, model, self.data_dir, scratch)
        except Unsuited as refusal:
            return Preparation(None, refusal, [], [])
        # These are copied now, since what is opened from here on is not the task's doing.
        side_files = rendered.sources.side_files
        files = map(glob.escape, rendered.sources.opened | side_files.keys())
        sources = sorted({*rendered.sources.patterns, *files}), sorted(rendered.sources.hub)
        try:
            fitted = list(self._fit(rendered.samples, encoder))
        except Unsuited as refusal:
            return Preparation(None, refusal, *sources)
        code = code_of(self.definition, side_files)
        changed = any(new != old for (new, _, _), old in zip(fitted, rendered.samples, strict=True))
        prepared = Prepared(
            task_hash=task_hash(code, [sample for sample, _, _ in fitted]),
            variant=variant(code, rendered.data, rendered.options),
            definition=self.definition,
            side_files=side_files,
            window=self.window if changed else None,
            unused=rendered.unused,
            data=rendered.data,
            options=rendered.options,
            total=rendered.total,
            shards=shards.write(self.store, ((sample, tokens) for sample, tokens, _ in fitted)),
            requests=sum(len(sample.requests) for sample, _, _ in fitted),
            tokens=sum(sum(tokens) for _, tokens, _ in fitted),
            longest=max(longest for _, _, longest in fitted),
            truncated=sum(any(request.truncated for request in sample.requests) for sample, _, _ in fitted),
        )
        return Preparation(prepared, None, *sources)

    def _fit(self, samples: Sequence[Sample], encoder: Encoder) -> Iterator[tuple[Sample, list[int], int]]:
        """Yields each sample as it fits the window, the tokens of its requests, and the most that one takes."""
        sizes = itertools.accumulate(sum(len(request.prompt) for request in sample.requests) for sample in samples)
        for _, group in itertools.groupby(
            zip(samples, sizes, strict=True), key=lambda pair: pair[1] // _ENCODE_AT_ONCE
        ):
            chunk = [sample for sample, _ in group]
            spans = iter(encoder.spans([request for sample in chunk for request in sample.requests]))
            for sample in chunk:
                requests, tokens, longest = [], [], 0
                for request, request_spans in zip(sample.requests, spans, strict=False):
                    try:
                        fitted = fit(request, request_spans, self.window, truncate=self.options.truncate)
                    except Unsuited as refusal:
                        raise refusal.prefixed(f"sample {sample.doc_id}: ") from None
                    if self.limits.server:
                        self.limits.check(fitted)
                    budget = fitted.sampling.max_tokens if fitted.sampling else 0
                    length = sum(len(span.tokens) for span in request_spans)
                    length = min(length, self.window - budget) if fitted.truncated else length
                    requests.append(fitted)
                    tokens.append(length + min(budget, _EXPECTED_ANSWER))
                    longest = max(longest, min(length + budget, self.window))
                yield dataclasses.replace(sample, requests=tuple(requests)), tokens, longest


def task_hash(definition: str, samples: Sequence[Sample]) -> str:
    frozen = hashlib.sha256()
    for sample in samples:
        keys = [request.key() for request in sample.requests]
        frozen.update(canonical([sample.doc_id, sample.doc, sample.target, keys]))
    return digest([REVISION, definition, frozen.hexdigest()])


def variant(code: str, data: str, options: dict[str, Any]) -> str:
    return digest([code, data, as_asked(options)])


def group_keys(group: Group, members: Sequence[tuple[str, str]]) -> tuple[str, str]:
    """Returns a group's task hash and variant, from those of its members."""
    hashes, variants = map(sorted, zip(*members, strict=True))
    return digest([REVISION, group.digest(), hashes]), digest([group.digest(), variants])
