"""The `hf` engine's plain path runs any model on padded batches, through its `forward` and `generate` alone."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from evalsweep.workers.checkpoint.positions import depends_on_window
from evalsweep.workers.engines import self_check
from evalsweep.workers.engines.base import Settings, Sink
from evalsweep.workers.engines.logits import Sampler, read_logprobs
from evalsweep.workers.engines.tokens import Generation, Scoring, TokenSequence

_LOGITS_AT_ONCE = 1 << 26
_CACHE_NAMES = ("past_key_values", "cache_params", "state")


def try_chunking(model: Any, settings: Settings) -> str | None:
    """Returns why the model cannot read a prompt in chunks, or None if it can."""
    spans = self_check.made_up_spans(settings, 20)
    logprobs = []
    for tokens, chunks in ((1024, False), (5, True)):
        batches = PaddedBatches(model, settings, len(spans), tokens, self_check.Silent(), chunks=chunks)
        logprobs.append([*self_check.score(batches, spans), *batches.last_logprobs([span.tokens for span in spans])])
    return None if self_check.agree(logprobs[0], logprobs[1], settings) else "chunks did not give the same numbers"


class PaddedBatches:
    def __init__(
        self, model: Any, settings: Settings, rows: int, tokens: int, sink: Sink, *, chunks: bool = False
    ) -> None:
        """With `chunks`, a prompt of more than `tokens` is read that many at a time."""
        self._chunks = chunks
        self._model = model
        self._window = settings.window
        # Such a model scales its positions by the longest row, so a row's numbers would depend on its neighbours.
        self._rows = 1 if depends_on_window(model.config.to_dict()) else rows
        self._tokens = tokens
        self._sink = sink
        self._scorings: deque[Scoring] = deque()
        self._generations: deque[Generation] = deque()
        self._rows_at_once = max(1, _LOGITS_AT_ONCE // settings.vocabulary)
        # The checkpoint's own sampling defaults must not apply.
        model.generation_config = GenerationConfig()

    def submit(self, sequences: list[TokenSequence]) -> None:
        for sequence in sorted(sequences, key=lambda sequence: -len(sequence.tokens)):
            if isinstance(sequence, Scoring):
                self._scorings.append(sequence)
            else:
                self._generations.append(sequence)

    @torch.inference_mode()
    def step(self) -> None:
        with contextlib.ExitStack() as hooks:
            # A long prompt may be one call of the model. Each layer that it passes shows that it has not hung.
            stacks = (module for module in self._model.modules() if isinstance(module, torch.nn.ModuleList))
            for layer in max(stacks, key=len, default=()):
                hooks.enter_context(layer.register_forward_hook(lambda *_: self._sink.count(0)))
            if self._generations:
                self._generate(self._next_generations())
            elif self._scorings:
                self._score(self._next_scorings())

    @torch.inference_mode()
    def last_logprobs(self, rows: list[list[int]]) -> list[float]:
        """Scores each row's last token by the path that generation takes. It is for checking that path."""
        output = self._call_generate([row[:-1] for row in rows], 1, output_logits=True, return_dict_in_generate=True)
        logprobs, _ = read_logprobs(output.logits[0], torch.arange(len(rows)), torch.tensor([row[-1] for row in rows]))
        return logprobs.tolist()

    def _next_scorings(self) -> list[Scoring]:
        batch = [self._scorings.popleft()]
        while self._scorings and len(batch) < self._rows:
            if max(len(sequence.tokens) for sequence in (*batch, self._scorings[0])) * (len(batch) + 1) > self._tokens:
                break
            batch.append(self._scorings.popleft())
        return batch

    def _next_generations(self) -> list[Generation]:
        batch = [self._generations.popleft()]
        while self._generations and len(batch) < self._rows:
            larger = [*batch, self._generations[0]]
            width = max(len(sequence.tokens) for sequence in larger)
            # Rows that have finished run on with the rest, and must not leave the window either.
            if width + max(sequence.sampling.max_tokens for sequence in larger) > self._window:
                break
            if width * len(larger) > 8 * self._tokens:
                break
            batch.append(self._generations.popleft())
        return batch

    def _score(self, batch: list[Scoring]) -> None:
        width = max(len(sequence.tokens) for sequence in batch) - 1
        # Padding on the right needs no mask: a causal model does not look there.
        rows = [sequence.tokens[:-1] + [0] * (width + 1 - len(sequence.tokens)) for sequence in batch]
        places = [
            row * width + place
            for row, sequence in enumerate(batch)
            for place in range(len(sequence.tokens) - 1 - sequence.scored, len(sequence.tokens) - 1)
        ]
        targets = torch.tensor([token for sequence in batch for token in sequence.tokens[-sequence.scored :]])
        read = []
        for logits in self._prefill(torch.tensor(rows, device=self._model.device), torch.tensor(places)):
            read.append(read_logprobs(logits, torch.arange(len(logits)), targets[: len(logits)]))
            targets = targets[len(logits) :]
        self._sink.count(sum(len(sequence.tokens) - 1 for sequence in batch))
        logprobs, greedy = (torch.cat(parts).tolist() for parts in zip(*read, strict=True))
        end = 0
        for sequence in batch:
            start, end = end, end + sequence.scored
            sequence.finish(logprobs[start:end], all(greedy[start:end]))

    def _prefill(self, tokens: torch.Tensor, places: torch.Tensor) -> Iterator[torch.Tensor]:
        if not self._chunks or tokens.shape[1] <= self._tokens:
            yield from self._logits(tokens, places, {})
            return
        # A row this long is alone in its batch.
        cache: dict[str, Any] = {"use_cache": True}
        for start in range(0, tokens.shape[1], self._tokens):
            inside = places[(places >= start) & (places < start + self._tokens)] - start
            yield from self._logits(tokens[:, start : start + self._tokens], inside, cache)

    def _logits(self, tokens: torch.Tensor, places: torch.Tensor, cache: dict[str, Any]) -> Iterator[torch.Tensor]:
        """Yields the logits at these places of the flattened batch, a bounded number at a time.

        Models scale or cap their logits after the head, each in its own way. So the head's input is held back, and fed
        to it in chunks, each during a call of the whole model on a single token. Unless `cache` is empty, it holds the
        arguments that continue from the tokens before, and is brought up to date.
        """
        chunks = list(torch.split(places, self._rows_at_once))
        held: list[torch.Tensor] = []

        def feed(_: object, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            if not held and inputs[0].shape[:2] == tokens.shape:
                held.append(inputs[0].flatten(0, 1))
            return (held[0][chunks[0].to(held[0].device)][None],) if held else inputs

        head = self._model.get_output_embeddings()
        with contextlib.nullcontext() if head is None else head.register_forward_pre_hook(feed):
            output = self._model(tokens, **cache)
            if cache:
                cache |= {name: output[name] for name in _CACHE_NAMES if name in output}
            logits = output.logits
            while chunks:
                # A model with code of its own may not call its head, and then has computed them all.
                yield logits[0] if held else logits.flatten(0, 1)[chunks[0].to(logits.device)]
                del chunks[0]
                if held and chunks:
                    logits = self._model(tokens[:1, :1]).logits

    def _generate(self, batch: list[Generation]) -> None:
        device = self._model.device
        samplers = [Sampler(sequence) for sequence in batch]

        def choose(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            self._sink.count(
                sum(1 if sequence.generated else len(sequence.tokens) for sequence in batch if not sequence.done)
            )
            forced = torch.full_like(logits, -torch.inf)
            for row, sampler in enumerate(samplers):
                forced[row, 0 if sampler.sequence.done else sampler.advance(logits[row])] = 0
            return forced

        def finished(*_: object, **__: object) -> torch.Tensor:
            return torch.tensor([sequence.done for sequence in batch], device=device)

        self._call_generate(
            [sequence.tokens for sequence in batch],
            max(sequence.sampling.max_tokens for sequence in batch),
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=StoppingCriteriaList([finished]),
        )
        for sequence in batch:
            if not sequence.done:
                sequence.fail("the model's `generate` ended before the answer did")

    def _call_generate(self, prompts: list[list[int]], budget: int, **settings: Any) -> Any:
        device, width = self._model.device, max(map(len, prompts))
        if self._chunks and width > self._tokens:
            settings["prefill_chunk_size"] = self._tokens
        return self._model.generate(
            torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device),
            attention_mask=torch.tensor(
                [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device
            ),
            max_new_tokens=budget,
            do_sample=False,
            use_cache=True,
            pad_token_id=0,
            **settings,
        )
