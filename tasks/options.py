"""Holds the options that a user sets on a task, and combines them with the task's generation settings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Sampling

ROLES = ("question", "answer", "choices", "context", "baseline")
"""A column of a user's file can have one of these roles."""

Seeds = tuple[int, int, int, int]
"""These seed Python, NumPy, torch and the few-shot examples, as in lm-eval's `--seed`."""
DEFAULT_SEEDS = (0, 1234, 1234, 1234)


@dataclass(frozen=True, slots=True)
class Options:
    fewshot: int | None = None
    chat: bool | None = None
    system: str | None = None
    gen: Mapping[str, Any] = field(default_factory=dict)
    limit: int | float | None = None
    seed: int = 1234
    truncate: bool = False
    repeats: int = 1
    think: bool | None = None
    think_end: str | None = None
    prompt_seeds: Seeds = DEFAULT_SEEDS
    think_start: str | None = None


def limited(total: int, limit: float | None) -> int:
    """Returns how many of a task's samples are used. A limit below 1 is a share of them."""
    return total if limit is None else min(total, math.ceil(total * limit if limit < 1 else limit))


IGNORED = "ignored"
"""Under this name, a result's options keep those that its model took no notice of. Queries do not show them."""


def as_asked(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a result's options with those that its model ignored, since a variant has nothing of the model."""
    return as_shown(options) | dict(options.get(IGNORED, {}))


def as_shown(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != IGNORED}


# These are in lm-eval's order of precedence.
BUDGETS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
DEFAULT_BUDGET = 256
_RANGES = {
    "temperature": (0.0, 100.0),
    "top_p": (1e-6, 1.0),
    "min_p": (0.0, 1.0),
    "repetition_penalty": (1e-6, 100.0),
    "presence_penalty": (-2.0, 2.0),
    "frequency_penalty": (-2.0, 2.0),
}
_SETTINGS = {*BUDGETS, *_RANGES, "top_k", "until", "do_sample", "skip_special_tokens", "num_beams"}
_SETTINGS |= {"default_max_gen_toks"}


def resolve_sampling(task: Mapping[str, Any], user: Mapping[str, Any]) -> Sampling:
    """Lays the user's `--gen` settings over the task's."""
    task, user = check_gen(task), check_gen(user)
    merged = task | user
    if merged.get("num_beams", 1) != 1:
        raise InputError("beam search is not supported.", "Use --gen num_beams=1 to decode greedily.")
    temperature = merged.get("temperature", 1.0 if merged.get("do_sample") else 0.0)
    if "temperature" not in user and merged.get("do_sample") is False:
        temperature = 0.0
    if user.get("do_sample") is False and temperature > 0:
        raise InputError(f"do_sample=false contradicts temperature={temperature}.", "Give only one of them.")
    if user.get("do_sample") and temperature == 0:
        raise InputError("do_sample=true has no effect at temperature 0.", "Set one, as in --gen temperature=0.7.")
    names = ["repetition_penalty", "presence_penalty", "frequency_penalty", "skip_special_tokens"]
    if temperature > 0:
        names += ["top_p", "top_k", "min_p"]
    return Sampling(
        max_tokens=merged.get("max_tokens", merged.get("default_max_gen_toks", DEFAULT_BUDGET)),
        stop=merged.get("until", ()),
        temperature=temperature,
        **{name: merged[name] for name in names if name in merged},
    )


def check_gen(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Validates generation settings, and gives each its one name and type."""
    settings = {name: value for name, value in settings.items() if value is not None}
    if "stop" in settings:
        settings["until"] = settings.pop("stop")
    if unknown := sorted(settings.keys() - _SETTINGS):
        supported = ", ".join(["max_gen_toks", "until", "do_sample", "top_k", *_RANGES, "skip_special_tokens"])
        raise InputError(f"the generation setting {unknown[0]} is not supported.", f"Use {supported}.")
    checked: dict[str, Any] = {}
    for name, value in settings.items():
        if name in _RANGES:
            checked[name] = _number(name, value, *_RANGES[name])
        elif name in ("do_sample", "skip_special_tokens"):
            if not isinstance(value, bool):
                raise InputError(f"{name} must be true or false, not {value!r}.")
            checked[name] = value
        elif name in ("num_beams", "default_max_gen_toks"):
            checked[name] = _whole(name, value, 1)
        elif name == "top_k":
            checked[name] = max(0, _whole(name, value, -1))
        elif name == "until":
            stops = value if isinstance(value, list | tuple) else [value]
            if not all(isinstance(stop, str) for stop in stops):
                raise InputError(f"until must be text or a list of texts, not {value!r}.", "Put each in quotes.")
            checked[name] = tuple(dict.fromkeys(stop for stop in stops if stop))
    if budget := next((name for name in BUDGETS if name in settings), None):
        checked["max_tokens"] = _whole(budget, settings[budget], 1)
    return checked


def _number(name: str, value: Any, low: float, high: float) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not low <= number <= high:
        raise InputError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")
    return number


def _whole(name: str, value: Any, low: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or value < low or value % 1:
        raise InputError(f"{name} must be a whole number of at least {low}, not {value!r}.")
    return int(value)
