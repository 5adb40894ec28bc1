"""Defines `evalsweep generate` and `speed`."""

import contextlib
import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from evalsweep.orchestrator.cli import output, sweep_flags
from evalsweep.orchestrator.cli.options import (
    Format,
    FormatOption,
    StoreOption,
    TagOption,
    is_store_named,
    on_disk,
    split_commas,
    takes,
)
from evalsweep.orchestrator.cli.output import Row, Table
from evalsweep.orchestrator.store import new_log, store_folder
from evalsweep.orchestrator.text import listed, printable
from evalsweep.tasks.errors import InputError

if TYPE_CHECKING:
    from evalsweep.orchestrator.plan.selection import Candidate
    from evalsweep.orchestrator.single.calls import Reply

_MOST_BYTES = 64 << 20
_PromptFile = Annotated[Path | None, Option(metavar="FILE", help="Take the prompt from this file.", callback=on_disk)]


def named_checkpoints(
    checkpoint: sweep_flags.Checkpoints = None,
    model: sweep_flags.Model = None,
    tokenizer: sweep_flags.Tokenizer = None,
    base: sweep_flags.Base = None,
    step_pattern: sweep_flags.StepPattern = None,
    engine: sweep_flags.Engine = None,
    engine_arg: sweep_flags.EngineArgs = None,
    trust_remote_code: sweep_flags.Trust = False,
) -> list["Candidate"]:
    from evalsweep.orchestrator.plan.selection import Entry, distinct
    from evalsweep.orchestrator.sweep.spec import checkpoint_entry
    from evalsweep.orchestrator.sweep.sweep_file import parse_pairs

    if not checkpoint:
        raise InputError("no checkpoint is given.", "Name one with -c.")
    settings = {"model": model, "tokenizer": tokenizer, "base": base, "engine": engine or "auto"}
    settings["step_pattern"] = step_pattern
    rest = {"engine_args": parse_pairs("--engine-arg", engine_arg or ()), "trust_remote_code": trust_remote_code}
    entries = [Entry(checkpoint_entry(path=path, **settings, **rest)) for path in checkpoint]
    notices: list[str] = []
    listings = [
        sorted(entry.find([], set(), notices.append), key=lambda found: found.checkpoint.place()) for entry in entries
    ]
    output.print_notices(notices)
    candidates = distinct([candidate for listing in listings for candidate in listing])
    if candidates[1:] and entries[0].spec.engine == "server":
        raise InputError("a server has one checkpoint at a time, and -c names several.", "Name the one that it serves.")
    return candidates


@takes(named_checkpoints, without=["model"])
def generate(
    candidates: list["Candidate"],
    prompt: Annotated[str | None, Option("--prompt", "-p", metavar="TEXT", help="What the model continues.")] = None,
    prompt_file: _PromptFile = None,
    chat: Annotated[bool, Option("--chat", help="Apply the chat template.")] = False,
    system: Annotated[str | None, Option(metavar="TEXT", help="An instruction before the prompt.")] = None,
    think: sweep_flags.Think = None,
    max_tokens: Annotated[int | None, Option(min=1, metavar="N", help="The answer's budget. Default: 256.")] = None,
    gen: sweep_flags.Gen = None,
    seed: Annotated[int, Option(metavar="N", help="The seed of a sampled answer.")] = 1234,
    show_tokens: Annotated[bool, Option("--show-tokens", help="Also show the token ids.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the answer and its counts as JSON, at its end.")] = False,
    store: StoreOption = None,
) -> None:
    """Stream one answer of one checkpoint, with its token counts and rates. No result is stored."""
    from evalsweep.orchestrator.single.process import EngineProcess, temporary_store
    from evalsweep.orchestrator.store.database import Database
    from evalsweep.orchestrator.sweep.sweep_file import parse_pairs
    from evalsweep.tasks.options import resolve_sampling
    from evalsweep.tasks.requests import Request

    if (text := _prompt(prompt, prompt_file)) is None:
        raise InputError("no prompt is given.", "Give one with --prompt or --prompt-file.")
    if candidates[1:]:
        labels = [candidate.checkpoint.label for candidate in candidates]
        raise InputError(f"-c names {listed(labels)}.", "Name one checkpoint.")
    budget = {"max_gen_toks": max_tokens} if max_tokens else {}
    sampling = resolve_sampling({}, parse_pairs("--gen", gen or ()) | budget)
    messages = None
    if chat or think is not None:
        messages = [{"role": "system", "content": system}] if system else []
    else:
        text = (system or "") + text
    unfitted = Request("generate_until", text, sampling=sampling, seed=seed if sampling.temperature else None)
    with contextlib.ExitStack() as resources:
        # A store remembers what was read of the checkpoint, but a look at an answer should leave none behind.
        if Database.exists(folder := store_folder(store)):
            database = resources.enter_context(contextlib.closing(Database(folder, create=True)))
            log = new_log(folder)
        else:
            if is_store_named(store):
                output.report_missing_store(store)
            database, log = resources.enter_context(temporary_store())
        process = resources.enter_context(
            contextlib.closing(EngineProcess(candidates[0], database, log, output.print_notice))
        )
        request, ids = process.render(unfitted, messages, think)
        if request.sampling and request.sampling != sampling:
            output.print_notice(
                f"the window of {process.window:,} leaves room for {request.sampling.max_tokens:,} tokens of answer."
            )
        process.load(len(ids) + sampling.max_tokens)
        shown = ""
        for reply in process.stream(request):
            if not as_json and reply.text.startswith(shown):
                _show(reply.text[len(shown) :])
                shown = reply.text
    is_exact = process.job.limits.counts and len(ids) == reply.prompt_tokens
    outcome = _outcome(reply) | {"engine": process.job.engine.name, "prompt": request.prompt}
    if show_tokens:
        outcome |= {"prompt_ids": ids if is_exact else None, "ids": reply.ids or None}
    if as_json:
        return print(json.dumps(outcome))
    _show("\n" if shown == reply.text else f"\n\nThe server began again:\n{reply.text}\n")
    return print(*_summary(outcome), sep="\n", file=sys.stderr)


