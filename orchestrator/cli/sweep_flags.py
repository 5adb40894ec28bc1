"""Defines the flags that make a sweep, for the commands that take one."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from evalsweep.orchestrator.cli.options import IncludePathOption, TagOption, TokensPerStep, split_commas, takes
from evalsweep.tasks.scores import plain

if TYPE_CHECKING:
    from evalsweep.orchestrator.sweep.spec import Sweep

Checkpoints = Annotated[
    list[str] | None,
    Option(
        "--checkpoint",
        "-c",
        metavar="X",
        help="A folder, a file, a glob, org/name[@revision or pattern], or a server's label. Repeatable.",
    ),
]
Model = Annotated[str | None, Option(metavar="NAME", help="The model's name. Default: from the path.")]
Tokenizer = Annotated[str | None, Option(metavar="X", help="A folder or hub id to take the tokenizer from.")]
Base = Annotated[str | None, Option(metavar="X", help="The base of LoRA adapters. Default: the one they name.")]
StepPattern = Annotated[
    str | None, Option(metavar="NAME", help="Where a folder's name has its step, as in 'Exp1_{step}' or '*-v{step}*'.")
]
Engine = Annotated[
    str | None, Option(metavar="NAME", help="auto (the default), vllm, hf, server, llamacpp or sharktank.")
]
EngineArgs = Annotated[
    list[str] | None, Option(metavar="K=V", help="An engine setting, by vLLM's name: dtype=bfloat16. Repeatable.")
]
Trust = Annotated[bool, Option("--trust-remote-code", help="Run code that comes with a checkpoint or a metric.")]
Gen = Annotated[list[str] | None, Option(metavar="K=V", help="A generation setting: temperature=0.7. Repeatable.")]
Think = Annotated[
    bool | None, Option("--think/--no-think", help="The chat template's switch for reasoning.", show_default=False)
]


def _sweep(
    sweep_file: Annotated[
        Path | None, typer.Argument(metavar="[SWEEP.yaml]", help="A sweep file. Flags replace its top-level settings.")
    ] = None,
    checkpoint: Checkpoints = None,
    task: Annotated[
        list[str] | None,
        Option(
            "--task",
            "-t",
            metavar="T[,T]",
            help="Tasks, groups, tags, files of questions, or inspect:NAME. Repeatable.",
        ),
    ] = None,
    model: Model = None,
    tokenizer: Tokenizer = None,
    base: Base = None,
    step_pattern: StepPattern = None,
    tokens_per_step: TokensPerStep = None,
    every: Annotated[int | None, Option(metavar="N", help="Take one checkpoint every N steps.")] = None,
    last: Annotated[int | None, Option(metavar="N", help="Take each model's N newest checkpoints.")] = None,
    steps: Annotated[str | None, Option(metavar="A:B", help="Take the checkpoints from step A to step B.")] = None,
    convert: Annotated[
        str | None, Option(metavar="CMD", help="Convert a distributed checkpoint, by 'CMD {src} {dst}'.")
    ] = None,
    watch: Annotated[bool, Option("--watch", help="Go on evaluating checkpoints as they are written.")] = False,
    idle_exit: Annotated[
        str | None, Option(metavar="TIME", help="End the watch when idle for this long: 90s, 2h.")
    ] = None,
    stage: Annotated[
        Path | None, Option(metavar="DIR", help="Hard-link or copy checkpoints here until they are done.")
    ] = None,
    engine: Engine = None,
    engine_arg: EngineArgs = None,
    trust_remote_code: Trust = False,
    limit: Annotated[float | None, Option(metavar="N", help="Use each task's first N samples, or a fraction.")] = None,
    fewshot: Annotated[int | None, Option(metavar="N", help="Solved examples per prompt. Default: the task's.")] = None,
    chat: Annotated[
        bool | None, Option("--chat/--no-chat", help="Apply the chat template.", show_default=False)
    ] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="An instruction before every prompt.")] = None,
    gen: Gen = None,
    repeats: Annotated[int | None, Option(metavar="N", help="Sample N answers to each question.")] = None,
    think: Think = None,
    think_end: Annotated[
        str | None, Option(metavar="TEXT", help="What ends the reasoning. Default: the checkpoint's mark.")
    ] = None,
    think_start: Annotated[str | None, Option(metavar="TEXT", help="What begins the reasoning.")] = None,
    lengths: Annotated[str | None, Option(metavar="L,L", help="RULER's lengths: 4k,8192. Default: 4k.")] = None,
    column: Annotated[
        list[str] | None,
        Option(metavar="ROLE=NAME", help="A file's question, answer, choices, context or baseline column. Repeatable."),
    ] = None,
    answers: Annotated[
        str | None, Option(metavar="HOW", help="How a file gives the right choice: text, letter, from0 or from1.")
    ] = None,
    encoding: Annotated[str | None, Option(metavar="NAME", help="A file's encoding, if it is not found.")] = None,
    judge: Annotated[
        str | None, Option(metavar="X", help="The checkpoint, or the server's label, that judges the answers.")
    ] = None,
    judge_engine: Annotated[str | None, Option(metavar="NAME", help="The judge's engine. Default: auto.")] = None,
    judge_engine_arg: Annotated[
        list[str] | None, Option(metavar="K=V", help="A setting of the judge's engine: url=... Repeatable.")
    ] = None,
    judge_gen: Annotated[
        list[str] | None, Option(metavar="K=V", help="A generation setting of the judge. Repeatable.")
    ] = None,
    judging: Annotated[
        str | None, Option(metavar="HOW", help="grade, rate or compare a file's answers; or labels, to test a judge.")
    ] = None,
    rubric: Annotated[
        str | None, Option(metavar="TEXT|FILE", help="What makes an answer good, in place of the default.")
    ] = None,
    baseline: Annotated[
        str | None, Option(metavar="X", help="A checkpoint, or a file of answers, for the judge to compare with.")
    ] = None,
    references: Annotated[str | None, Option(metavar="FILE", help="A file of right answers to the questions.")] = None,
    history: Annotated[
        str | None, Option(metavar="WHOSE", help="A conversation's earlier answers: the model's own, or the file's.")
    ] = None,
    task_arg: Annotated[
        list[str] | None, Option("--task-arg", "-T", metavar="K=V", help="An Inspect task's argument. Repeatable.")
    ] = None,
    allow_code_execution: Annotated[
        bool, Option("--allow-code-execution", help="Run the programs that the model writes.")
    ] = False,
    seed: Annotated[int | None, Option(metavar="N", help="The seed of sampled answers. Default: 1234.")] = None,
    truncate: Annotated[
        str | None, Option(metavar="left", help="Cut prompts that are too long, as lm-eval does.")
    ] = None,
    workers: Annotated[int | None, Option(metavar="N", help="Default: one per GPU, or one on a CPU.")] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Join this Ray cluster: HOST:PORT, or auto.")] = None,
    no_swap: Annotated[bool, Option("--no-swap", help="Start a new engine for every checkpoint.")] = False,
    idle_release: Annotated[
        str | None, Option(metavar="TIME", help="When an idle worker gives its GPUs back. Default: 60s.")
    ] = None,
    load_timeout: Annotated[str | None, Option(metavar="TIME", help="How long a load may take. Default: 30m.")] = None,
    stall_timeout: Annotated[
        str | None, Option(metavar="TIME", help="How long an engine may compute nothing. Default: 10m.")
    ] = None,
    score_timeout: Annotated[
        str | None, Option(metavar="TIME", help="How long a task's scorer may take. Default: 30m.")
    ] = None,
    tag: TagOption = None,
    log_to: Annotated[
        list[str] | None,
        Option(metavar="TRACKER", help="Send scores to tensorboard:DIR, wandb:PROJECT or mlflow:URI. Repeatable."),
    ] = None,
    log_metric: Annotated[
        list[str] | None, Option(metavar="M[,M]", help="Also send answer_bpb, answer_prob or answer_margin.")
    ] = None,
    data_dir: Annotated[Path | None, Option(metavar="DIR", help="A local mirror of datasets.")] = None,
    include_path: IncludePathOption = None,
) -> "Sweep":
    from evalsweep.orchestrator.sweep.spec import Sweep
    from evalsweep.orchestrator.sweep.sweep_file import parse_pairs

    flags: dict[str, Any] = {
        "checkpoints": checkpoint or None,
        "tasks": task or None,
        "model": model,
        "tokenizer": tokenizer,
        "base": base,
        "step_pattern": step_pattern,
        "tokens_per_step": tokens_per_step,
        "every": every,
        "last": last,
        "steps": steps,
        "convert": convert,
        "watch": watch or None,
        "idle_exit": idle_exit,
        "stage": stage,
        "engine": engine,
        "engine_args": parse_pairs("--engine-arg", engine_arg or ()) or None,
        "trust_remote_code": trust_remote_code or None,
        "limit": limit,
        "fewshot": fewshot,
        "chat": chat,
        "system": system,
        "gen": parse_pairs("--gen", gen or ()) or None,
        "repeats": repeats,
        "think": think,
        "think_end": think_end,
        "think_start": think_start,
        "lengths": lengths,
        "columns": parse_pairs("--column", column or (), as_text=True) or None,
        "answers": answers,
        "encoding": encoding,
        "judge": judge,
        "judge_engine": judge_engine,
        "judge_engine_args": parse_pairs("--judge-engine-arg", judge_engine_arg or ()) or None,
        "judge_gen": parse_pairs("--judge-gen", judge_gen or ()) or None,
        "judging": judging,
        "rubric": rubric,
        "baseline": baseline,
        "references": references,
        "history": history,
        "task_args": _task_arguments(task_arg or []) or None,
        "allow_code_execution": allow_code_execution or None,
        "seed": seed,
        "truncate": truncate,
        "workers": workers,
        "ray": ray,
        "swap": False if no_swap else None,
        "idle_release": idle_release,
        "load_timeout": load_timeout,
        "stall_timeout": stall_timeout,
        "score_timeout": score_timeout,
        "tag": split_commas(tag) or None,
        "log_to": log_to or None,
        "log_metric": split_commas(log_metric) or None,
        "data_dir": data_dir,
        "include_path": include_path or None,
    }
    settings = {name: value for name, value in flags.items() if value is not None}
    return Sweep.load(sweep_file, **settings) if sweep_file else Sweep(**settings)


def _task_arguments(pairs: list[str]) -> dict[str, Any]:
    """Reads them as `inspect eval -T` does: a value is YAML, and text with commas is a list."""
    import yaml

    from evalsweep.orchestrator.sweep.sweep_file import parse_pairs

    arguments = {}
    for name, text in parse_pairs("--task-arg", pairs, as_text=True).items():
        try:
            value = plain(yaml.safe_load(text))
        except yaml.YAMLError:
            value = text
        arguments[name] = value.split(",") if isinstance(value, str) and "," in value else value
    return arguments


takes_sweep = takes(_sweep)
