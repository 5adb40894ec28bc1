"""Runs a user's file as a dialogue: has the model answer each turn, and then has each answer marked or judged."""

import asyncio
import contextlib
import glob
import math
import statistics
from collections import defaultdict
from collections.abc import Awaitable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from evalsweep.tasks.builtin import written
from evalsweep.tasks.definitions import Task
from evalsweep.tasks.dialogues import verdicts
from evalsweep.tasks.dialogues.protocol import Asker, Chat, Halted, Message, Played, Role, Thread
from evalsweep.tasks.harness.sources import Sources
from evalsweep.tasks.options import Options, limited
from evalsweep.tasks.questions import scripts
from evalsweep.tasks.scores import Score

T = TypeVar("T")

_ANSWER_BUDGET, _VERDICT_BUDGET = 1024, 4096
_MOST_AT_ONCE = 4096
_LOWER_IS_BETTER = ("unreadable",)


def warm() -> None:
    pass


def load(task: Task, options: Options, data_dir: Path | None, scratch: Path) -> tuple["FileTask", Sources]:
    file = task.config["dataset_kwargs"]["data_files"]
    paths = filter(None, (file[name] for name in ("path", "baseline", "references")))
    docs = scripts.read(scripts.Reading(**file)).docs
    return FileTask(docs, task.config["judging"], task.config["rubric"], options), Sources(set(map(glob.escape, paths)))


