"""Turns what a policy needs into visits. A visit loads a checkpoint, and takes it to some number of samples.

Small rounds waste the fewest requests, but each costs a load for every checkpoint. So a round is made as small as it
can be, if the whole is still to cost little more than a full sweep should nobody ever leave.
"""

from dataclasses import dataclass

import numpy as np

from evalsweep.orchestrator.policies.policy import Array, Need, Policy

_ALLOWANCE = 1.1
_GROWTH = 1.4
_PILOT = 40
"""Until a load and a sample have been timed, a visit has at most this many samples."""
_LEAST_STEP = 8


@dataclass(frozen=True, slots=True)
class Prices:
    """Both are in seconds of one worker."""

    load: float
    sample: float


class Rounds:
    def __init__(self, policy: Policy, count: int, reach: float | None) -> None:
        self.policy = policy
        self.reach = reach
        self.marks: dict[int, Array] = {checkpoint: np.empty(0) for checkpoint in range(count)}
        self.reached = dict.fromkeys(range(count), 0)
        """Each checkpoint has been given this many samples. Their marks may be yet to come."""
        self.loads = 0
        self._prices: Prices | None = None
        self._target = 0
        self.need = Need()
        self._reconsider()

    @property
    def is_over(self) -> bool:
        return not self.need.checkpoints

    def due(self) -> list[int]:
        """Returns the checkpoints that are to be visited, or to go on with their visit."""
        goal = self._target if self.policy.is_broad else self.need.samples
        return [checkpoint for checkpoint in self.need.checkpoints if self.reached[checkpoint] < goal]

    def go_on(self, checkpoint: int, *, is_awaited: bool) -> int:
        """Returns how many samples the checkpoint has now been given. If that is no more than before, its visit ends.

        A worker that `is_awaited` by no other checkpoint stays with this one, in steps at which it can be stopped.
        """
        reached, size = self.reached[checkpoint], self.policy.size
        if checkpoint not in self.need.checkpoints:
            return reached
        if is_awaited or self.need.samples == size:
            goal = self._target
        else:
            step = max(_LEAST_STEP, reached // 2, min(self._target, self._pilot) - reached)
            goal = min(reached + step, self._target if reached < self._target else round(_GROWTH * self._target))
        self.reached[checkpoint] = max(reached, min(goal, size))
        return self.reached[checkpoint]

    def priced(self, prices: Prices) -> None:
        is_first, self._prices = self._prices is None, prices
        if is_first and not self.is_over:
            self._target = max(self._target, self._round())

    def marked(self, checkpoint: int, marks: Array, *, is_bounded: bool = True) -> None:
        """Takes the checkpoint's next marks."""
        if checkpoint in self.marks:
            self.marks[checkpoint] = np.concatenate([self.marks[checkpoint], marks])
            self.reached[checkpoint] = max(self.reached[checkpoint], len(self.marks[checkpoint]))
            self.reach = self.reach if is_bounded else None
            self._reconsider()

    def failed(self, checkpoint: int) -> None:
        self.marks.pop(checkpoint, None)
        self._reconsider()

    @property
    def _pilot(self) -> int:
        return max(_LEAST_STEP, min(_PILOT, self.policy.size // 16))

    def _reconsider(self) -> None:
        before, self.need = self.need, self.policy.advance(self.marks, self.reach)
        has_newcomers = not set(self.need.checkpoints) <= set(before.checkpoints)
        if not self.is_over and (self.need.samples > self._target or has_newcomers):
            self._target = self._round()

    def _round(self) -> int:
        """Returns the number of samples at which the next round ends."""
        size, least, prices = self.policy.size, self.need.samples, self._prices
        if prices is None:
            return min(size, max(self._pilot, least if least <= self._pilot else round(_GROWTH * least)))
        needed = self.need.checkpoints
        full_sweep = len(self.reached) * (prices.load + size * prices.sample)
        spent = self.loads * prices.load + sum(self.reached.values()) * prices.sample
        to_finish = sum(prices.load + (size - self.reached[checkpoint]) * prices.sample for checkpoint in needed)
        spare_rounds = (_ALLOWANCE * full_sweep - spent - to_finish) // (len(needed) * max(prices.load, 1e-9))
        if spare_rounds < 1:
            return size
        start = max(least, self._pilot)
        growth = max(_GROWTH if self.policy.is_broad else 2, (size / start) ** (1 / (spare_rounds + 1)))
        # A visit that computes for less time than it loads saves less than the next load costs.
        is_first = least <= self._pilot and growth <= _GROWTH
        target = max(start if is_first else start * growth, least + prices.load / max(prices.sample, 1e-9))
        return size if target * _GROWTH**0.5 >= size else round(target)
