"""Drives lm-eval's RULER generators: for as many samples as are wanted, with our tokenizer, and never for ever.

They always make 500, and take no hook. But each loops over `tqdm(range(500))`, so our stand-in for `tqdm` can end the
loop, and can read from the generator's variables whether the length suits it. That ties this file to one lm-eval.
"""

import glob
import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from evalsweep.tasks.errors import InputError, Unsuited, summarise
from evalsweep.tasks.harness.sources import Sources
from evalsweep.tasks.keys import digest
from evalsweep.tasks.prompting import ModelInterface

SAMPLES = 500
_SHORTEST = 256
_MOST_SKIPPED = 0.1


class Builder:
    """Builds the samples of one length. It changes lm-eval's modules, so fork first."""

    def __init__(
        self, length: int, limit: float | None, model: ModelInterface, data_dir: Path | None, sources: Sources
    ):
        self._length = length
        self._model = model
        self._data_dir = data_dir
        self._sources = sources
        self._last_text, self._same_texts = "", 0
        self._too_short = Unsuited(f"a length of {length:,} tokens is too short for the task.", "Raise --lengths.")
        limit = limit or SAMPLES
        self.wanted = min(SAMPLES, math.ceil(limit * SAMPLES if limit < 1 else limit))
        self.data = ""
        """This hash covers the essays or questions. The samples themselves differ between tokenizers."""

    def build(self, make: Callable[..., Any]) -> Any:
        if self._length > self._model.window:
            raise Unsuited(
                f"a length of {self._length:,} tokens exceeds its window of {self._model.window:,}.",
                "Lower --lengths, or raise --engine-arg max_model_len.",
            )
        if self._length < _SHORTEST:
            raise self._too_short
        module = make.__globals__
        module["get_tokenizer"] = lambda _: self._tokenize
        module.get("generate_samples", make).__globals__["tqdm"] = self._indexes
        if fetch := module.get("download_json"):
            module["download_json"] = lambda url: self._questions(url, fetch)
        try:
            dataset = make(max_seq_lengths=[self._length])
        except ValueError as error:
            raise self._too_short if str(error).startswith("Could not generate any") else error from None
        if not fetch and not all(word in doc["input"] for doc in dataset["test"] for word in doc["outputs"]):
            raise self._too_short
        return dataset

    def _tokenize(self, text: str) -> Any:
        self._same_texts = self._same_texts + 1 if text == self._last_text else 0
        self._last_text = text
        if self._same_texts > 100:  # The generator is shortening a prompt that has nothing left to lose.
            raise self._too_short
        return self._model.tokenizer(text, verbose=False)

    def _indexes(self, indexes: range, **_: object) -> Iterator[int]:
        state = sys._getframe(1).f_locals
        built = state["write_jsons"]
        wanted = min(self.wanted, len(indexes))
        self._check(state)
        for index in indexes:
            # A sample that does not fit is skipped. Many would leave only the easy ones.
            if index - len(built) > max(2, wanted * _MOST_SKIPPED):
                raise self._too_short
            if len(built) == wanted:
                return
            if "qas" in state and max(index + 1, wanted) > len(state["qas"]):
                raise InputError(
                    f"its file has {len(state['qas']):,} questions, too few for {wanted} samples.",
                    "Use the whole file, or a lower --limit.",
                )
            yield index

    def _check(self, state: Mapping[str, Any]) -> None:
        """Checks the generator's variables, once it has found how much filler the length takes."""
        # These two would try for ever, and catch whatever we raised.
        for filler in state.keys() & {"num_noises", "num_words"}:
            if state[filler] < state["incremental"] or not state["total_tokens"]:
                if state["max_seq_length"] != self._length:
                    raise Unsuited("its tokenizer needs over 500 tokens for the task's example.", "Leave the task out.")
                raise self._too_short
            if filler == "num_words" and state["total_tokens"] < 0.8 * self._length:
                raise Unsuited(f"the task has too few words to fill {self._length:,} tokens.", "Lower --lengths.")
        if state.get("type_haystack") == "essay":
            if state["num_haystack"] < state["incremental"]:
                raise self._too_short
            self.data = digest(state["haystack"])
            if state["num_haystack"] >= len(state["haystack"]):
                raise Unsuited(f"the essays do not fill {self._length:,} tokens.", "Add more text, or lower --lengths.")
        if "qas" in state and state["num_docs"] >= len(state["docs"]):
            raise Unsuited(
                f"the documents do not fill {self._length:,} tokens.", "Use the whole file, or lower --lengths."
            )

    def _questions(self, url: str, fetch: Callable[[str], Any]) -> Any:
        file = (self._data_dir or Path("DIR")) / "ruler" / url.rpartition("/")[2]
        if self._data_dir:
            self._sources.patterns.add(glob.escape(str(file)))
        is_here = self._data_dir and file.exists()
        try:
            content = json.loads(file.read_bytes()) if is_here else fetch(url)
        except (OSError, ValueError) as error:
            if is_here:
                raise InputError(f"{file} cannot be read ({summarise(error)}).", "Copy it again.") from None
            raise InputError(
                f"{url} could not be fetched ({type(error).__name__}).", f"Save it as {file}, for --data-dir."
            ) from None
        self.data = digest(content)
        return content