class FileTask:
    version = None

    def __init__(self, docs: list[dict[str, Any]], judging: str, rubric: str | None, options: Options) -> None:
        """`judging` is also `match`, by which an answer is compared with its reference as text."""
        self.docs = docs[: limited(len(docs), options.limit)]
        self.total = len(docs)
        self.targets = [doc.get("better") or next(iter(doc["references"][-1]), None) for doc in self.docs]
        self.budget = _VERDICT_BUDGET if judging == "labels" else _ANSWER_BUDGET
        self._judging = judging
        self._rubric = rubric
        self._options = options
        self.requests = options.repeats * sum(map(self._count_requests, self.docs))

    def _count_requests(self, doc: dict[str, Any]) -> int:
        turns = len(doc["turns"])
        if self._judging == "compare":
            return (3 if "baseline" in doc else 4) * turns
        further = {"labels": 1, "match": 0, "rate": turns, "grade": sum(map(bool, doc["references"]))}
        return turns + further[self._judging]

    def asked(self) -> Any:
        return self.docs if self._judging == "labels" else [[doc["context"], doc["turns"]] for doc in self.docs]

    def rehearse(self, asker: Asker) -> None:
        longest = max(range(len(self.docs)), key=lambda place: len(str(self._opening(self.docs[place]))))
        with contextlib.suppress(Halted):
            asyncio.run(self._play_thread(asker, Thread(longest)))

    def play(self, asker: Asker) -> Played | None:
        repeats = self._options.repeats
        threads = [Thread(place, repeat) for place in range(len(self.docs)) for repeat in range(repeats)]
        try:
            outcomes = asyncio.run(self._play_all(asker, threads))
        except Halted:
            return None
        marks: list[dict[str, Any]] = []
        records = []
        for start in range(0, len(outcomes), repeats):
            tries = outcomes[start : start + repeats]
            metrics = _means([metrics for metrics, _ in tries])
            answers = [record["conversation"][-1]["content"] for _, record in tries]
            marks.append({"none": {"metrics": metrics, "filtered": answers}})
            judged = [verdict for _, record in tries for verdict in record["verdicts"]]
            records.append(tries[0][1] | {"verdicts": judged})
        return Played(_scores([mark["none"]["metrics"] for mark in marks]), marks, records)

    async def _play_all(self, asker: Asker, threads: Sequence[Thread]) -> list[Any]:
        room = asyncio.Semaphore(_MOST_AT_ONCE)

        async def play_thread(thread: Thread) -> Any:
            async with room:
                return await self._play_thread(asker, thread)

        return await _side_by_side(map(play_thread, threads))

    async def _play_thread(self, asker: Asker, thread: Thread) -> tuple[dict[str, float], dict[str, Any]]:
        """Returns the sample's metrics, and its record."""
        doc, judge = self.docs[thread.place], _Judge(asker, thread, self._rubric)
        if self._judging == "labels":
            return await judge.measure(doc)
        conversation = await self._converse(asker, "model", thread)
        # Each of these is the conversation up to the answer to one turn.
        ends = range(len(conversation) - 2 * len(doc["turns"]) + 2, len(conversation) + 1, 2)
        turns = [(conversation[:end], references) for end, references in zip(ends, doc["references"], strict=True)]
        if self._judging == "match":
            by_turn = [_match(messages[-1]["content"], references) for messages, references in turns]
        elif self._judging == "compare":
            other = await self._converse(asker, "baseline", thread)
            by_turn = await _side_by_side(
                judge.compare(number, messages, other[: len(messages)], references)
                for number, (messages, references) in enumerate(turns, 1)
            )
        else:
            assess = judge.grade if self._judging == "grade" else judge.rate
            by_turn = await _side_by_side(assess(number, *turn) for number, turn in enumerate(turns, 1))
        metrics = _means(by_turn)
        if len(by_turn) > 1:
            main = next(iter(metrics))
            metrics |= {f"{main}_turn_{number}": turn[main] for number, turn in enumerate(by_turn, 1) if turn}
        return metrics, {"conversation": conversation, "verdicts": judge.given()}

    def _opening(self, doc: dict[str, Any]) -> list[Message]:
        context = doc["context"]
        has_system = bool(context) and context[0]["role"] == "system"
        instructions = filter(None, [self._options.system, context[0]["content"] if has_system else None])
        system = [{"role": "system", "content": text}] if (text := "\n\n".join(instructions)) else []
        return [*system, *context[has_system:], {"role": "user", "content": doc["turns"][0]}]

    async def _converse(self, asker: Asker, role: Role, thread: Thread) -> list[Message]:
        doc = self.docs[thread.place]
        messages = self._opening(doc)[:-1]
        for number, turn in enumerate(doc["turns"]):
            messages = [*messages, {"role": "user", "content": turn}]
            if role == "baseline" and "baseline" in doc:
                answer = doc["baseline"][number]
            else:
                answer = (await asker.ask(role, thread, Chat(messages, {"max_tokens": _ANSWER_BUDGET}))).text
            messages = [*messages, {"role": "assistant", "content": answer}]
        return messages


