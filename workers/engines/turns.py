"""Keeps the keys and values of finished answers, so that a conversation's next turn computes only what is new."""

from collections import deque
from dataclasses import dataclass

from evalsweep.workers.engines.attention import Layers

_LOOSE_END = 8
"""A chat template may write this many of a prompt's last tokens differently once its answer follows them."""


@dataclass(frozen=True, slots=True, eq=False)
class Turn:
    tokens: list[int]
    """These are its prompt and its answer."""
    prompt_length: int
    layers: Layers

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for pair in self.layers.values() for tensor in pair)

    def is_continued_by(self, prompt: list[int]) -> bool:
        end = max(1, self.prompt_length - _LOOSE_END)
        could_be = len(prompt) > self.prompt_length and prompt[end - 1] == self.tokens[end - 1]
        return could_be and prompt[:end] == self.tokens[:end]


class KeptTurns:
    """The oldest make way when they would take more than `most_bytes`."""

    def __init__(self, most_bytes: int) -> None:
        self._room = most_bytes
        self._turns: deque[Turn] = deque()

    def add(self, turn: Turn) -> None:
        self._turns.append(turn)
        self._room -= turn.size
        while self._room < 0:
            self._room += self._turns.popleft().size

    def before(self, prompt: list[int]) -> Turn | None:
        """Returns the latest turn that the prompt goes on from."""
        return next((turn for turn in reversed(self._turns) if turn.is_continued_by(prompt)), None)

    def remove(self, turn: Turn) -> None:
        self._turns.remove(turn)
        self._room += turn.size
