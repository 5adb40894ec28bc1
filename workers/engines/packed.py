"""The `hf` engine's fast path computes shared prefixes once, and refills the batch of answers as they end."""

from collections import deque
from typing import Any

import torch

from evalsweep.workers.checkpoint.positions import attends_to_all, depends_on_window
from evalsweep.workers.engines.attention import PrefixTree, Rows
from evalsweep.workers.engines.base import Sink
from evalsweep.workers.engines.logits import Sampler, read_logprobs
from evalsweep.workers.engines.tokens import Generation, Scoring, TokenSequence
from evalsweep.workers.engines.turns import KeptTurns, Turn
from evalsweep.workers.prefixes import shared_length

_LOGITS_AT_ONCE = 1 << 24
_CPU_CACHE_BYTES = 4 << 30


@torch.inference_mode()
def packing_obstacle(model: Any, window: int) -> str | None:
    """Rules out what short prompts would not reveal, or half precision would hide among its rounding."""
    config = model.config.to_dict()
    if not model.is_backend_compatible() or any(isinstance(module, torch.nn.Conv1d) for module in model.modules()):
        return "its architecture is not one of plain attention"
    if not attends_to_all(config, window):
        return "some of its layers do not attend to the whole window"
    if depends_on_window(config):
        return "its positions are scaled by the length"
    tokens = torch.arange(3, device=model.device)[None]
    direct = model.get_output_embeddings()(model.base_model(tokens).last_hidden_state).float().cpu()
    is_direct = torch.allclose(model(tokens).logits.float().cpu(), direct, rtol=1e-5, atol=1e-5, equal_nan=True)
    return None if is_direct else "it scales or caps its logits"


