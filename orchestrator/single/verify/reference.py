"""Answers requests with plain transformers, one at a time, as the reference for an engine."""

import gc
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Request
from evalsweep.workers.decoding import Answer
from evalsweep.workers.encoding import Encoder, load_tokenizer
from evalsweep.workers.engines.base import ADAPTER, Settings
from evalsweep.workers.engines.hf_loading import load_model

_WEAKENING = 0.8


@dataclass(frozen=True, slots=True)
class ReferenceAnswer:
    text: str
    gap: float | None
    """It says in nats how much less likely the engine's first differing token was than the best one."""


@dataclass(frozen=True, slots=True)
class _Loaded:
    model: Any
    encoder: Encoder
    settings: Settings


_loaded: list[_Loaded] = []


def load(folder: Path, settings: Settings) -> None:
    import torch

    _loaded.clear()
    gc.collect()
    torch.cuda.empty_cache()
    device = settings.arguments.get("device", "cuda" if torch.cuda.is_available() else "cpu")
    model = load_model(folder, settings, device)
    if settings.adapter_rank:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, str(folder / ADAPTER)).eval().get_base_model()
    policy = settings.add_bos_token
    tokenizer = load_tokenizer(folder, trust_remote_code=settings.trust_remote_code, add_bos_token=policy)
    _loaded.append(_Loaded(model, Encoder(tokenizer, policy, splices=False), settings))


def score(requests: Sequence[Request]) -> list[float]:
    totals = []
    for ((tokens, scored),) in _loaded[0].encoder.spans(requests):
        rows = _logprobs(tokens[:-1], scored)
        totals.append(sum(float(row[token]) for row, token in zip(rows, tokens[-scored:], strict=True)))
    return totals


def write(request: Request, written: list[int]) -> ReferenceAnswer:
    """Returns the greedy answer. One call of the model covers the engine's, `written`, for as long as the two agree."""
    assert request.sampling
    loaded = _loaded[0]
    ((prompt, _),) = loaded.encoder.spans([request])[0]
    answer = Answer(loaded.encoder.tokenizer, prompt, request.sampling, loaded.settings.end_tokens)
    rows = _logprobs(prompt + written[:-1], len(written)) if written else []
    chosen: list[int] = []
    gap = None
    while not answer.finish_reason:
        follows = gap is None and len(chosen) < len(written)
        row = rows[len(chosen)] if follows else _logprobs(prompt + chosen, 1)[0]
        best = int(row.argmax())
        if follows and best != written[len(chosen)]:
            gap = float(row[best] - row[written[len(chosen)]])
        chosen.append(best)
        answer.push(best)
    return ReferenceAnswer(answer.text, gap)


def _logprobs(tokens: list[int], last: int) -> Any:
    """Returns the log-probabilities after each of the last tokens."""
    import torch

    model = _loaded[0].model
    kept = {"logits_to_keep": last} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    with torch.inference_mode():
        logits = model(torch.tensor([tokens], device=model.device), use_cache=False, **kept).logits
    return logits[0, -last:].float().log_softmax(1).cpu()


def weaken(weights: Path) -> None:
    """Replaces a link to a safetensors file with a copy of other values, which makes a second checkpoint."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file, save_file

    tensors = load_file(weights)
    weights.unlink()
    changed = {name: tensor * _WEAKENING if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
    try:
        save_file(changed, weights, {"format": "pt"})
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{weights} could not be written ({error}).", "Set TMPDIR to a folder with room for it."
        ) from None
