"""Asks transformers what a checkpoint's config and tokenizer mean, without loading its weights."""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from evalsweep.orchestrator.forks import forked
from evalsweep.orchestrator.plan import corrections
from evalsweep.tasks.errors import InputError, summarise
from evalsweep.workers.checkpoint import files, positions
from evalsweep.workers.checkpoint.config import MISTRAL_CONFIG, changes_rope, load_config, needs_vllm
from evalsweep.workers.checkpoint.files import File
from evalsweep.workers.devices import vllm_build
from evalsweep.workers.encoding import Encoder, load_tokenizer

_DEFAULT_WINDOW = 2048
_SOME_TEXT = "The quick brown fox."


@dataclass(frozen=True, slots=True)
class Facts:
    """Holds what a probe has found. The store remembers it under the names of these fields."""

    model_type: str
    dtype: str | None
    window: int
    largest_window: int | None
    depends_on_window: bool
    vocabulary: int
    end_tokens: list[int]
    quantization: str | None
    add_bos_token: bool | None
    """This is the user's BOS policy, or None where it is what the tokenizer does anyway."""
    tensors: dict[str, int] | None
    """It gives the size of each parameter, where that can be known."""
    prefix: str
    """Some checkpoints leave this off the front of parameter names."""
    has_experts: bool = False
    needs_vllm: bool = False
    """It is true if only vLLM can read the config."""
    misread_tekken: bool = False
    rope_survived: bool = False
    """These two say whether version 0.1 scored it rightly. See `corrections`."""

    @classmethod
    def blank(cls, add_bos_token: bool | None) -> "Facts":
        return cls("", None, _DEFAULT_WINDOW, None, False, 0, [], None, add_bos_token, None, "")


class Remote(Protocol):
    def tokenizer(self, add_bos_token: bool | None) -> Any: ...


@dataclass(frozen=True, slots=True)
class TokenizerSource:
    files: Mapping[str, File]
    """They include the config, which picks the tokenizer's class."""
    key: str
    trust_remote_code: bool
    add_bos_token: bool | None
    remote: Remote | None = None
    """It supplies the tokenizer where there are no files."""
    server_renders: bool = False
    """It is true if a chat goes to a server as messages."""

    def encoder(self) -> Encoder:
        """Returns the encoder, which is kept for the calls that follow, most of which use the same tokenizer."""
        key = (self.key, self.add_bos_token, self.server_renders)
        if key not in _encoders:
            if len(_encoders) > 3:
                _encoders.clear()
            _encoders[key] = Encoder(self._load(), self.add_bos_token, server_renders=self.server_renders)
        return _encoders[key]

    def _load(self) -> Any:
        if self.remote:
            return self.remote.tokenizer(self.add_bos_token)
        with _linked(self.files) as folder:
            return load_tokenizer(folder, trust_remote_code=self.trust_remote_code, add_bos_token=self.add_bos_token)


_encoders: dict[tuple[str, bool | None, bool], Encoder] = {}


@contextlib.contextmanager
def _linked(named: Mapping[str, File]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="evalsweep-") as folder:
        files.link(named, Path(folder))
        yield Path(folder)


