"""Prepares a task for one tokenizer and window: renders it, checks its lengths, and writes its shards."""

import contextlib
import dataclasses
import glob
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from evalsweep.orchestrator.forks import ForkedCall
from evalsweep.orchestrator.plan.limits import Limits
from evalsweep.orchestrator.plan.probe import TokenizerSource
from evalsweep.orchestrator.plan.scoring_files import Hashes, covering
from evalsweep.orchestrator.store import shards
from evalsweep.tasks.catalog import is_user_defined
from evalsweep.tasks.definitions import Group, Task, is_local_data
from evalsweep.tasks.errors import InputError, Unsuited
from evalsweep.tasks.harness.lengths import takes_lengths
from evalsweep.tasks.keys import canonical, digest, group_variant
from evalsweep.tasks.options import Options, as_asked
from evalsweep.tasks.prompting import ModelInterface
from evalsweep.tasks.samples import Sample
from evalsweep.workers.checkpoint.files import File
from evalsweep.workers.encoding import Encoder, fit

REVISION = 1
"""It is part of every task hash. Raise it when a fix changes how samples are made or scored."""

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


class _Tally:
    """Adds up a task's samples as they pass, so that they need not be held."""

    def __init__(self) -> None:
        self._frozen = hashlib.sha256()
        self.requests = self.tokens = self.longest = self.truncated = 0
        self.is_changed = False

    def add(self, sample: Sample) -> list[str]:
        """Returns the keys of the sample's requests."""
        keys = sample.request_keys()
        self._frozen.update(canonical([sample.doc_id, sample.doc, sample.target, keys]))
        self.requests += len(keys)
        self.truncated += any(request.truncated for request in sample.requests)
        return keys

    def task_hash(self, definition: str) -> str:
        return digest([REVISION, definition, self._frozen.hexdigest()])


@dataclass(frozen=True, slots=True)
class Prepare(ForkedCall[Preparation]):
    task: Task
    definition: str
    options: Options
    tokenizer: TokenizerSource
    window: int
    data_dir: Path | None
    store: Path
    limits: Limits

    def before_fork(self) -> None:
        from evalsweep.tasks.harness import needles, render  # noqa: F401

        needles.import_for(self.task)
        with contextlib.suppress(InputError):  # The fork will meet the same fault, and report it.
            self.tokenizer.encoder()

    def in_fork(self, scratch: Path, tell: Callable[[Any], None]) -> Preparation:
        """If there is more than one batch of samples, it tells the tokens of the first batch's longest request."""
        try:
            encoder = self.tokenizer.encoder()
        except InputError as error:
            return Preparation(None, Unsuited(error.cause, error.remedy), [], [])
        try:
            return self._prepare(encoder, scratch, tell)
        except Unsuited as refusal:
            return Preparation(None, refusal, [], [])

    def _prepare(self, encoder: Encoder, scratch: Path, tell: Callable[[Any], None]) -> Preparation:
        from evalsweep.tasks.harness.render import Rendering

        if takes_lengths(self.task):
            self.limits.check_counts()
        model = ModelInterface(encoder.tokenizer, encoder.chat, self.window)
        rendering, tally = Rendering(self.task, self.options, model, self.data_dir, scratch), _Tally()

        def fitted() -> Iterator[tuple[Sample, list[str], list[int]]]:
            for place, samples in enumerate(rendering):
                if place == 1:
                    tell(tally.longest)
                yield from self._fit(samples, encoder, tally)

        written = shards.write(self.store, fitted())
        rendered = rendering.result
        sources = rendered.sources
        code = code_of(self.definition, sources.side_files)
        prepared = Prepared(
            task_hash=tally.task_hash(code),
            variant=variant(code, rendered.data, rendered.options),
            definition=self.definition,
            side_files=sources.side_files,
            window=self.window if tally.is_changed else None,
            unused=rendered.unused,
            data=rendered.data,
            options=rendered.options,
            total=rendered.total,
            shards=written,
            requests=tally.requests,
            tokens=tally.tokens,
            longest=tally.longest,
            truncated=tally.truncated,
        )
        files = map(glob.escape, sources.opened | sources.side_files.keys())
        return Preparation(prepared, None, sorted({*sources.patterns, *files}), sorted(sources.hub))

    def _fit(
        self, samples: Sequence[Sample], encoder: Encoder, tally: _Tally
    ) -> Iterator[tuple[Sample, list[str], list[int]]]:
        """Yields each sample as it fits the window, with the keys and the tokens of its requests."""
        spans = iter(encoder.spans([request for sample in samples for request in sample.requests]))
        for sample in samples:
            requests, tokens = [], []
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
                tally.longest = max(tally.longest, min(length + budget, self.window))
            new = dataclasses.replace(sample, requests=tuple(requests))
            tally.is_changed |= new != sample
            tally.tokens += sum(tokens)
            yield new, tally.add(new), tokens

    # The methods from here on let another node run it. See `helpers.Portable`.

    @property
    def is_portable(self) -> bool:
        """Only a task of lm-eval's or ours is, and only if its data is in the mirror."""
        tokenizer = self.tokenizer
        needs_this_machine = tokenizer.remote or tokenizer.trust_remote_code or self.limits.server
        is_plain = not self.task.config.keys() & {"custom_dataset", "class"} and not is_user_defined(self.task)
        return bool(is_plain and not needs_this_machine and self._mirrored())

    def _mirrored(self) -> list[Path]:
        path, name = self.task.config.get("dataset_path"), self.task.config.get("dataset_name")
        if not (self.data_dir and path) or is_local_data(path):
            return []
        return [file for file in (self.data_dir / path / (name or "default")).glob("[!.]*") if file.is_file()]

    def packed(self) -> tuple[Self, dict[str, Path]]:
        assert self.data_dir
        data = {f"data/{file.relative_to(self.data_dir)}": file for file in self._mirrored()}
        return self, data | {f"tokenizer/{name}": file.locate() for name, file in self.tokenizer.files.items()}

    def moved_to(self, folder: Path) -> Self:
        if self.task.digest() != self.definition:
            raise InputError("this node has another definition of the task.")
        files = {name: File(str(folder / "tokenizer" / name)) for name in self.tokenizer.files}
        tokenizer = dataclasses.replace(self.tokenizer, files=files)
        return dataclasses.replace(self, tokenizer=tokenizer, data_dir=folder / "data", store=folder / "store")

    def brought_back(self, result: Preparation, folder: Path) -> Preparation:
        there, here = (glob.escape(str(path)) for path in (folder / "data", self.data_dir))
        if result.hub or not all(pattern.startswith(there) for pattern in result.patterns):
            raise InputError("the task has read other data than it was sent.")
        return dataclasses.replace(result, patterns=[here + pattern.removeprefix(there) for pattern in result.patterns])


def task_hash(definition: str, samples: Iterable[Sample]) -> str:
    tally = _Tally()
    for sample in samples:
        tally.add(sample)
    return tally.task_hash(definition)


def variant(code: str, data: str, options: dict[str, Any]) -> str:
    return digest([code, data, as_asked(options)])


def group_keys(group: Group, members: Sequence[tuple[str, str]]) -> tuple[str, str]:
    """Returns a group's task hash and variant, from those of its members."""
    hashes, variants = map(sorted, zip(*members, strict=True))
    return digest([REVISION, group.digest(), hashes]), group_variant(group.digest(), variants)
