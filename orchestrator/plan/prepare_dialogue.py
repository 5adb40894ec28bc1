"""Prepares a dialogue, for all checkpoints at once: loads its samples, and rehearses it to see what it will need."""

import dataclasses
import glob
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.forks import ForkedCall
from evalsweep.orchestrator.plan.prepare import REVISION, Preparation, Prepared, code_of, variant
from evalsweep.orchestrator.store import shards
from evalsweep.tasks import unused_options
from evalsweep.tasks.definitions import Task
from evalsweep.tasks.dialogues.protocol import Chat, Halted, Reply, Role, Thread
from evalsweep.tasks.dialogues.sources import source_of
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.keys import digest
from evalsweep.tasks.options import Options, resolve_sampling
from evalsweep.tasks.requests import Request
from evalsweep.tasks.samples import Sample, freeze
from evalsweep.workers.devices import version

_TURNS, _TURNS_WITH_TOOLS = 200, 12
_MADE_UP = "ANSWER: A"
_NO_REQUEST = Request("generate_until", "")
"""A shard has a row for each request, and a dialogue's are not known yet. Each sample gets this one in their place."""


@dataclass(frozen=True, slots=True)
class PreparedDialogue(Prepared):
    """Its `requests` are the least that it will ask. Its keys do not yet cover a judge, a baseline or a window."""

    asked: str = ""
    """Two dialogues that have this hash in common ask the model the same, however they are judged."""
    openings: dict[Role, list[dict[str, Any]]] = field(default_factory=dict)
    """It has the first chats that each role was asked in the rehearsal."""


@dataclass(frozen=True, slots=True)
class PrepareDialogue(ForkedCall[Preparation]):
    task: Task
    definition: str
    options: Options
    data_dir: Path | None
    store: Path

    def before_fork(self) -> None:
        source_of(self.task).warm()

    def in_fork(self, scratch: Path, tell: Callable[[Any], None]) -> Preparation:
        try:
            return self._prepare(scratch)
        except InputError as error:
            raise error.prefixed(f"{self.task.name}: ") from error

    def _prepare(self, scratch: Path) -> Preparation:
        dialogue, sources = source_of(self.task).load(self.task, self.options, self.data_dir, scratch)
        read, rehearsal = {*sources.opened, *sources.side_files}, _Rehearsal()
        dialogue.rehearse(rehearsal)
        if rehearsal.error:
            raise rehearsal.error
        first = next(iter(rehearsal.openings.get("model", ())), Chat([], {"max_tokens": dialogue.budget}))
        options = self._effective(first, len(dialogue.docs) if len(dialogue.docs) < dialogue.total else None)
        samples = [
            Sample(place, freeze(doc), freeze(target), (_NO_REQUEST,))
            for place, (doc, target) in enumerate(zip(dialogue.docs, dialogue.targets, strict=True))
        ]
        code, data = code_of(self.definition, sources.side_files), digest(dialogue.docs)
        series = variant(digest([code, dialogue.version]), data, options)
        is_file = bool(self.task.setting("questions"))
        unused = dict(unused_options.find(self.options, options | {"fewshot": 0}))
        prepared = PreparedDialogue(
            # Another release of a library may score the same samples otherwise. The answers are reused all the same.
            task_hash=digest([REVISION, series, libraries_of(self.task)]),
            variant=series,
            asked=digest([None if is_file else code, dialogue.asked(), options]),
            openings={role: list(map(dataclasses.asdict, chats)) for role, chats in rehearsal.openings.items()},
            definition=self.definition,
            side_files=sources.side_files,
            data=data,
            options=options,
            shards=shards.write(self.store, ((sample, [""], [0]) for sample in samples)),
            total=dialogue.total,
            requests=dialogue.requests,
            tokens=0,
            longest=0,
            truncated=0,
            window=None,
            unused=unused,
        )
        return Preparation(prepared, None, sorted({*sources.patterns, *map(glob.escape, read)}), sorted(sources.hub))

    def _effective(self, first: Chat, limit: int | None) -> dict[str, Any]:
        options = self.options
        sampling = resolve_sampling(first.gen, options.gen)
        if options.repeats > 1 and not sampling.temperature:
            raise InputError(
                f"{options.repeats} repeats of a greedy answer are all alike.", "Sample them: --gen temperature=0.7."
            )
        effective = {
            "chat": options.chat is not False or None,
            "system": options.system or None,
            "think": options.think,
            "think_end": options.think_end,
            "think_start": options.think_start,
            "gen": sampling.changed(),
            # A later turn may be sampled though the first is not.
            "seed": options.seed if sampling.temperature or options.seed != Options().seed else None,
            "repeats": options.repeats if options.repeats > 1 else None,
            "truncate": options.truncate or None,
            "task_args": self.task.config.get("task_args") or None,
            "limit": limit,
        }
        return {name: value for name, value in effective.items() if value is not None}


def libraries_of(task: Task) -> dict[str, str | None]:
    return {name: version(name) for name in task.config.get("libraries", ())}


class _Rehearsal:
    """Asks no model, and gives every chat the same made-up reply."""

    def __init__(self) -> None:
        self.openings: dict[Role, list[Chat]] = {}
        self.error: InputError | None = None
        self._turns: Counter[tuple[Role, Thread]] = Counter()

    async def ask(self, role: Role, thread: Thread, chat: Chat) -> Reply:
        self._turns[role, thread] += 1
        openings = self.openings.setdefault(role, [])
        if self._turns[role, thread] == 1 or (chat.tools and not any(opening.tools for opening in openings)):
            openings.append(chat)
        # An agent would go on until it is told that it is done.
        if self._turns[role, thread] > (_TURNS_WITH_TOOLS if chat.tools else _TURNS):
            raise Halted
        return Reply(_MADE_UP)

    def fail(self, thread: Thread, error: InputError) -> bool:
        self.error = self.error or error
        return True

    def reject(self, thread: Thread, verdict: str, chats: Sequence[Chat] | None = None) -> None:
        pass

    def count_tokens(self, text: str) -> int:
        return len(text) // 4
