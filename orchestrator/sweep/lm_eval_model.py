"""Turns lm-eval's `--model_args` into the settings of a sweep."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

from evalsweep.orchestrator.sweep.lm_eval_table import MODEL_ARGUMENTS, USE_LM_EVAL, Treatment
from evalsweep.tasks import reasoning
from evalsweep.tasks.errors import InputError
from evalsweep.workers import devices

Notice = Callable[[str], None]


def refuse(what: str, remedy: str = USE_LM_EVAL) -> NoReturn:
    raise InputError(f"evalsweep cannot honour {what}.", remedy)


def honoured(given: Mapping[str, Any], table: Mapping[str, Treatment], form: str, notice: Notice) -> dict[str, Any]:
    """Returns what is left when the table has been applied. `form` spells a name for the user."""
    left = {}
    for name, value in given.items():
        treatment = table.get(name, Treatment("honoured"))
        if value is None or value in treatment.harmless:
            continue
        if treatment.kind == "refused":
            refuse(form.format(name), treatment.text)
        elif treatment.kind == "passed over":
            notice(f"{form.format(name)} changes no score, and is passed over: {treatment.text}.")
        else:
            left[name] = value
    return left


def settings(engine: str, flags: Mapping[str, Any], notice: Notice, *, on_cluster: bool) -> dict[str, Any]:
    model = honoured(flags.get("model_args", {}), MODEL_ARGUMENTS[engine], "{} in --model_args", notice)
    found = _files(engine, model) | _thinking(model, flags, notice) | {"workers": model.pop("data_parallel_size", 1)}
    if "seed" in model:
        found["seed"] = model.pop("seed")
    if model.pop("trust_remote_code", False):
        found["trust_remote_code"] = True
    if budget := model.pop("max_gen_toks", None):
        found["gen"] = {"default_max_gen_toks": budget} | flags.get("gen_kwargs", {})
    if "max_length" in model:
        model["max_model_len"] = model.pop("max_length")
    batch = str(flags.get("batch_size", model.get("batch_size", "auto")))
    model.pop("batch_size", None)
    if not re.fullmatch(r"[1-9]\d*|auto(:\d+)?", batch):
        raise InputError(f"--batch_size cannot be '{batch}'.", "Give a number, or auto.")
    if engine == "hf":
        placed = _placed(model, flags, notice, on_cluster=on_cluster)
        model |= placed | ({"max_num_seqs": int(batch)} if batch.isdigit() else {})
    else:
        honoured({"device": flags.get("device")}, MODEL_ARGUMENTS[engine], "--{}", notice)
    return found | {"engine_args": model}


def _files(engine: str, model: dict[str, Any]) -> dict[str, Any]:
    def at(name: Any, revision: Any) -> Any:
        return f"{name}@{revision}" if name and revision and not Path(name).exists() else name

    if not (path := str(model.pop("pretrained", ""))):
        raise InputError("no model is given.", "Name it with --model_args pretrained=X.")
    revision, of_tokenizer = model.pop("revision", None), model.pop("tokenizer_revision", None)
    # lm-eval's `hf` takes the tokenizer and the adapter at the model's revision too.
    shared = revision if engine == "hf" else None
    tokenizer = at(model.pop("tokenizer", path if of_tokenizer else None), of_tokenizer or shared)
    adapter = at(model.pop("peft", None) or model.pop("lora_local_path", None), shared)
    if (subfolder := model.pop("subfolder", None)) and not Path(path).is_dir():
        refuse("subfolder for a model on the hub", "Download it, and name that folder as pretrained.")
    path = str(Path(path, subfolder)) if subfolder else at(path, revision)
    checkpoints = [{"path": adapter or path, "nested": False}]
    return {"checkpoints": checkpoints, "base": path if adapter else None, "tokenizer": tokenizer}


def _thinking(model: dict[str, Any], flags: Mapping[str, Any], notice: Notice) -> dict[str, Any]:
    for_template = model.pop("chat_template_args", {})
    if not isinstance(for_template, dict) or for_template.keys() - {"enable_thinking"}:
        refuse("chat_template_args other than enable_thinking")
    end = str(model.pop("think_end_token", ""))
    if model.get("enable_thinking") and not end:
        refuse("enable_thinking without think_end_token", "Add think_end_token='</think>', as lm-eval requires.")
    think = model.pop("enable_thinking", for_template.get("enable_thinking"))
    if think is not None and not flags.get("apply_chat_template"):
        notice("enable_thinking has no effect without --apply_chat_template.")
        think = None
    # gpt-oss's token also begins its reasoning, and lm-eval goes by the last one.
    end = reasoning.HARMONY.end if end == "<|message|>" else end
    return {"think": think, "think_end": f"{reasoning.TOKEN}{end}" if end.isdecimal() else end}


def _placed(model: dict[str, Any], flags: Mapping[str, Any], notice: Notice, *, on_cluster: bool) -> dict[str, Any]:
    """Returns the `hf` engine's arguments for its devices."""
    device = str(model.pop("device", None) or flags.get("device") or "")
    spreading = [name for name in ("parallelize", "tp_plan", "device_map") if model.pop(name, None)]
    if spreading and device != "cpu":
        if len(gpus := devices.gpu_names()) > 1 and not on_cluster:
            return {"tensor_parallel_size": len(gpus)}
        remedy = "\nOn a cluster, give the number of GPUs as tensor_parallel_size." if on_cluster else ""
        notice(f"{spreading[0]} has no effect, since there are not several GPUs here to spread over.{remedy}")
        return {}
    match = re.fullmatch(r"cuda|(?:cuda:)?(\d+)", device)
    if match and not (on_cluster or devices.gpu_names()):
        notice(f"there is no GPU for --device {device}, so the model runs on the CPU.")
        return {}
    if match and match[1]:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        index = int(match[1])
        os.environ["CUDA_VISIBLE_DEVICES"] = visible[index] if any(visible[index:]) else match[1]
    return {"device": "cuda" if match else device.removesuffix(":0")} if device else {}