class PackedBatches:
    def __init__(self, model: Any, rows: int, tokens: int, sink: Sink, *, keeps_turns: bool = False) -> None:
        self._head = model.get_output_embeddings()
        self._most_rows = rows
        self._most_tokens = tokens
        self._sink = sink
        on_gpu = model.device.type == "cuda"
        self._cache_bytes = torch.cuda.mem_get_info(model.device)[0] // 3 if on_gpu else _CPU_CACHE_BYTES
        self._tree = PrefixTree(model.base_model, 1024 if on_gpu else 128)
        self._rows = Rows(model.base_model)
        self._turns = KeptTurns(self._cache_bytes // 4) if keeps_turns else None
        self._resumed_at: int | None = None
        """While the next prompt goes on from a kept turn, this much of the tree's path is whole."""
        self._scorings: deque[Scoring] = deque()
        self._generations: deque[Generation] = deque()
        self._writing: list[tuple[Sampler, int]] = []
        """Each row has its answer's sampler, and that answer's latest token."""

    @property
    def attention_layers(self) -> int:
        """Counts the layers that have used our attention. Any other layer that mixes tokens would mix requests."""
        return len(self._tree.layers)

    def submit(self, sequences: list[TokenSequence]) -> None:
        self._scorings += sorted(
            (sequence for sequence in sequences if isinstance(sequence, Scoring)), key=lambda sequence: sequence.tokens
        )
        for sequence in (sequence for sequence in sequences if isinstance(sequence, Generation)):
            # A next turn goes first, while its last one is still kept. A prompt that is half read stays ahead of it.
            is_next_turn = self._turns and self._turns.before(sequence.tokens)
            self._generations.insert(1 if is_next_turn else len(self._generations), sequence)

    @torch.inference_mode()
    def step(self) -> None:
        if self._generations and self._has_room(self._generations[0]):
            self._resume(self._generations[0].tokens)
            if not self._run_first_chunk(self._generations[0].tokens):
                self._begin(self._generations.popleft())
        elif self._writing:
            self._write()
        elif self._scorings and not self._run_first_chunk(self._scorings[0].tokens[:-1]):
            self._score()

    @torch.inference_mode()
    def force(self, prompts: list[list[int]], answer: list[int]) -> list[float]:
        """Returns the answer's log-likelihood after each prompt, by the path that generation takes, to check it."""
        totals, last_states = torch.zeros(len(prompts)), []
        for prompt in prompts:
            self._resume(prompt)
            last_states.append(self._add_row(prompt))
        hidden = torch.stack(last_states)
        for token in answer:
            totals += self._head(hidden).float().log_softmax(1)[:, token].cpu()
            hidden = self._rows.step([token] * len(prompts))
        for row, prompt in enumerate(prompts):
            self._keep_turn(row, prompt + answer, len(prompt))
        for row in reversed(range(len(prompts))):
            self._rows.remove(row)
        return totals.tolist()

    def _keep_turn(self, row: int, tokens: list[int], prompt_length: int) -> None:
        if self._turns and len(tokens) == self._rows.lengths[row]:
            self._turns.add(Turn(tokens, prompt_length, self._rows.copy_of(row)))

    def _resume(self, prompt: list[int]) -> None:
        if self._resumed_at is not None or not self._turns or not (turn := self._turns.before(prompt)):
            return
        # The last token is always computed, for its hidden state.
        kept = shared_length(turn.tokens, prompt[:-1])
        if kept > shared_length(self._tree.path, prompt):
            self._turns.remove(turn)
            self._resumed_at = self._tree.resume(prompt[:kept], turn.layers)

    def _run_first_chunk(self, tokens: list[int]) -> bool:
        """Returns False, having done nothing, if what is new of these tokens fits in one step."""
        end = shared_length(self._tree.path, tokens) + self._most_tokens
        if end < len(tokens):
            self._sink.count(self._tree.run([tokens[:end]])[2])
        return end < len(tokens)

    def _score(self) -> None:
        batch: list[Scoring] = []
        before = self._tree.path
        room, scored = self._most_tokens, 0
        # Bounded in scored tokens too, since any number of requests may add no new token.
        while self._scorings and scored < 4 * self._most_tokens:
            tokens = self._scorings[0].tokens[:-1]
            new = len(tokens) - shared_length(before, tokens)
            if batch and new > room:
                break
            batch.append(self._scorings.popleft())
            before = tokens if new else before
            room -= new
            scored += batch[-1].scored
        hidden, rows, computed = self._tree.run([sequence.tokens[:-1] for sequence in batch])
        self._sink.count(computed)
        read = torch.cat([slots[-sequence.scored :] for sequence, slots in zip(batch, rows, strict=True)])
        logprobs, greedy = self._read(
            hidden, read, [token for sequence in batch for token in sequence.tokens[-sequence.scored :]]
        )
        end = 0
        for sequence in batch:
            start, end = end, end + sequence.scored
            sequence.finish(logprobs[start:end], all(greedy[start:end]))

    def _read(self, hidden: torch.Tensor, rows: torch.Tensor, targets: list[int]) -> tuple[list[float], list[bool]]:
        """Computes logits only for these rows, once for each, and a bounded number at a time."""
        distinct, places = torch.unique(rows, return_inverse=True)
        wanted = torch.tensor(targets)
        logprobs, greedy = torch.empty(len(rows)), torch.empty(len(rows), dtype=torch.bool)
        size = max(1, _LOGITS_AT_ONCE // self._head.weight.shape[0])
        for start in range(0, len(distinct), size):
            here = (places >= start) & (places < start + size)
            logits = self._head(hidden[distinct[start : start + size]])
            logprobs[here], greedy[here] = read_logprobs(logits, places[here] - start, wanted[here])
        return logprobs.tolist(), greedy.tolist()

    def _has_room(self, sequence: Generation) -> bool:
        if not self._writing:
            return True
        sequences = [sequence, *(sampler.sequence for sampler, _ in self._writing)]
        tensors = (tensor for pair in self._tree.layers.values() for tensor in pair)
        token_bytes = sum(len(tensor) * tensor.shape[2] * tensor.itemsize for tensor in tensors)
        width = max(len(other.tokens) + other.sampling.max_tokens for other in sequences)
        return len(sequences) <= self._most_rows and len(sequences) * width * token_bytes <= self._cache_bytes

    def _add_row(self, prompt: list[int]) -> torch.Tensor:
        hidden, (rows,), computed = self._tree.run([prompt])
        self._sink.count(computed)
        self._rows.add(self._tree.layers, len(prompt))
        if self._resumed_at is not None:
            self._tree.cut(self._resumed_at)
            self._resumed_at = None
        return hidden[rows[-1]]

    def _begin(self, sequence: Generation) -> None:
        sampler = Sampler(sequence)
        self._writing.append((sampler, sampler.advance(self._head(self._add_row(sequence.tokens)))))
        self._drop_finished()

    def _write(self) -> None:
        logits = self._head(self._rows.step([token for _, token in self._writing]))
        self._sink.count(len(logits))
        self._writing = [
            (sampler, sampler.advance(row)) for (sampler, _), row in zip(self._writing, logits, strict=True)
        ]
        self._drop_finished()

    def _drop_finished(self) -> None:
        for row in reversed(range(len(self._writing))):
            sampler, _ = self._writing[row]
            if (sequence := sampler.sequence).done:
                # An answer that ends at a stop string is of a fixed prompt, and has no next turn.
                if not sequence.sampling.stop:
                    self._keep_turn(row, sampler.read_tokens, len(sequence.tokens))
                self._rows.remove(row)
                self._writing[row] = self._writing[-1]
                self._writing.pop()
