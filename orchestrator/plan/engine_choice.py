"""Resolves the engine and its settings for a checkpoint, and from them the engine key."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

from evalsweep.orchestrator.checkpoints.adapters import Adapter
from evalsweep.orchestrator.checkpoints.discovery import Checkpoint
from evalsweep.orchestrator.plan import corrections
from evalsweep.orchestrator.plan.probe import Facts
from evalsweep.orchestrator.plan.serving import Serving
from evalsweep.orchestrator.sweep.spec import CheckpointSpec
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.keys import digest
from evalsweep.tasks.redaction import is_secret, without_secrets
from evalsweep.workers.checkpoint.config import changes_rope
from evalsweep.workers.engines import engine_class
from evalsweep.workers.engines.base import Settings

BITSANDBYTES = "bitsandbytes"

_DTYPES = {
    "auto": "auto",
    **dict.fromkeys(("float32", "float", "fp32"), "float32"),
    **dict.fromkeys(("float16", "half", "fp16"), "float16"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
}
_FILE_ENGINES = {"gguf": "llamacpp", "irpa": "sharktank"}
_WINDOW_STEP = 1024


@dataclass(frozen=True, slots=True)
class Arguments:
    """Holds the `--engine-arg` settings that mean the same on every engine, and in `engine_args` the rest."""

    dtype: str
    window: int | None
    add_bos_token: bool | None
    trust_remote_code: bool
    engine_args: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class EngineChoice:
    name: str
    key: str
    identity: Mapping[str, Any]
    """The key is made from this, which the store keeps. It holds no secret."""
    settings: Settings
    gpus: int


def split_arguments(spec: CheckpointSpec) -> Arguments:
    rest = {name.replace("-", "_"): value for name, value in spec.engine_args.items() if value is not None}
    dtype = rest.pop("dtype", "auto")
    window = rest.pop("max_model_len", None)
    if str(dtype) not in _DTYPES:
        raise InputError(f"dtype cannot be {dtype!r}.", "Use auto, float32, float16 or bfloat16.")
    if window is not None and (type(window) is not int or window < 4):
        raise InputError(f"max_model_len cannot be {window!r}.", "Give a number of tokens, such as 8192.")
    for name in ("add_bos_token", "trust_remote_code"):
        if not isinstance(rest.get(name, False), bool):
            raise InputError(f"{name} cannot be {rest[name]!r}.", "Use true or false.")
    if not isinstance(rest.get("hf_overrides", {}), dict):
        raise InputError("hf_overrides must be a mapping.", "Write it as JSON: hf_overrides='{\"name\": 1}'.")
    trusted = rest.pop("trust_remote_code", False) or spec.trust_remote_code
    arguments = Arguments(_DTYPES[dtype], window, rest.pop("add_bos_token", None), trusted, rest)
    if spec.engine != "auto":
        engine_class(spec.engine).check(rest)
    return arguments


def engine_name(checkpoint: Checkpoint, needs_transformers: bool, can_run_vllm: Callable[[], bool]) -> str:
    if checkpoint.spec.engine != "auto":
        return checkpoint.spec.engine
    if checkpoint.kind != "folder":
        return _FILE_ENGINES[checkpoint.kind]
    return "vllm" if not needs_transformers and can_run_vllm() else "hf"


def check_kind(checkpoint: Checkpoint) -> None:
    if (name := checkpoint.spec.engine) != "auto" and checkpoint.kind not in engine_class(name).loads:
        what = "a folder" if checkpoint.kind == "folder" else f"a .{checkpoint.kind} file"
        raise InputError(f"the {name} engine cannot load {what}.", "Leave out --engine.")


def window_of(arguments: Arguments, facts: Facts) -> int:
    if arguments.window and facts.largest_window and arguments.window > facts.largest_window:
        raise InputError(
            f"max_model_len is {arguments.window:,}, but the model has {facts.largest_window:,} positions.",
            "Lower it, or scale the model's positions through --engine-arg hf_overrides.",
        )
    return arguments.window or facts.window


def choose_engine(
    name: str,
    arguments: Arguments,
    facts: Facts,
    longest: int,
    adapter: Adapter | None = None,
    serving: Serving | None = None,
    *,
    has_tokenizer: bool = True,
) -> EngineChoice:
    engine = engine_class(name)
    engine.check(arguments.engine_args)
    _check_format(name, arguments, facts, adapter)
    # Resolved here, because on `auto` vLLM lowers a float32 checkpoint's precision and transformers does not.
    dtype = (facts.dtype or "float32") if arguments.dtype == "auto" else arguments.dtype
    window = window_of(arguments, facts)
    defaults = {"quantization": facts.quantization, "hf_overrides": {}, **engine.defaults}
    identity = {
        key: value
        for key, value in without_secrets(arguments.engine_args).items()
        if key not in engine.neutral and not is_secret(key) and value != defaults.get(key)
    }
    identity |= {"engine": name, "revision": engine.revision, "dtype": dtype}
    if serving or name == "llamacpp":
        # A server's precision is only what the user says of it, and a GGUF file's is part of its weights.
        dtype = arguments.dtype
        is_default = dtype == "auto" or (dtype == "float16" and not serving)
        identity["dtype"] = None if is_default else dtype
    identity |= serving.identity if serving else {}
    if facts.add_bos_token is not None:
        identity["add_bos_token"] = facts.add_bos_token
    overrides = arguments.engine_args.get("hf_overrides", {})
    lost_rope = name == "vllm" and changes_rope(overrides) and not facts.rope_survived
    cases = {corrections.ROPE_OVERRIDES: lost_rope, corrections.TEKKEN: facts.misread_tekken}
    if corrected := [case for case, applies in cases.items() if applies]:
        identity["corrections"] = corrected
    if facts.depends_on_window:
        identity["max_model_len"] = window
    elif arguments.window is None:
        # vLLM refuses to start unless its cache can hold one whole window, which few sweeps come near.
        window = min(window, (longest // _WINDOW_STEP + 1) * _WINDOW_STEP)
    settings = Settings(
        dtype=dtype,
        window=window,
        add_bos_token=facts.add_bos_token,
        trust_remote_code=arguments.trust_remote_code,
        end_tokens=tuple(facts.end_tokens),
        vocabulary=facts.vocabulary,
        arguments=arguments.engine_args,
        adapter_rank=adapter.rank if adapter else None,
        adapter_layers=adapter.layers if adapter else (),
        has_tokenizer=has_tokenizer,
        served=serving.served if serving else None,
    )
    return EngineChoice(name, digest(identity), identity, settings, engine.gpus(arguments.engine_args))


def _check_format(name: str, arguments: Arguments, facts: Facts, adapter: Adapter | None) -> None:
    if name == "hf" and facts.needs_vllm:
        raise InputError(
            "only vLLM can load this kind of model.", "Use --engine vllm, on a machine that has a device for it."
        )
    if name != "vllm":
        return
    if adapter and not adapter.is_plain:
        raise InputError("its adapter does more than plain LoRA, which is all that vLLM applies.", "Use --engine hf.")
    if BITSANDBYTES in (facts.quantization, arguments.engine_args.get("quantization")):
        plugins = entry_points(group="vllm.general_plugins")
        if not any(mark in plugin.value for plugin in plugins for mark in (BITSANDBYTES, "bnb")):
            raise InputError(
                "vLLM has no bitsandbytes support of its own.", "Use --engine hf, with bitsandbytes installed."
            )
