"""Turns sequences into vLLM requests, and reads their outputs. Choices share a context through the prefix cache."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from evalsweep.tasks.requests import NOT_A_NUMBER
from evalsweep.workers.engines.base import Sink
from evalsweep.workers.engines.tokens import Generation, Scoring, TokenSequence

_MOST_TOKEN_IDS = 128
_MOST_SINGLE_ROWS = 4

Reader = Callable[[Any], bool]
"""Takes a request's output, and returns whether the request is done with."""


@dataclass(slots=True)
class _Reading:
    """Holds the rows of one sequence that have been read, by position."""

    sequence: Scoring
    rows: dict[int, tuple[float, bool]] = field(default_factory=dict)

    @property
    def positions(self) -> range:
        return range(len(self.sequence.tokens) - self.sequence.scored, len(self.sequence.tokens))

    def take(self, position: int, row: Any) -> None:
        token = self.sequence.tokens[position]
        logprob = row[token].logprob if row and token in row else math.nan
        self.rows[position] = logprob, bool(row) and logprob >= max(other.logprob for other in row.values())
        if len(self.rows) == self.sequence.scored:
            ordered = [self.rows[position] for position in self.positions]
            self.sequence.finish([logprob for logprob, _ in ordered], all(greedy for _, greedy in ordered))


class Requests:
    def __init__(self, engine: Any, sink: Sink, adapter: Any, *, share_prefixes: bool, use_cache: bool = True) -> None:
        """Without `use_cache`, only choices of one token share their context."""
        self._adapter = adapter
        self._longest = self._quiet_steps = 0
        self._engine = engine
        self._sink = sink
        self._share_prefixes = share_prefixes
        self._use_cache = share_prefixes and use_cache
        self._readers: dict[str, Reader] = {}
        self._ids = map(str, itertools.count())

    def submit(self, sequences: list[TokenSequence]) -> None:
        by_context: dict[tuple[int, ...], list[_Reading]] = defaultdict(list)
        for sequence in sequences:
            if isinstance(sequence, Generation):
                self._add(sequence.tokens, _sampling(sequence), partial(self._read_tokens, sequence))
            else:
                by_context[tuple(sequence.tokens[: -sequence.scored])].append(_Reading(sequence))
        # In sorted order a shared prefix is still in the cache when it is next needed.
        for context, readings in sorted(by_context.items(), key=lambda pair: pair[0]):
            single = [reading for reading in readings if reading.sequence.scored == 1 and self._share_prefixes]
            for start in range(0, len(single), _MOST_TOKEN_IDS):
                self._ask_next_token(single[start : start + _MOST_TOKEN_IDS], len(context))
            if self._use_cache and not single and not _takes_logprob_start(self._engine):
                self._fill_cache(context)
            for reading in readings:
                if reading.sequence.scored > 1 or not self._share_prefixes:
                    # With a context this short, the cache could only reach into what must be computed.
                    self._ask_prompt(reading, use_cache=self._use_cache and len(context) > 1)

    def step(self) -> None:
        outputs = self._engine.step()
        stopped = []
        # A chunk of a long prompt has no output. Each computes a token at least, which bounds how many there can be.
        self._quiet_steps = 0 if outputs else self._quiet_steps + 1
        if self._quiet_steps <= self._longest:
            self._sink.count(0)
        for output in outputs:
            if (read := self._readers.get(output.request_id)) and read(output):
                del self._readers[output.request_id]
                if not output.finished:
                    stopped.append(output.request_id)
        if stopped:
            self._engine.abort_request(stopped)

    def _add(self, tokens: list[int], parameters: Any, read: Reader) -> None:
        name = next(self._ids)
        self._readers[name] = read
        self._longest = max(self._longest, len(tokens))
        self._engine.add_request(name, {"prompt_token_ids": tokens}, parameters, lora_request=self._adapter)

    def _fill_cache(self, context: Sequence[int]) -> None:
        """Computes the context's whole blocks. As part of a choice, each of their tokens would get logits too."""

        def read(output: Any) -> bool:
            self._sink.count(length - (output.num_cached_tokens or 0))
            return True

        # vLLM always computes a prompt's last token, and for its sake would compute a whole block again.
        block = self._engine.vllm_config.cache_config.block_size
        if (length := (len(context) - 1) // block * block + 1) > 1:
            self._add(list(context[:length]), _scoring(), read)

    def _ask_next_token(self, readings: Sequence[_Reading], position: int) -> None:
        """Scores, in one request, the token at this position of all these sequences, which agree before it."""

        def read(output: Any) -> bool:
            self._sink.count(position - (output.num_cached_tokens or 0))
            for reading in readings:
                reading.take(position, (output.outputs[0].logprobs or [None])[0])
            return True

        wanted = sorted({reading.sequence.tokens[position] for reading in readings})
        self._add(readings[0].sequence.tokens[:position], _scoring(logprob_token_ids=wanted), read)

    def _ask_prompt(self, reading: _Reading, *, use_cache: bool) -> None:
        tokens = reading.sequence.tokens

        def read(output: Any) -> bool:
            cached, rows = output.num_cached_tokens or 0, output.prompt_logprobs or []
            self._sink.count(len(tokens) - cached)
            missing = []
            for position in reading.positions:
                # Counted from the end, since some runners leave out the rows of cached positions.
                row = rows[position - len(tokens)] if len(tokens) - position <= len(rows) else None
                # Others leave them unwritten. A token's row is computed at the position before it.
                if use_cache and not (position > cached and row and tokens[position] in row):
                    missing.append(position)
                elif position not in reading.rows:
                    reading.take(position, row)
            if len(missing) > _MOST_SINGLE_ROWS:
                self._ask_prompt(reading, use_cache=False)
            else:
                for position in missing:
                    self._ask_next_token([reading], position)
            return True

        settings: dict[str, Any] = {"prompt_logprobs": 1, "skip_reading_prefix_cache": not use_cache}
        if use_cache and _takes_logprob_start(self._engine):
            settings["prompt_logprob_start"] = reading.positions.start - 1
        self._add(tokens, _scoring(**settings), read)

    def _read_tokens(self, sequence: Generation, output: Any) -> bool:
        (new,) = output.outputs
        if new.token_ids and not sequence.generated:
            self._sink.count(len(sequence.tokens) - (output.num_cached_tokens or 0) - 1)
        for token, row in zip(new.token_ids, new.logprobs or [], strict=True):
            if sequence.done:
                break
            self._sink.count(1)
            if token in row and not math.isnan(row[token].logprob):
                sequence.push(token)
            else:
                sequence.fail(NOT_A_NUMBER)
        if output.finished and not sequence.done:
            sequence.fail(f"vLLM ended the answer early ({new.finish_reason})")
        return sequence.done


@cache
def _takes_logprob_start(engine: Any) -> bool:
    """Tries the field. vLLM 0.35 reads the cache only up to that row, and 0.32 has the field but refuses it."""
    try:
        engine.add_request("trial", {"prompt_token_ids": [0] * 3}, _scoring(prompt_logprobs=1, prompt_logprob_start=1))
    except Exception:
        return False
    engine.abort_request(["trial"])
    return True


def _scoring(**settings: Any) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    return SamplingParams(
        temperature=0, max_tokens=1, detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY, **settings
    )


def _sampling(sequence: Generation) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    sampling = sequence.sampling
    return SamplingParams(
        max_tokens=sampling.max_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        repetition_penalty=sampling.repetition_penalty,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        seed=sequence.seed if sampling.temperature > 0 else None,
        ignore_eos=True,
        # Only the chosen token's log-probability shows that the logits were NaN.
        logprobs=0,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )
