"""Runs one pass of a dialogue, in a fork of the task process, and seals the result if the pass comes to its end."""

import contextlib
import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.forks import ForkedCall
from evalsweep.orchestrator.plan.prepare_dialogue import PreparedDialogue
from evalsweep.orchestrator.plan.speakers import Speaker, Voice
from evalsweep.orchestrator.scoring.asking import Exchange, PassAsker, Side, Standing
from evalsweep.orchestrator.scoring.scorer import Scored, Sealed, check_unedited
from evalsweep.orchestrator.store import sealed
from evalsweep.orchestrator.store.database import Database
from evalsweep.orchestrator.store.records import Record, new_name
from evalsweep.orchestrator.store.replies import Finder
from evalsweep.orchestrator.store.responses import Scope
from evalsweep.tasks.definitions import Task
from evalsweep.tasks.dialogues.protocol import Played, Reply, Role
from evalsweep.tasks.dialogues.sources import source_of
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.keys import digest
from evalsweep.tasks.options import Options
from evalsweep.tasks.requests import Response

_UNREPEATABLE = "Seed what it draws at random, and keep the time and the machine out of its prompts."


@dataclass(frozen=True, slots=True)
class PassEnded:
    standing: Standing
    result: Sealed | None = None
    sealed_keys: Sequence[str] = ()
    """The result's file has the model's responses to these."""


@dataclass(frozen=True, slots=True)
class Pass(ForkedCall[PassEnded]):
    """Runs the task from its start. All that was answered before is found in the store, and so costs little."""

    store: Path
    task: Task
    prepared: PreparedDialogue
    options: Options
    data_dir: Path | None
    sides: Mapping[Role, tuple[Speaker, Scope]]
    live: Role
    """The driver has this role's engine at hand."""
    expected: frozenset[str]
    """The pass before was halted at these requests."""
    recorded: str | None
    blank: Record

    def before_fork(self) -> None:
        source_of(self.task).warm()
        for speaker, _ in self.sides.values():
            speaker.warm()

    def converse(self, scratch: Path, driver: Connection) -> PassEnded:
        check_unedited(self.task, self.prepared)
        voices = {role: Voice(speaker) for role, (speaker, _) in self.sides.items()}
        dialogue, _ = source_of(self.task).load(self.task, self.options, self.data_dir, scratch)
        if digest(dialogue.docs) != self.prepared.data:
            raise InputError(
                "its samples are not those that were prepared", f"If its data is unchanged: {_UNREPEATABLE}"
            )
        with contextlib.closing(Database(self.store)) as database:
            sides = {role: Side(voices[role], Finder(database, scope)) for role, (_, scope) in self.sides.items()}
            asker = PassAsker(sides, self.live, driver, self._recorded_exchanges())
            played = dialogue.play(asker)
        standing = asker.standing
        if standing.has_failed:
            return PassEnded(standing)
        # Without this, the roles would hand such a task back and forth for ever.
        if standing.awaited and self.expected and self.expected.isdisjoint(asker.keys):
            raise InputError("it asks something else each time that it runs", _UNREPEATABLE)
        if standing.awaited:
            return PassEnded(standing)
        assert played
        return self._seal(played, asker)

    def _recorded_exchanges(self) -> dict[str, Exchange] | None:
        if not self.recorded:
            return None
        found = {}
        for record, responses in sealed.read_dialogues(self.store / self.recorded):
            for turn, response in zip(record["turns"], responses, strict=False):
                reply = Reply(**turn["reply"])
                found[turn["place"]] = Exchange("model", turn["place"], reply, response, turn["prompt"], turn["cut"])
        return found

    def _seal(self, played: Played, asker: PassAsker) -> PassEnded:
        by_sample: list[list[Exchange]] = [[] for _ in played.marks]
        for thread, exchanges in sorted(asker.exchanges.items()):
            by_sample[thread.place] += exchanges
        answers = [[exchange for exchange in exchanges if exchange.role == "model"] for exchanges in by_sample]
        records = [
            {"verdicts": _verdicts(exchanges), **record, "turns": list(map(_turn, of_model))}
            for record, exchanges, of_model in zip(played.records, by_sample, answers, strict=True)
        ]
        truncated = sum(any(exchange.is_truncated for exchange in exchanges) for exchanges in answers)
        capped = sum(any(exchange.reply.is_capped for exchange in exchanges) for exchanges in answers)
        unparsed = sum(bool(exchange.reply.unparsed) for exchanges in answers for exchange in exchanges)
        name = new_name(self.blank.result["fingerprint"], self.blank.result["task_hash"], ".parquet")
        window = self.sides["model"][0].window if asker.met_window else None
        blank = dataclasses.replace(self.blank, result=self.blank.result | {"window": window})
        record = Scored(played.scores, truncated, capped, name, unparsed=unparsed).fill(blank, name)
        # A sample has at least one row, even if it has not asked the model.
        responses = [[exchange.response for exchange in exchanges] or [Response("")] for exchanges in answers]
        sealed.write(self.store, record, responses, played.marks, records)
        keys = [response.key for of_sample in responses for response in of_sample]
        return PassEnded(asker.standing, Sealed(record, [], _caveat(self.task.name, answers)), keys)


def _turn(exchange: Exchange) -> dict[str, Any]:
    reply = dataclasses.asdict(exchange.reply)
    return {"place": exchange.place, "prompt": exchange.prompt, "cut": exchange.is_truncated, "reply": reply}


def _verdicts(exchanges: Sequence[Exchange]) -> list[dict[str, Any]]:
    """Returns what the judge wrote, for a task that does not itself say what it made of that."""
    judged = sorted((exchange for exchange in exchanges if exchange.role == "judge"), key=lambda one: one.place)
    return [{"turn": None, "shown_as": None, "verdict": None, "reasons": exchange.reply.text} for exchange in judged]


def _caveat(task: str, answers: Sequence[Sequence[Exchange]]) -> str | None:
    replies = [exchange.reply for exchanges in answers for exchange in exchanges]
    unfinished = [bool(reply.is_capped and reply.reasoning and not reply.text) for reply in replies]
    if unfinished and statistics.fmean(unfinished) > 0.5:
        cause = f"most answers to {task} run out of tokens while reasoning, and so count as empty."
        return f"{cause}\nRaise --gen max_gen_toks."
    return None
