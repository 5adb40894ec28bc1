"""Runs sharktank's paged model. A batch gets all the pages that its budgets could fill, so that none can run out."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch

from evalsweep.workers.engines.base import Sink
from evalsweep.workers.engines.logits import Sampler, read_logprobs
from evalsweep.workers.engines.tokens import Generation, Scoring, TokenSequence

_BATCH_TOKENS = 32_768


@dataclass(slots=True)
class _Row:
    sampler: Sampler
    pages: list[int]
    token: int | None = None
    """It is the answer's latest, or None until the prompt is computed."""

    @property
    def length(self) -> int:
        return len(self.sampler.sequence.tokens) + self.sampler.sequence.generated


class PagedBatches:
    def __init__(self, model: Any, rows: int, sink: Sink) -> None:
        self._model = model
        self._page: int = model.config.block_seq_stride
        self._most_rows = rows
        self._sink = sink
        self._scorings: deque[Scoring] = deque()
        self._generations: deque[Generation] = deque()
        self._rows: list[_Row] = []
        self._cache: Any = None

    def submit(self, sequences: list[TokenSequence]) -> None:
        self._scorings += sorted(
            (sequence for sequence in sequences if isinstance(sequence, Scoring)), key=lambda sequence: sequence.tokens
        )
        self._generations += (sequence for sequence in sequences if isinstance(sequence, Generation))

    @torch.inference_mode()
    def step(self) -> None:
        if not self._rows and self._generations:
            self._open_batch()
        if row := next((row for row in self._rows if row.token is None), None):
            row.token = row.sampler.advance(self._prefill(row.sampler.sequence.tokens, 1, row.pages, self._cache)[0])
        elif self._rows:
            self._decode()
        elif self._scorings:
            self._score()
        self._rows = [row for row in self._rows if not row.sampler.sequence.done]
        self._cache = self._cache if self._rows else None

    def _pages(self, tokens: int) -> int:
        return math.ceil(tokens / self._page)

    def _open_batch(self) -> None:
        end = 1  # Page 0 is reserved.
        while self._generations and len(self._rows) < self._most_rows:
            sequence = self._generations[0]
            count = self._pages(len(sequence.tokens) + sequence.sampling.max_tokens)
            if self._rows and end + count > self._pages(_BATCH_TOKENS):
                break
            self._rows.append(_Row(Sampler(self._generations.popleft()), list(range(end, end + count))))
            end += count
        self._cache = self._model.cache.allocate(end)

    def _prefill(self, tokens: list[int], wanted: int, pages: list[int], cache: Any) -> torch.Tensor:
        """Returns the logits of the last `wanted` positions. It takes one prompt, so none is padded over another."""
        count = self._pages(len(tokens))
        # It would compute the logits of every position.
        hook = self._model.output_lm_head.register_forward_pre_hook(
            lambda _, inputs: (inputs[0][:, len(tokens) - wanted : len(tokens)],)
        )
        with hook:
            logits = self._model.prefill(
                self._tensor([tokens + [0] * (count * self._page - len(tokens))]),
                seq_lens=self._tensor([len(tokens)]),
                seq_block_ids=self._tensor([pages[:count]]),
                cache_state=cache,
            )
        self._sink.count(len(tokens))
        return _plain(logits)[0]

    def _decode(self) -> None:
        rows = self._rows
        width = max(self._pages(row.length) for row in rows)
        logits = self._model.decode(
            self._tensor([[row.token] for row in rows]),
            seq_lens=self._tensor([row.length for row in rows]),
            start_positions=self._tensor([row.length - 1 for row in rows]),
            seq_block_ids=self._tensor([(row.pages + [0] * width)[:width] for row in rows]),
            cache_state=self._cache,
        )
        self._sink.count(len(rows))
        for row, row_logits in zip(rows, _plain(logits), strict=True):
            row.token = row.sampler.advance(row_logits[-1])

    def _score(self) -> None:
        """Scores in one pass the choices that differ only in their last token."""
        sequences = [self._scorings.popleft()]
        read = sequences[0].tokens[:-1]
        while self._scorings and self._scorings[0].tokens[:-1] == read:
            sequences.append(self._scorings.popleft())
        count, wanted = self._pages(len(read)), max(sequence.scored for sequence in sequences)
        logits = self._prefill(read, wanted, list(range(1, count + 1)), self._model.cache.allocate(count + 1))
        for sequence in sequences:
            places, targets = (
                torch.arange(wanted - sequence.scored, wanted),
                torch.tensor(sequence.tokens[-sequence.scored :]),
            )
            logprobs, greedy = read_logprobs(logits, places, targets)
            sequence.finish(logprobs.tolist(), bool(greedy.all()))

    def _tensor(self, values: list[Any]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._model.config.device)


def _plain(tensor: Any) -> torch.Tensor:
    unwrapped: torch.Tensor = tensor if isinstance(tensor, torch.Tensor) else tensor.as_torch()
    return unwrapped
