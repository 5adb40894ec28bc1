"""Works out, from a result's stored files alone, how likely the model found each sample's right choice.

The store has each sample's target, but not the code that made sense of it. So the right choice is read from the target,
and is believed only if it gives every sample the accuracy that was stored for it.
"""

import functools
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from evalsweep.orchestrator.store import sealed, shards
from evalsweep.orchestrator.store.queries import Row
from evalsweep.tasks.samples import Sample, thaw

_LETTER = re.compile(r"\(?[A-J]\)?")


class Question(NamedTuple):
    first: int
    """The result's responses to it begin at this place."""
    sizes: list[int]
    """It has the bytes of each choice."""
    right: list[int] | None
    """It is None where the choices differ only in their prompts, as WinoGrande's do, so that no target names one."""


@dataclass(frozen=True, slots=True)
class Questions:
    scored: list[Question]
    """It is empty unless every sample scores continuations."""
    chance: float
    """A guess gets this share right."""


class ChoiceReader:
    def __init__(self, store: Path) -> None:
        self._store = store
        self._questions = functools.lru_cache(256)(self._read_questions)

    def chance(self, row: Row) -> float:
        return self._questions(tuple(row["shards"])).chance

    def marks(self, row: Row) -> dict[str, dict[int, float]]:
        """Returns each smooth metric's marks, by the places of their samples. A task without choices has none."""
        if not row["file"] or not (questions := self._questions(tuple(row["shards"])).scored):
            return {}
        file = self._store / row["file"]
        all_logprobs = sealed.read_logprobs(file)
        marks: dict[str, dict[int, float]] = {}
        for place, (question, stored) in enumerate(zip(questions, sealed.read_marks(file), strict=True)):
            logprobs = all_logprobs[question.first : question.first + len(question.sizes)]
            accuracy = stored.get(row["filter"], {}).get("metrics", {}).get("acc")
            if None in logprobs or (right := _right(question, logprobs, accuracy)) is None:
                return {}
            for metric, mark in _marks(logprobs, question.sizes, right).items():
                marks.setdefault(metric, {})[place] = mark
        return marks

    def _read_questions(self, names: Sequence[str]) -> Questions:
        questions, targets, first = [], set(), 0
        samples = (sample for name in names for sample, _ in shards.read_samples(self._store, name))
        for sample in samples:
            if any(request.kind != "loglikelihood" for request in sample.requests):
                # A written answer can be guessed only if it is one of a few letters.
                for other in itertools.chain([sample], samples):
                    if not _LETTER.fullmatch(target := str(thaw(other.target)).strip()):
                        return Questions([], 0)
                    targets.add(target.strip("()"))
                return Questions([], 1 / max(2, ord(max(targets)) - ord("A") + 1))
            questions.append(_question(sample, first))
            first += len(sample.requests)
        chances = [
            (1 if right is None else len(right)) / len(sizes) if sizes[1:] else 0 for _, sizes, right in questions
        ]
        return Questions(questions, math.fsum(chances) / len(chances) if chances else 0)


def of_sample(sample: Sample, logprobs: Sequence[Any], accuracy: Any) -> dict[str, float]:
    """Returns one sample's smooth marks, of which it has none if its right choice is unknown."""
    question = _question(sample, 0)
    logprobs = logprobs[: len(question.sizes)]
    right = _right(question, logprobs, accuracy)
    return {} if right is None else _marks(logprobs, question.sizes, right)


def _question(sample: Sample, first: int) -> Question:
    requests, half = sample.requests, len(sample.requests) // 2
    texts = [request.continuation for request in requests]
    # For `acc_mutual_info`, lm-eval asks every choice a second time, with no prompt.
    if half and texts[:half] == texts[half:] and requests[0].prompt and not requests[half].prompt:
        requests, texts = requests[:half], texts[:half]
    sizes = [len(text.encode()) for text in texts]
    if len(texts) == 1:
        return Question(first, sizes, [0])
    if len({request.prompt for request in requests}) > 1 and len(set(texts)) == 1:
        return Question(first, sizes, None)
    return Question(first, sizes, _named(thaw(sample.target), texts))


def _named(target: Any, texts: Sequence[str]) -> list[int]:
    if isinstance(target, list | tuple):
        return sorted({place for part in target for place in _named(part, texts)})
    if isinstance(target, int):
        return [int(target)] if 0 <= target < len(texts) else []
    endings = [place for place, text in enumerate(texts) if isinstance(target, str) and text.endswith(target)]
    # Every choice follows the same delimiter, so the shortest that ends so is the target itself.
    return sorted(endings, key=lambda place: len(texts[place]))[:1]


def _right(question: Question, logprobs: Sequence[float], accuracy: Any) -> list[int] | None:
    """Returns the right choices, or None if the task's own scorer disagrees with them."""
    picked = max(range(len(logprobs)), key=logprobs.__getitem__)
    if question.right is None:
        return [picked if accuracy else 1 - picked] if len(logprobs) == 2 and accuracy in (0, 1) else None
    agrees = accuracy is None or len(logprobs) == 1 or accuracy == (picked in question.right)
    return question.right if agrees else None


def _marks(logprobs: Sequence[float], sizes: Sequence[int], right: Sequence[int]) -> dict[str, float]:
    """Of several right choices the likeliest counts, and their probabilities are added."""
    if not right:
        return {}
    best = max(right, key=logprobs.__getitem__)
    marks = {"answer_bpb": -logprobs[best] / math.log(2) / sizes[best]} if sizes[best] else {}
    if wrong := [logprob for place, logprob in enumerate(logprobs) if place not in right]:
        odds = [math.exp(logprob - max(logprobs)) for logprob in logprobs]
        marks["answer_prob"] = sum(odds[place] for place in right) / sum(odds)
        marks["answer_margin"] = logprobs[best] - max(wrong)
    return marks
