"""Finds a checkpoint whose score on all the samples is within a margin of the best, without asking all of them.

A checkpoint leaves in one of two ways. It is *worse* when another is shown to score higher. It is *tied* when it looks
about as good as the leader, and is shown not to be better by more than the margin. That leader then answers for it, and
stays until another can take that over, or else margins would add up from one leader to the next. If the leader
itself then falls behind by more than the margin, those that were tied with it are *passed*.

Only a wrong test of the truly best checkpoint against one of its rivals can cost the race, so the error rate is divided
by the number of rivals. Taking over from a leader concerns any two checkpoints, and has a small share of its own.
"""

import math
from typing import Any, Literal

import numpy as np

from evalsweep.orchestrator.policies.evidence import Block, Evidence
from evalsweep.orchestrator.policies.policy import Array, Marks, Need, next_look

Outcome = Literal["worse", "tied", "passed"]

_SHARE_EACH, _SHARE_TAKING_OVER = 0.45, 0.1
_ROUNDING = 1e-12


class Race:
    is_broad = True

    def __init__(self, size: int, margin: float, error_rate: float) -> None:
        self.size = size
        self.margin = margin
        self.error_rate = error_rate
        self._start([], None)

    def _start(self, entrants: list[int], reach: float | None) -> None:
        self._entrants, self._reach = entrants, reach
        self.running = list(entrants)
        self.seen = 0
        """Those that are running have been judged on this many samples."""
        self.out: dict[int, tuple[Outcome, int]] = {}
        """It says why each of the others has left, and after how many samples."""
        count, rivals = len(entrants), max(1, len(entrants) - 1)
        self._level = math.log(rivals / (_SHARE_EACH * self.error_rate))
        self._level_of_any_two = math.log(max(1, count) * rivals / (_SHARE_TAKING_OVER * self.error_rate))
        self._sums = np.zeros(count)
        # At [i, j] they test that i scores at least as j does, and at least the margin more.
        self._of_equal, self._of_margin = Evidence(reach, (count, count)), Evidence(reach, (count, count))
        self._is_within = np.zeros((count, count), bool)
        self._tied_with: dict[int, list[int]] = {}
        self._answers_for: dict[int, list[set[int]]] = {}
        """For each tied checkpoint that one answers for, it has all that could do so."""

    @property
    def winner(self) -> int | None:
        return self.running[0] if len(self.running) == 1 else None

    def advance(self, marks: Marks, reach: float | None) -> Need:
        if (sorted(marks), reach) != (self._entrants, self._reach):
            self._start(sorted(marks), reach)  # What a checkpoint that has failed has beaten is in the race again.
        while len(self.running) > 1:
            look = next_look(self.seen, self.size)
            if any(len(marks[checkpoint]) < look for checkpoint in self.running):
                return Need(list(self.running), look)
            self._add(np.array([marks[checkpoint][self.seen : look] for checkpoint in self.running]))
            self.seen = look
            self._remove(self._leavers() if look < self.size else self._losers())
        return Need([checkpoint for checkpoint in self.running if len(marks[checkpoint]) < self.size], self.size)

    def _add(self, block: Array) -> None:
        sums, products = block.sum(axis=1), block @ block.T
        magnitudes = np.array([np.abs(row - block).sum(axis=1) for row in block])
        squares = np.add.outer(products.diagonal(), products.diagonal()) - 2 * products
        differing = np.array([(row != block).sum(axis=1) for row in block])
        differences = Block(block.shape[1], differing, np.subtract.outer(sums, sums), magnitudes, squares)
        for evidence, lead in ((self._of_equal, 0), (self._of_margin, self.margin)):
            # The claim is of all the samples, so what has been seen says what the rest must average.
            rest = (self.size * lead - np.subtract.outer(self._sums, self._sums)) / (self.size - self.seen)
            evidence.add(differences, rest)
        self._sums += sums

    def _leavers(self) -> dict[int, Outcome]:
        """Returns who leaves, by their places among the running."""
        against_equal = self._of_equal.log_wealth()
        self._is_within |= self._of_margin.log_wealth() >= self._level
        leader = int(self._sums.argmax())
        is_worse: Any = (against_equal >= self._level).any(axis=1)
        is_close = (self._sums[leader] - self._sums) / self.seen <= self.margin + _ROUNDING
        leavers: dict[int, Outcome] = {}
        for place in np.flatnonzero(is_worse | (is_close & self._is_within[:, leader])).tolist():
            checkpoint, heir = self.running[place], self.running[leader]
            owed = self._answers_for.get(checkpoint, [])
            is_below = against_equal[place, leader] >= self._level_of_any_two
            if place == leader or not (is_below or all(heir in able for able in owed)):
                continue
            leavers[place] = "worse" if is_worse[place] else "tied"
            if not is_worse[place]:
                owed = [*owed, {self.running[other] for other in np.flatnonzero(self._is_within[place])}]
            self._answers_for.setdefault(heir, []).extend(owed)
        return leavers

    def _losers(self) -> dict[int, Outcome]:
        """With all the samples seen, the scores are exact. Of equal ones the first wins."""
        gaps = (self._sums.max() - self._sums) / self.size
        winner = int(np.flatnonzero(gaps <= _ROUNDING)[0])
        places = (place for place in range(len(gaps)) if place != winner)
        return {place: "tied" if gaps[place] <= self.margin + _ROUNDING else "worse" for place in places}

    def _remove(self, leavers: dict[int, Outcome]) -> None:
        if not leavers:
            return
        self.out |= {self.running[place]: (outcome, self.seen) for place, outcome in leavers.items()}
        leader = int(self._sums.argmax())
        heir = self.running[leader] if leader not in leavers else None
        for place, outcome in leavers.items():
            followers = self._tied_with.pop(self.running[place], [])
            if (self._sums[leader] - self._sums[place]) / self.seen > self.margin + _ROUNDING:
                self.out |= {follower: ("passed", self.out[follower][1]) for follower in followers}
            elif heir is not None:
                self._tied_with.setdefault(heir, []).extend([*followers, *[self.running[place]] * (outcome == "tied")])
        kept = [place for place in range(len(self.running)) if place not in leavers]
        self.running, self._sums = [self.running[place] for place in kept], self._sums[kept]
        self._is_within = self._is_within[np.ix_(kept, kept)]
        self._of_equal.keep(kept)
        self._of_margin.keep(kept)
