"""`evalsweep generate` and `speed`."""

import contextlib
import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from evalsweep.orchestrator.cli import output, sweep_flags
from evalsweep.orchestrator.cli.options import Format, FormatOption, StoreOption, TagOption, split_commas, takes
from evalsweep.orchestrator.cli.output import Row, Sheet
from evalsweep.orchestrator.store import new_log, store_folder
from evalsweep.orchestrator.text import labelled, listed, printable
from evalsweep.tasks.errors import InputError

if TYPE_CHECKING:
    from evalsweep.orchestrator.plan.selection import Candidate
    from evalsweep.orchestrator.single.calls import Reply

_MOST_BYTES = 64 << 20
_PromptFile = Annotated[Path | None, Option(metavar="FILE", help="Take the prompt from this file.")]


def named_checkpoints(
    checkpoint: sweep_flags.Checkpoints = None,
    model: sweep_flags.Model = None,
    tokenizer: sweep_flags.Tokenizer = None,
    base: sweep_flags.Base = None,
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
    rest = {"engine_args": parse_pairs("--engine-arg", engine_arg or ()), "trust_remote_code": trust_remote_code}
    entries = [Entry(checkpoint_entry(path=path, **settings, **rest)) for path in checkpoint]
    found = distinct(
        [own for entry in entries for own in sorted(entry.find([]), key=lambda own: own.checkpoint.place())]
    )
    if found[1:] and entries[0].spec.engine == "server":
        raise InputError("a server has one checkpoint at a time, and -c names several.", "Name the one that it serves.")
    return found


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
    from evalsweep.orchestrator.single.process import Trial, passing_store
    from evalsweep.orchestrator.store.database import Database
    from evalsweep.orchestrator.sweep.sweep_file import parse_pairs
    from evalsweep.tasks.options import resolve_sampling
    from evalsweep.tasks.requests import Request

    if (text := _prompt(prompt, prompt_file)) is None:
        raise InputError("no prompt is given.", "Give one with --prompt or --prompt-file.")
    if candidates[1:]:
        raise InputError(f"-c names {listed([own.checkpoint.label for own in candidates])}.", "Name one checkpoint.")
    sampling = resolve_sampling(
        {}, parse_pairs("--gen", gen or ()) | ({"max_gen_toks": max_tokens} if max_tokens else {})
    )
    before = [{"role": "system", "content": system}] if system else []
    messages = before if chat or think is not None else None
    text = text if messages is not None else (system or "") + text
    asked = Request("generate_until", text, sampling=sampling, seed=seed if sampling.temperature else None)
    with contextlib.ExitStack() as resources:
        # A store remembers what was read of the checkpoint, but a look at an answer should leave none behind.
        if Database.exists(folder := store_folder(store)):
            database, log = resources.enter_context(contextlib.closing(Database(folder, create=True))), new_log(folder)
        else:
            database, log = resources.enter_context(passing_store())
        trial = resources.enter_context(contextlib.closing(Trial(candidates[0], database, log, output.print_notice)))
        request, ids = trial.render(asked, messages, think)
        if request.sampling and request.sampling != sampling:
            output.print_notice(
                f"the window of {trial.window:,} leaves room for {request.sampling.max_tokens:,} tokens of answer."
            )
        trial.load(len(ids) + sampling.max_tokens)
        shown = ""
        for reply in trial.stream(request):
            if not as_json and reply.text.startswith(shown):
                _show(reply.text[len(shown) :])
                shown = reply.text
    is_exact = trial.job.limits.counts and len(ids) == reply.prompt_tokens
    found = _outcome(reply) | {"engine": trial.job.engine.name, "prompt": request.prompt}
    found |= {"prompt_ids": ids if is_exact else None, "ids": reply.ids or None} if show_tokens else {}
    if as_json:
        return print(json.dumps(found))
    _show("\n" if shown == reply.text else f"\n\nThe server began again:\n{reply.text}\n")
    return print(*_summary(found), sep="\n", file=sys.stderr)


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
    from evalsweep.orchestrator.single.speed import Load, Meter
    from evalsweep.orchestrator.store.database import Database

    sizes = [re.fullmatch(r"([1-9]\d{0,6}) ?\+ ?(\d{1,6})", own) for own in split_commas(size)]
    if not all(own and int(own[1]) >= 16 and int(own[2]) >= 2 for own in sizes):
        raise InputError(
            "--size takes a prompt of 16 tokens or more, and an answer of 2 or more.", "Write it as 512+64."
        )
    loads = [Load(int(own[1]), int(own[2])) for own in sizes if own]
    loads += [] if (text := _prompt(prompt, prompt_file)) is None else [Load(text, max_tokens)]
    rows: list[Row] = []
    with (
        contextlib.closing(Database(store_folder(store), create=True)) as database,
        contextlib.closing(Meter(database, hardware, split_commas(tag), output.print_notice)) as meter,
    ):
        for candidate in candidates:
            try:
                rows += meter.time(candidate, loads, runs, lambda text: print(printable(text), file=sys.stderr))
            except InputError as error:
                meter.problems.append(str(error))
                print(labelled("error", str(error)), file=sys.stderr)
    output.print_rows(form, rows, _timings)
    if rows and form in (Format.table, Format.md):
        machines = " and ".join(dict.fromkeys(row["hardware"] for row in rows))
        print(printable(f"Medians of {runs}, with the lowest and the highest, on {machines}."), file=sys.stderr)
    raise typer.Exit(0 if not meter.problems else 1 if rows else 2)


def _prompt(text: str | None, file: Path | None) -> str | None:
    from evalsweep.tasks.text_files import read_text

    if text is not None and file:
        raise InputError("there are two prompts.", "Give either --prompt or --prompt-file.")
    return read_text(file, _MOST_BYTES, None, None) if file else text


def _show(text: str) -> None:
    print("".join(own if own in "\n\t" else printable(own) for own in text), end="", flush=True)


def _outcome(reply: "Reply") -> dict[str, Any]:
    found: Row = {"text": reply.text, "finish_reason": reply.finish_reason, "prompt_tokens": reply.prompt_tokens}
    found |= {"generated_tokens": reply.tokens, "first_token_s": reply.first_token_seconds}
    return found | {"prompt_per_s": reply.prompt_rate, "generated_per_s": reply.rate}


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _summary(found: Row) -> list[str]:
    def part(kind: str) -> str:
        rate = found[f"{kind}_per_s"]
        return f"{found[f'{kind}_tokens']:,} {kind} tokens{f' at {_short(rate)}/s' if rate else ''}"

    first = f", the first after {_short(found['first_token_s'])} s" if found["first_token_s"] else ""
    why = "its budget ran out (length)" if found["finish_reason"] == "length" else "an end token or stop string (stop)"
    names = {"prompt_ids": "prompt ids", "ids": "answer ids"}
    ids = [f"{shown}: {found[name] or 'not given by the server'}" for name, shown in names.items() if name in found]
    return [f"{found['engine']}: {part('prompt')}; {part('generated')}{first}.", f"ended by: {why}.", *ids]


def _timings(rows: list[Row]) -> Sheet:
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
    return Sheet(cells, "checkpoint", right=list(figures))
