"""Finds the options that a user has set and that change nothing for a task, so that the run can say so."""

from collections.abc import Iterator, Mapping
from typing import Any

from evalsweep.tasks.options import Options

_SAMPLING_ONLY = ("top_p", "top_k", "min_p")


def find(options: Options, effective: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields each such flag with the reason. `effective` has the options as the task has taken them."""
    if "fewshot" not in effective:
        given = {"--fewshot": options.fewshot, "--chat": options.chat, "--system": options.system}
        yield from ((flag, "whole documents are scored") for flag, value in given.items() if value)
    elif options.fewshot and not effective["fewshot"]:
        yield "--fewshot", "the task takes no examples"
    sampling = {"--seed": options.seed not in (Options().seed, options.prompt_seeds[2])}  # lm-eval's flag sets both.
    if "gen" not in effective:
        writing = {"--gen": options.gen.keys() - {"default_max_gen_toks"}, "--repeats": options.repeats > 1}
        writing |= {"--think-end": options.think_end, "--think-start": options.think_start}
        yield from ((flag, "no answer is written") for flag, value in (writing | sampling).items() if value)
    elif "temperature" not in effective["gen"]:
        sampling |= {f"--gen {name}": name in options.gen for name in _SAMPLING_ONLY}
        yield from ((flag, "answers are greedy without a temperature") for flag, value in sampling.items() if value)
    if options.think is not None and "think" not in effective:
        yield flag_of("think", options), "no chat template is used"


def flag_of(name: str, options: Options) -> str:
    return "--no-think" if name == "think" and options.think is False else f"--{name}"