@takes(named_checkpoints)
def speed(
    candidates: list["Candidate"],
    size: Annotated[
        list[str] | None, Option(metavar="P+A", help="A prompt's and an answer's tokens. Default: 38+128,1650+32.")
    ] = None,
    prompt: Annotated[str | None, Option("--prompt", "-p", metavar="TEXT", help="Time this prompt.")] = None,
    prompt_file: _PromptFile = None,
    max_tokens: Annotated[int, Option(min=2, metavar="N", help="The answer's tokens, for your own prompt.")] = 128,
    runs: Annotated[int, Option(min=1, metavar="N", help="How often to time each, after one warm-up.")] = 5,
    hardware: Annotated[str | None, Option(metavar="TEXT", help="What it runs on. Default: this machine.")] = None,
    tag: TagOption = None,
    form: FormatOption = Format.table,
    store: StoreOption = None,
) -> None:
    """Time prompts and answers, one at a time, cold and cached. The figures are stored beside the scores."""
    from evalsweep.orchestrator.plan.selection import renamed
    from evalsweep.orchestrator.single.speed import SpeedCase, SpeedRun
    from evalsweep.orchestrator.store import renames
    from evalsweep.orchestrator.store.database import Database

    cases = [SpeedCase(*_parse_size(text)) for text in split_commas(size)]
    if (text := _prompt(prompt, prompt_file)) is not None:
        cases.append(SpeedCase(text, max_tokens))
    rows: list[Row] = []
    with (
        contextlib.closing(Database(store_folder(store), create=True)) as database,
        contextlib.closing(SpeedRun(database, hardware, split_commas(tag), output.print_notice)) as speed_run,
    ):
        for candidate in candidates:
            named = candidate._replace(checkpoint=renamed(candidate.checkpoint, renames.read(database.folder)))
            try:
                rows += speed_run.time(named, cases, runs, output.print_line)
            except InputError as error:
                speed_run.problems.append(error)
                output.print_error(error)
    output.print_rows(form, rows, _timings)
    if rows and form.is_for_people:
        machines = " and ".join(dict.fromkeys(row["hardware"] for row in rows))
        output.print_line(f"Medians of {runs}, with the lowest and the highest, on {machines}.")
    if speed_run.problems:
        raise typer.Exit(1 if rows else 2)


def _parse_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d{0,6}) ?\+ ?(\d{1,6})", text)
    if not match or int(match[1]) < 16 or int(match[2]) < 2:
        cause = "--size takes a prompt of 16 tokens or more, and an answer of 2 or more."
        raise InputError(cause, "Write it as 512+64.")
    return int(match[1]), int(match[2])


def _prompt(text: str | None, file: Path | None) -> str | None:
    from evalsweep.tasks.text_files import read_text

    if text is not None and file:
        raise InputError("there are two prompts.", "Give either --prompt or --prompt-file.")
    return read_text(file, _MOST_BYTES) if file else text


def _show(text: str) -> None:
    print("".join(char if char in "\n\t" else printable(char) for char in text), end="", flush=True)


def _outcome(reply: "Reply") -> dict[str, Any]:
    outcome: Row = {"text": reply.text, "finish_reason": reply.finish_reason, "prompt_tokens": reply.prompt_tokens}
    outcome |= {"generated_tokens": reply.tokens, "first_token_s": reply.first_token_seconds}
    return outcome | {"prompt_per_s": reply.prompt_rate, "generated_per_s": reply.rate}


def _short(value: float) -> str:
    if value >= 100:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _summary(outcome: Row) -> list[str]:
    def part(kind: str) -> str:
        rate = outcome[f"{kind}_per_s"]
        return f"{outcome[f'{kind}_tokens']:,} {kind} tokens{f' at {_short(rate)}/s' if rate else ''}"

    first = f", the first after {_short(outcome['first_token_s'])} s" if outcome["first_token_s"] else ""
    why = (
        "its budget ran out (length)" if outcome["finish_reason"] == "length" else "an end token or stop string (stop)"
    )
    names = {"prompt_ids": "prompt ids", "ids": "answer ids"}
    ids = [f"{shown}: {outcome[name] or 'not given by the server'}" for name, shown in names.items() if name in outcome]
    return [f"{outcome['engine']}: {part('prompt')}; {part('generated')}{first}.", f"ended by: {why}.", *ids]


def _timings(rows: list[Row]) -> Table:
    def cell(row: Row, name: str) -> str:
        if row[name] is None:
            return "n/a"
        return f"{_short(row[name])} ({_short(row[f'{name}_low'])}-{_short(row[f'{name}_high'])})"

    def heading(row: Row) -> str:
        sizes = f"{row['prompt_tokens']:,} + {row['generated_tokens']:,} tokens"
        same = "identical" if row["identical"] else "differ"
        return f"{row['name']} on {row['engine']}, {sizes}: repeated answers {same}"

    figures = {"prompt tokens/s": "prompt_per_s", "generated/s": "generated_per_s", "first token, s": "first_token_s"}
    cells = [
        {"checkpoint": heading(row), "prompt": row["state"]}
        | {title: cell(row, name) for title, name in figures.items()}
        for row in rows
    ]
    return Table(cells, "checkpoint", right=list(figures))
