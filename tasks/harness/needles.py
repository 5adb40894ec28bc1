"""Imports lm-eval's needle tasks without the seconds and the memory that listing their six million keys takes."""

import bisect
import functools
import itertools
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from evalsweep.tasks.definitions import Task
from evalsweep.tasks.harness.lengths import takes_lengths


class Keys:
    """Stands for `sorted({f"{adjective}-{noun}" ...})`, for `random.choice`."""

    def __init__(self, adjectives: Iterable[str], nouns: Iterable[str]) -> None:
        ends = sorted(set(nouns))
        self._runs: list[tuple[str, list[str]]] = []
        for start in sorted({f"{adjective}-" for adjective in adjectives}):
            if self._runs and start.startswith((last := self._runs[-1])[0]):
                # The keys of "well-made" lie among those of "well".
                self._runs[-1] = last[0], sorted({*last[1], *(start.removeprefix(last[0]) + end for end in ends)})
            else:
                self._runs.append((start, ends))
        self._before = [0, *itertools.accumulate(len(run) for _, run in self._runs)]

    def __len__(self) -> int:
        return self._before[-1]

    def __getitem__(self, place: int) -> str:
        run = bisect.bisect(self._before, place) - 1
        start, ends = self._runs[run]
        return start + ends[place - self._before[run]]


def import_for(task: Task) -> None:
    if takes_lengths(task) and task.config["custom_dataset"].name.startswith("niah_"):
        _import()


@functools.cache
def _import() -> None:
    import wonderwords

    random_word = wonderwords.RandomWord
    words: Any = random_word()._categories
    # lm-eval lists its keys on being imported, so it is shown no words for that time.
    wonderwords.RandomWord = lambda: SimpleNamespace(_categories=dict.fromkeys(words, ()))
    try:
        from lm_eval.tasks.ruler import prepare_niah
    finally:
        wonderwords.RandomWord = random_word
    prepare_niah.WORDS = Keys(words["adjectives"], words["nouns"])
