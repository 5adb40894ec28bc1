"""Turns an lm-eval command line into a sweep. `lm_eval_table.py` says what becomes of each of its flags."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from evalsweep.orchestrator.sweep import lm_eval_model
from evalsweep.orchestrator.sweep.lm_eval_model import Notice, honoured, refuse
from evalsweep.orchestrator.sweep.lm_eval_table import FLAGS
from evalsweep.orchestrator.sweep.spec import Sweep
from evalsweep.orchestrator.sweep.sweep_file import as_typed, read_sweep_file
from evalsweep.tasks.catalog import HARNESS, Catalog
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.options import DEFAULT_SEEDS
from evalsweep.tasks.redaction import redact

_ENGINES = {"hf": "hf", "huggingface": "hf", "hf-auto": "hf", "vllm": "vllm"}
_OTHER_COMMANDS = {"ls": "`evalsweep tasks` lists the tasks.", "validate": "`evalsweep tasks --check` checks them."}
_SERVERS = ("completions", "openai", "gguf", "sglang")


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        from lm_eval._cli.utils import MergeDictAction

        class KeepText(MergeDictAction):  # type: ignore[misc]
            """lm-eval would make a number of a revision such as 010, or of the commit 1234e56."""

            def __call__(self, parser: Any, namespace: Any, words: list[str], option: str | None = None) -> None:
                super().__call__(parser, namespace, words, option)
                merged = getattr(namespace, self.dest)
                merged |= {name: as_typed(name, text, merged[name]) for name, text in _spellings(words).items()}

        super().__init__(**settings)
        self.register("action", MergeDictAction, KeepText)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{redact(message).rstrip('.')}.", "Give lm-eval's flags, as `lm-eval run --help` lists them.")


def _spellings(words: Sequence[str]) -> dict[str, str]:
    """Returns the text of each setting in the words after a flag such as `--model_args`."""
    from lm_eval._cli.utils import split_top_level

    if words[0].lstrip().startswith("{"):
        settings = json.loads(words[0], parse_int=str, parse_float=str)
        return {name: text for name, text in settings.items() if isinstance(text, str)}
    return dict(pair.split("=", 1) for word in words for pair in split_top_level(word))


def parse(words: Sequence[str], notice: Notice = print) -> dict[str, Any]:
    """Returns the flags that were given and are honoured, as lm-eval's own parser reads them."""
    if words and words[0] in _OTHER_COMMANDS:
        refuse(f"`lm-eval {words[0]}`", _OTHER_COMMANDS[words[0]])
    given = _parsed(words[1:] if list(words[:1]) == ["run"] else words)
    if config := given.pop("config", None):
        given = _parsed(_as_words(Path(config))) | given
    if unknown := sorted(given.keys() - FLAGS.keys()):  # A newer lm-eval may have more.
        refuse(f"--{unknown[0]}")
    flags = honoured(given, FLAGS, "--{}", notice)
    if flags.get("log_samples") and not flags.get("output_path"):
        raise InputError("--log_samples has nowhere to write.", "Add --output_path.")
    return flags


def _parsed(words: Sequence[str]) -> dict[str, Any]:
    from lm_eval._cli.run import Run

    parser = _Parser(prog="evalsweep lm-eval")
    Run.create(parser.add_subparsers())
    try:
        parsed = vars(parser.parse_args(["run", *words]))
    except (ValueError, SyntaxError) as error:
        parser.error(" ".join(str(error).split()))
    return {name: value for name, value in parsed.items() if value is not None and name != "func"}


def _as_words(config: Path) -> list[str]:
    """Returns the flags that a file for `--config` stands for."""
    words = []
    for name, value in read_sweep_file(config).items():
        if value is True:
            words.append(f"--{name}")
        elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
            refuse(f"settings within {name} of --config", "Put such a task in a YAML file of its own, and name that.")
        elif isinstance(value, list) and value:
            words.append(f"--{name}={','.join(map(str, value))}")
        elif value or (value == 0 and (value is not False or name == "fewshot_as_multiturn")):
            words.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return words


def as_sweep(flags: dict[str, Any], notice: Notice = print, **extra: Any) -> Sweep:
    if (engine := _ENGINES.get(backend := flags.get("model", "hf"))) is None:
        is_served = any(sign in backend for sign in _SERVERS)
        remedy = "For a server, use `evalsweep run -c LABEL --engine-arg url=URL`."
        refuse(f"--model {backend}", remedy if is_served else "Use --model hf or --model vllm.")
    chat = flags.get("apply_chat_template", False)
    seeds = flags.get("seed") or DEFAULT_SEEDS
    if isinstance(chat, str) and chat.lower() != "true":
        refuse(f"--apply_chat_template {chat}", "Leave out the template's name.")
    if chat and flags.get("fewshot_as_multiturn") is False and flags.get("num_fewshot") != 0:
        refuse("--fewshot_as_multiturn false")
    if flags.get("fewshot_as_multiturn") and not chat:
        notice("--fewshot_as_multiturn has no effect without --apply_chat_template.")
    if None in seeds:
        refuse("None in --seed", "Give a number for each seed.")
    metadata, model = dict(flags.get("metadata", {})), flags.get("model_args", {})
    lengths = metadata.pop("max_seq_lengths", None)
    for name, value in metadata.items():
        if name not in ("tokenizer", "pretrained") or value != model.get("tokenizer", model.get("pretrained")):
            refuse(f"{name} in --metadata", "It takes max_seq_lengths alone.")
    if not flags.get("tasks"):
        raise InputError("no tasks are given.", "Name them with --tasks.")
    settings = {
        "tasks": [HARNESS + name for given in flags["tasks"] for name in _task_names(given)],
        "engine": engine,
        "fewshot": flags.get("num_fewshot"),
        "limit": flags.get("limit"),
        "chat": bool(chat),
        "system": flags.get("system_instruction"),
        "gen": flags.get("gen_kwargs"),
        "lengths": lengths,
        "include_path": flags.get("include_path"),
        "truncate": "left",
        "prompt_seeds": seeds,
        "seed": seeds[2],
        "trust_remote_code": flags.get("trust_remote_code"),
        "allow_code_execution": flags.get("confirm_run_unsafe_code"),
    }
    settings |= lm_eval_model.settings(engine, flags, notice, on_cluster=bool(extra.get("ray"))) | extra
    return Sweep(**{name: value for name, value in settings.items() if value is not None})


def _task_names(given: str) -> list[str]:
    """lm-eval also takes a folder of definitions, or a glob of them."""
    path = Path(given)
    if path.is_dir() and given in Catalog().entries:
        return [given]
    files = path.glob("*.yaml") if path.is_dir() else path.parent.glob(path.name) if path.suffix == ".yaml" else ()
    return sorted(map(str, files)) or [given]