@dataclass(frozen=True, slots=True)
class Probe:
    tokenizer: TokenizerSource
    add_bos_token: bool | None
    overrides: Mapping[str, Any]
    may_grow: bool = False
    """An adapter may bring the embeddings of more tokens than its base has."""

    def run(self) -> Facts:
        with _linked(self.tokenizer.files) as folder:
            config = self._config(folder)
            try:
                encoder = self.tokenizer.encoder()
            except Exception as error:
                raise InputError(
                    f"its tokenizer cannot be loaded ({summarise(error)}).",
                    "Name another with --tokenizer, or pass --trust-remote-code if it has code of its own.",
                ) from error
            # Once used, a tokenizer's threads are lost to every later fork.
            return forked(lambda _: self._facts(folder, config, encoder))

    def _config(self, folder: Path) -> Any:
        from transformers import PretrainedConfig

        trusted = self.tokenizer.trust_remote_code
        if not self.tokenizer.files.keys() & {"config.json", MISTRAL_CONFIG}:
            return PretrainedConfig()  # It is a tokenizer for a single file, or for a server.
        try:
            return load_config(folder, self.overrides, trust_remote_code=trusted, strict=False)
        except Exception as error:
            name = "config.json" if "config.json" in self.tokenizer.files else MISTRAL_CONFIG
            if not trusted and "auto_map" in json.loads((folder / name).read_bytes()):
                raise InputError(
                    "it needs its own Python code.", "If you trust it, pass --trust-remote-code."
                ) from error
            if not vllm_build() and needs_vllm(folder, trust_remote_code=trusted):
                raise InputError(
                    f"transformers does not know the kind of model in its {name}.",
                    "Install evalsweep's `vllm` extra here, since vLLM knows more kinds, or upgrade transformers.",
                ) from error
            raise InputError(
                f"its {name} cannot be used ({summarise(error)}).", "Correct it, or upgrade transformers."
            ) from error

    def _facts(self, folder: Path, config: Any, encoder: Encoder) -> Facts:
        tokenizer = encoder.tokenizer
        settings, text = config.to_dict(), config.get_text_config()
        encoded = encoder.encode([_SOME_TEXT])
        if len(tokenizer) <= len(tokenizer.all_special_ids) or not encoded[_SOME_TEXT]:
            raise InputError("its tokenizer is empty.", "Name another with --tokenizer.")
        vocabulary = getattr(text, "vocab_size", None) or len(tokenizer)
        if tokenizer.vocab_size > vocabulary and not self.may_grow:
            raise InputError(
                f"its tokenizer has {tokenizer.vocab_size:,} tokens, but the model has {vocabulary:,}.",
                "Name the model's own with --tokenizer.",
            )
        policy = self.add_bos_token
        if policy is not None:
            other = load_tokenizer(folder, trust_remote_code=self.tokenizer.trust_remote_code, add_bos_token=policy)
            policy = None if Encoder(other, policy).encode([_SOME_TEXT]) == encoded else policy

        generation = folder / "generation_config.json"
        ends = json.loads(generation.read_bytes()).get("eos_token_id") if generation.exists() else None
        ends = getattr(text, "eos_token_id", None) if ends is None else ends
        stated = tokenizer.model_max_length if tokenizer.model_max_length < 10**9 else _DEFAULT_WINDOW
        dtype = settings.get("dtype") or getattr(text, "dtype", None)
        quantization = (settings.get("quantization_config") or {}).get("quant_method")
        trusted = self.tokenizer.trust_remote_code
        only_vllm = needs_vllm(folder, trust_remote_code=trusted)
        tensors, prefix = (None, "") if settings.get("quantization_config") or only_vllm else self._tensors(config)
        rope_survived = changes_rope(self.overrides) and corrections.rope_survived(
            load_config(folder, {}, trust_remote_code=trusted, strict=False), self.overrides, config
        )
        return Facts(
            model_type=config.model_type,
            dtype=str(dtype).removeprefix("torch.") if dtype else None,
            window=positions.native_window(settings) or int(stated),
            largest_window=positions.largest_window(settings),
            depends_on_window=positions.depends_on_window(settings),
            vocabulary=vocabulary,
            end_tokens=sorted({tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}),
            quantization=quantization,
            add_bos_token=policy,
            tensors=tensors,
            prefix=prefix,
            has_experts=any(value and ("expert" in name or "moe" in name) for name, value in text.to_dict().items()),
            needs_vllm=only_vllm,
            misread_tekken=corrections.misread_tekken(self.tokenizer.files, config.model_type),
            rope_survived=rope_survived,
        )

    def _tensors(self, config: Any) -> tuple[dict[str, int] | None, str]:
        import torch
        from transformers import AutoModelForCausalLM

        try:
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(config, trust_remote_code=self.tokenizer.trust_remote_code)
        except Exception:
            return None, ""  # The engine may know an architecture that transformers does not, or has a GPU for it.
        return {name: tensor.numel() for name, tensor in model.named_parameters()}, model.base_model_prefix
