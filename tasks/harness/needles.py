"""Imports lm-eval's needle tasks without the seconds and the memory that listing their six million keys takes."""

import bisect
import functools
import itertools
from collections.abc import Iterable
from typing import Any
from unittest import mock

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
        self._before = [0, *itertools.accumulate(len(own) for _, own in self._runs)]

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

    words: Any = wonderwords.RandomWord()._categories
    nothing = mock.Mock(_categories=dict.fromkeys(words, ()))
    with mock.patch.object(wonderwords, "RandomWord", lambda: nothing):
        from lm_eval.tasks.ruler import prepare_niah
    prepare_niah.WORDS = Keys(words["adjectives"], words["nouns"])
