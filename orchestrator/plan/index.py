"""Numbers the requests of a list of tasks, once for all the checkpoints that are to answer them.

The work is done on whole columns, so that a million requests take a fraction of a second.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evalsweep.orchestrator.scheduler.queue import Costs
from evalsweep.orchestrator.store import shards
from evalsweep.workers.batches import Rows


class IndexedTask(NamedTuple):
    shards: tuple[str, ...]
    generates: bool


class RequestIndex:
    """Tasks are known by their places in the list. A request that stands twice is computed under its first number."""

    def __init__(self, store: Path, tasks: Sequence[IndexedTask]) -> None:
        self._shards = [(shard, str(shards.path(store, shard))) for task in tasks for shard in task.shards]
        tables = [shards.read_index(store, shard) for shard, _ in self._shards]
        self._shard_starts = [0, *itertools.accumulate(map(len, tables))]
        firsts = [0, *itertools.accumulate(len(task.shards) for task in tasks)]
        self._task_starts = [self._shard_starts[shard] for shard in firsts]
        self.keys, doc_ids, tokens = (
            pa.concat_arrays([chunk for table in tables for chunk in table[name].chunks])
            for name in ("key", "doc_id", "tokens")
        )
        self._doc_ids = _numbers(doc_ids)
        del tables
        # Arrow keeps what it has freed, and the driver's peak would be the sum of these steps.
        pa.default_memory_pool().release_unused()
        # Codes are given in the order in which keys first appear.
        codes = _numbers(self.keys.dictionary_encode().indices)
        pa.default_memory_pool().release_unused()
        generates = np.repeat([task.generates for task in tasks], np.diff(self._task_starts))
        self.costs = self._costs(_numbers(tokens), generates)
        self._is_first = np.diff(np.maximum.accumulate(codes), prepend=-1) > 0
        self._firsts = np.flatnonzero(self._is_first).astype(np.int32)[codes]
        repeated = np.flatnonzero(~self._is_first)
        pairs = np.stack([self._firsts[repeated], self._tasks_of(repeated)])
        # A task borrows the requests that it has in common with an earlier one.
        self._borrowed, self._borrowers = np.unique(pairs[:, self._tasks_of(pairs[0]) != pairs[1]], axis=1)

    def pending(self, stored: Sequence[Any], early: Iterable[tuple[int, int]] = ()) -> list[range]:
        """Returns the requests whose keys are in none of the `stored` arrays.

        `early` names those that are to come first, each by its task and its place in that task.
        """
        is_pending = self._is_first.copy()
        if stored:
            is_pending &= _numbers(pc.is_in(self.keys, pa.concat_arrays(stored)).cast(pa.int8())) == 0
        ranges = []
        for task, place in early:
            number = self._task_starts[task] + place
            if number < self._task_starts[task + 1] and is_pending[first := int(self._firsts[number])]:
                is_pending[first] = False
                ranges.append(range(first, first + 1))
        edges = np.flatnonzero(np.diff(is_pending, prepend=False, append=False)).tolist()
        return ranges + list(map(range, edges[::2], edges[1::2]))

    def ranks(self, of_samples: Sequence[Any]) -> Any:
        """Takes a rank for each sample of each task, and gives each request that of the first sample to need it."""
        ranks = np.concatenate(of_samples)[np.asarray(self.costs.samples) - 1]
        np.minimum.at(ranks, self._firsts, ranks.copy())
        return ranks

    def within(self, ranges: Iterable[range], ranks: Any, start: int, end: int) -> list[range]:
        """Returns those of these requests whose ranks lie from `start` to before `end`, in the same order."""
        found: list[range] = []
        for numbers in ranges:
            part = ranks[numbers.start : numbers.stop]
            is_within = (start <= part) & (part < end)
            edges = (np.flatnonzero(np.diff(is_within, prepend=False, append=False)) + numbers.start).tolist()
            found += map(range, edges[::2], edges[1::2])
        return found

    def count_by_task(self, ranges: Iterable[range]) -> Counter[int]:
        """Counts how many of these requests each task needs."""
        counts: Counter[int] = Counter()
        for numbers in ranges:
            for task, part in _split(numbers, self._task_starts):
                counts[task] += len(part)
            if len(self._borrowed):
                start, stop = np.searchsorted(self._borrowed, (numbers.start, numbers.stop))
                counts.update(self._borrowers[start:stop].tolist())
        return counts

    def rows(self, ranges: Iterable[range]) -> list[Rows]:
        """Says where these requests lie, and keeps their order."""
        found: list[Rows] = []
        for place, part in (piece for numbers in ranges for piece in _split(numbers, self._shard_starts)):
            if not found or found[-1].first != self._shard_starts[place]:
                found.append(Rows(*self._shards[place], self._shard_starts[place], [part]))
            elif (last := found[-1].numbers[-1]).stop == part.start:
                found[-1].numbers[-1] = range(last.start, part.stop)
            else:
                found[-1].numbers.append(part)
        return found

    def doc_id(self, number: int) -> int:
        return int(self._doc_ids[number])

    def _tasks_of(self, numbers: Any) -> Any:
        return np.searchsorted(self._task_starts, numbers, side="right") - 1

    def _costs(self, tokens: Any, generates: Any) -> Costs:
        begins_sample = np.diff(self._doc_ids, prepend=-1) != 0
        begins_sample[self._shard_starts[:-1]] = True
        # Without reading their text, a choice is taken to share with the one before all but the shorter one's end.
        shared = np.maximum(0, np.minimum(tokens, np.roll(tokens, 1)) - 1)
        shared[begins_sample | generates] = 0
        totals = np.append(0, tokens).cumsum(), np.append(0, tokens - shared).cumsum(), begins_sample.cumsum()
        return Costs(*(array.data for array in totals))


def _numbers(array: Any) -> Any:
    """Arrow's own `to_numpy` would import pandas."""
    return np.from_dlpack(array)


def _split(numbers: range, starts: Sequence[int]) -> Iterator[tuple[int, range]]:
    """Cuts a range at the starts, and yields each part with the place of the start before it."""
    place = bisect.bisect_right(starts, numbers.start) - 1
    while starts[place] < numbers.stop:
        yield place, range(max(numbers.start, starts[place]), min(numbers.stop, starts[place + 1]))
        place += 1
