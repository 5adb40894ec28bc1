"""Turns an lm-eval command line into a sweep. What would not give lm-eval's results is refused by name."""

import argparse
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from evalsweep.orchestrator.sweep.spec import Sweep
from evalsweep.orchestrator.sweep.sweep_file import as_typed
from evalsweep.tasks.catalog import HARNESS
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.options import DEFAULT_SEEDS
from evalsweep.tasks.prompting import HARMONY_END
from evalsweep.tasks.redaction import redact

_HONOURED = {"model", "model_args", "tasks", "num_fewshot", "limit", "batch_size", "max_batch_size", "device", "seed"}
_HONOURED |= {"apply_chat_template", "fewshot_as_multiturn", "system_instruction", "gen_kwargs", "metadata"}
_HONOURED |= {"include_path", "output_path", "log_samples", "trust_remote_code", "confirm_run_unsafe_code"}
# These change no result, and the store does the caches' work.
_HONOURED |= {"use_cache", "verbosity", "func"}
_ENGINES = {"hf": "hf", "huggingface": "hf", "hf-auto": "hf", "vllm": "vllm"}
# These are lm-eval's own. vLLM would take them for unknown arguments of its engine only once it had started.
_LM_EVALS = {"prefix_token_id", "max_gen_toks", "chat_template_args", "truncation_side", "tokenizer_revision"}
_WITHOUT_EFFECT = ("batch_size", "max_batch_size", "logits_cache", "swap_space", "low_cpu_mem_usage")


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


def parse(words: Sequence[str]) -> dict[str, Any]:
    """Returns the flags that were given, as lm-eval's own parser reads them."""
    from lm_eval._cli.run import Run

    parser = _Parser(prog="evalsweep lm-eval")
    Run.create(parser.add_subparsers())
    try:
        parsed = vars(parser.parse_args(words if list(words[:1]) == ["run"] else ["run", *words]))
    except (ValueError, SyntaxError) as error:
        parser.error(" ".join(str(error).split()))
    flags = {name: value for name, value in parsed.items() if value is not None and name != "func"}
    if others := sorted(flags.keys() - _HONOURED):
        _refuse(f"--{others[0]}")
    if flags.get("log_samples") and not flags.get("output_path"):
        raise InputError("--log_samples has nowhere to write.", "Add --output_path.")
    return flags


def _refuse(what: str, remedy: str = "Leave it out, or use lm-eval itself.") -> NoReturn:
    raise InputError(f"evalsweep cannot honour {what}.", remedy)


def as_sweep(flags: dict[str, Any], **extra: Any) -> Sweep:
    if (engine := _ENGINES.get(flags.get("model", "hf"))) is None:
        _refuse(f"--model {flags['model']}", "Use --model hf or --model vllm.")
    chat = flags.get("apply_chat_template", False)
    seeds = flags.get("seed") or DEFAULT_SEEDS
    if isinstance(chat, str) and chat.lower() != "true":
        _refuse(f"--apply_chat_template {chat}", "Leave out the template's name.")
    if chat and flags.get("fewshot_as_multiturn") is False:
        _refuse("--fewshot_as_multiturn false")
    if None in seeds:
        _refuse("None in --seed", "Give a number for each seed.")
    metadata = dict(flags.get("metadata", {}))
    model = dict(flags.get("model_args", {}))
    lengths = metadata.pop("max_seq_lengths", None)
    for name, value in metadata.items():
        if name not in ("tokenizer", "pretrained") or value != model.get("tokenizer", model.get("pretrained")):
            _refuse(f"{name} in --metadata", "It takes max_seq_lengths alone.")
    if not flags.get("tasks"):
        raise InputError("no tasks are given.", "Name them with --tasks.")
    settings = {
        "tasks": [HARNESS + name for name in flags["tasks"]],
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
        "seed": model.pop("seed", seeds[2]),
        "trust_remote_code": model.pop("trust_remote_code", False) or flags.get("trust_remote_code"),
        "allow_code_execution": flags.get("confirm_run_unsafe_code"),
    }
    settings |= _model(engine, model, flags) | extra
    return Sweep(**{name: value for name, value in settings.items() if value is not None})


def _model(engine: str, model: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    if others := sorted(model.keys() & _LM_EVALS):
        _refuse(f"{others[0]} in --model_args")
    if not (path := str(model.pop("pretrained", ""))):
        raise InputError("no model is given.", "Name it with --model_args pretrained=X.")
    if (revision := model.pop("revision", None)) and not Path(path).exists():
        path = f"{path}@{revision}"
    adapter = model.pop("peft", None) or model.pop("lora_local_path", None)
    if not isinstance(think_end := model.pop("think_end_token", None) or "", str):
        _refuse("a number as think_end_token", "Give the token's text.")
    if model.get("enable_thinking") and not think_end:
        _refuse("enable_thinking without think_end_token", "Add think_end_token='</think>', as lm-eval requires.")
    settings = {
        "checkpoints": [{"path": adapter or path, "nested": False}],
        "base": path if adapter else None,
        "tokenizer": model.pop("tokenizer", None),
        "think": model.pop("enable_thinking", None) if flags.get("apply_chat_template") else None,
        # gpt-oss's token also begins its reasoning, and lm-eval goes by the last one.
        "think_end": HARMONY_END if think_end == "<|message|>" else think_end,
        "workers": model.pop("data_parallel_size", 1),
    }
    batch = str(flags.get("batch_size", model.get("batch_size", "auto")))
    if not re.fullmatch(r"[1-9]\d*|auto(:\d+)?", batch):
        raise InputError(f"--batch_size cannot be '{batch}'.", "Give a number, or auto.")
    device = str(model.pop("device", None) or flags.get("device") or "")
    arguments = {name: value for name, value in model.items() if name not in (*_WITHOUT_EFFECT, "enable_thinking")}
    if "max_length" in arguments:
        arguments["max_model_len"] = arguments.pop("max_length")
    if engine == "hf":
        arguments |= _placed(device) | ({"max_num_seqs": int(batch)} if batch.isdigit() else {})
    return settings | {"engine_args": arguments}


def _placed(device: str) -> dict[str, str]:
    if match := re.fullmatch(r"(?:cuda:)?(\d+)", device):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        index = int(match[1])
        os.environ["CUDA_VISIBLE_DEVICES"] = visible[index] if any(visible[index:]) else match[1]
        return {"device": "cuda"}
    return {"device": device} if device else {}