class _Judge:
    """Has the turns of one thread judged, and keeps the verdicts. Each method returns one turn's metrics."""

    def __init__(self, asker: Asker, thread: Thread, rubric: str | None) -> None:
        self._asker = asker
        self._thread = thread
        self._rubric = rubric
        self._verdicts: list[dict[str, Any]] = []

    def given(self) -> list[dict[str, Any]]:
        return sorted(self._verdicts, key=lambda verdict: (verdict["turn"], verdict["shown_as"] or ""))

    async def grade(self, turn: int, messages: list[Message], references: list[str]) -> dict[str, float]:
        return {"correct": await self._value(verdicts.GRADE, turn, [messages], references)} if references else {}

    async def rate(self, turn: int, messages: list[Message], references: list[str]) -> dict[str, float]:
        return {"rating": await self._value(verdicts.RATE, turn, [messages], references)}

    async def compare(
        self, turn: int, ours: list[Message], theirs: list[Message], references: list[str]
    ) -> dict[str, float]:
        """A judge that always prefers the first answer gives a win rate of one half."""
        first, second = await _side_by_side(
            self._value(verdicts.COMPARE, turn, pair, references, shown_as)
            for shown_as, pair in (("A", [ours, theirs]), ("B", [theirs, ours]))
        )
        return {"win_rate": (first + 1 - second) / 2, "consistent": float(first == 1 - second)}

    async def measure(self, doc: dict[str, Any]) -> tuple[dict[str, float], dict[str, Any]]:
        """Here the model is itself the judge, and so a verdict that cannot be read is one more fault of its own."""
        asked = [*doc["context"], {"role": "user", "content": doc["turns"][0]}]
        better, worse = ([*asked, {"role": "assistant", "content": doc[name]}] for name in ("better", "worse"))
        (first, chats), (second, _) = await _side_by_side(
            self._verdict("model", verdicts.COMPARE, 1, pair, [], shown_as)
            for shown_as, pair in (("A", [better, worse]), ("B", [worse, better]))
        )
        metrics = {
            "agreement": ((first == 1) + (second == 0)) / 2,
            "consistent": float(first is not None and second is not None and first == 1 - second),
            "unreadable": ((first is None) + (second is None)) / 2,
        }
        answer = {"role": "assistant", "content": self.given()[0]["reasons"]}
        return metrics, {"conversation": [*chats[0].messages, answer], "verdicts": self.given()}

    async def _value(
        self,
        scale: verdicts.Scale,
        turn: int,
        conversations: list[list[Message]],
        references: list[str],
        shown_as: str | None = None,
    ) -> float:
        value, chats = await self._verdict("judge", scale, turn, conversations, references, shown_as)
        if value is None:
            self._asker.reject(self._thread, self._verdicts[-1]["reasons"], chats)
            raise Halted
        return value

    async def _verdict(
        self,
        role: Role,
        scale: verdicts.Scale,
        turn: int,
        conversations: list[list[Message]],
        references: list[str],
        shown_as: str | None,
    ) -> tuple[float | None, list[Chat]]:
        """Returns the verdict's value, and what was asked. A judge that gives none is reminded once."""
        gen = {"max_tokens": _VERDICT_BUDGET}
        messages = [{"role": "user", "content": verdicts.question(scale, self._rubric, conversations, references)}]
        chats, texts, found = list[Chat](), list[str](), None
        while found is None and len(chats) < 2:
            chats.append(Chat(messages, gen))
            reply = await self._asker.ask(role, self._thread, chats[-1])
            texts.append(reply.text)
            # Before its end, a reply may name a verdict that it goes on to reject.
            found = None if reply.is_capped else scale.read(reply.text)
            messages = [*messages, {"role": "assistant", "content": reply.text}]
            messages.append({"role": "user", "content": scale.reminder})
        mark, value = found or (None, None)
        self._verdicts.append({"turn": turn, "shown_as": shown_as, "verdict": mark, "reasons": "\n\n".join(texts)})
        return value, chats


async def _side_by_side(work: Iterable[Awaitable[T]]) -> list[T]:
    """Lets all of it end before it raises, so that one halted request holds back no other."""
    outcomes = await asyncio.gather(*work, return_exceptions=True)
    errors = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, Halted))
    return [outcome for outcome in outcomes if not isinstance(outcome, BaseException)]


def _match(answer: str, references: list[str]) -> dict[str, float]:
    doc = {"accepted": references}
    return written.mark(doc, written.extract([[answer]], [doc])) if references else {}


def _by_metric(rows: Iterable[dict[str, float]]) -> dict[str, list[float]]:
    values = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            values[name].append(value)
    return values


def _means(rows: Iterable[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.fmean(values) for name, values in _by_metric(rows).items()}


def _scores(samples: Sequence[dict[str, float]]) -> list[Score]:
    """The turns of one conversation depend on each other, so the error is over conversations."""
    scores = []
    for name, values in _by_metric(samples).items():
        stderr = statistics.stdev(values) / math.sqrt(len(values)) if values[1:] else None
        scores.append(Score(name, "none", statistics.fmean(values), stderr, len(values), name not in _LOWER_IS_BETTER))
    return scores
