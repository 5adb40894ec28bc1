"""Finds out what a server is and what it can do, by trying."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import Sampling
from evalsweep.workers.encoding import Span, as_messages
from evalsweep.workers.engines.servers.client import Client, Rejected
from evalsweep.workers.engines.servers.kobold import Kobold
from evalsweep.workers.engines.servers.llama import Llama
from evalsweep.workers.engines.servers.openai import MALFORMED, Ask, End, OpenAI, Piece
from evalsweep.workers.engines.servers.served import KOBOLD, LLAMA, OTHER, VLLM, Fields, Served, Trace, gap

TEXT = "Tide tables list 24 hours, yet the ferry's cook timed her bread by the gulls. Her second oven, built in"
"""Stored traces are answers to this, so it must not change."""

_CHAT = as_messages([{"role": "user", "content": TEXT}])
_BUDGET = 16
_SOME_IDS = [64, 65, 66, 67]


class _Way(NamedTuple):
    """Describes a way of asking for an answer. The fields are those of `Served`."""

    completes: bool
    fields: Fields
    always_samples: bool = False


_WAYS = (
    _Way(True, "extended"),
    _Way(True, "openai"),
    _Way(True, "basic"),
    _Way(False, "extended"),
    _Way(False, "openai"),
    _Way(False, "reasoning"),
    _Way(False, "basic"),
    _Way(False, "untuned"),
    _Way(False, "untuned", always_samples=True),
)


def dialect(client: Client, served: Served) -> OpenAI:
    return {LLAMA: Llama, KOBOLD: Kobold}.get(served.kind, OpenAI)(client, served)


def probe(client: Client, model: str | None, label: str = "") -> Served:
    """Returns what the server can do. `model` is the served name that the user gave. Without one, the label may be."""
    try:
        served = describe(client, model, label)
        served = _try_generating(client, served) if served.kind in (VLLM, OTHER) else served
        served = Kobold(client, served).with_habits(TEXT) if served.kind == KOBOLD else served
        return _try_scoring(client, served)
    except (Rejected, *MALFORMED) as error:
        raise InputError(
            f"the server at {client.address} cannot be used ({error}).", "Check that the url is that of its OpenAI API."
        ) from None


def describe(client: Client, model: str | None, label: str = "") -> Served:
    """Returns what the server says of itself, without its computing anything."""
    listed = {entry["id"]: entry for entry in client.ask("models").get("data") or ()}
    # KoboldCpp has `/props` too.
    if (about := client.ask("/api/extra/version")).get("result") == KOBOLD:
        name, template = next(iter(listed), ""), client.ask("/props").get("chat_template") or None
        window = int(client.call("/api/extra/true_max_context_length")["value"])
        return Served(KOBOLD, name, {"model": name}, about["version"], window, 1, template, tokenizes=True)
    name = _pick(client, list(listed), model, label)
    entry, props = listed.get(name, {}), client.ask("/props")
    reported = {"model": name} | _subset(entry, "root", "parent") | _subset(entry.get("meta") or {}, "n_params", "size")
    if window := props.get("default_generation_settings", {}).get("n_ctx"):
        template, bos, eos = (props.get(field) or None for field in ("chat_template", "bos_token", "eos_token"))
        served = Served(
            LLAMA, name, reported, props.get("build_info"), window, props["total_slots"], template, bos, eos
        )
        return dataclasses.replace(served, tokenizes=True, takes_ids=True)
    if entry.get("owned_by") == "vllm":
        return Served(VLLM, name, reported, client.ask("/version").get("version"), entry.get("max_model_len"))
    return Served(OTHER, name, reported, window=entry.get("max_model_len"))


def check_same(client: Client, served: Served, tolerance: float) -> None:
    """Refuses a server that answers otherwise than `served`, after a restart or when it is to share the work."""
    now = probe(client, served.model)
    same = (now.kind, now.reported, now.adds_bos) == (served.kind, served.reported, served.adds_bos)
    same &= (now.window or 0) >= (served.window or 0)
    assert served.trace and now.trace
    if not same or (served.trace.is_steady and now.trace.is_steady and not served.trace.matches(now.trace, tolerance)):
        raise InputError(
            f"the server at {client.address} does not answer as the run's first server did.",
            "Serve the same model with the same settings, or run each server apart.",
        )


def _pick(client: Client, names: list[str], model: str | None, label: str) -> str:
    offered = f" It has {', '.join(names[:5])}{', ...' if names[5:] else ''}." if names else ""
    # llama.cpp answers under any name.
    if model and names and model not in names:
        raise InputError(
            f"the server at {client.address} has no model '{model}'.{offered}", "Correct --engine-arg model."
        )
    if model or label in names or not names:
        return model or label
    if names[1:]:
        raise InputError(
            f"the server at {client.address} has several models.{offered}", "Pick one with --engine-arg model=."
        )
    return names[0]


def _subset(entry: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: entry[name] for name in names if entry.get(name)}


def _try_generating(client: Client, served: Served) -> Served:
    faults = []
    for way in _WAYS:
        served = dataclasses.replace(served, **way._asdict())
        try:
            _write(client, served, _sampling(served, 1))
            break
        except (Rejected, *MALFORMED) as fault:
            faults.append(str(fault))
    else:
        raise Rejected(next((fault for fault in reversed(faults) if "HTTP 404" not in fault), faults[0]))
    server = dialect(client, served)
    with contextlib.suppress(Rejected, *MALFORMED):
        tokens = client.ask("/tokenize", {"model": served.model, "prompt": TEXT}).get("tokens")
        served = dataclasses.replace(served, tokenizes=bool(tokens and server.tokenize(TEXT, special=False)))
    with contextlib.suppress(Rejected, *MALFORMED):
        ask = Ask(_SOME_IDS, Sampling(1))
        *_, end = client.retried(lambda: list(server.generate(ask))) if served.completes else [None]
        # One that reads the list as text would count more tokens.
        served = dataclasses.replace(served, takes_ids=isinstance(end, End) and end.prompt_tokens == len(_SOME_IDS))
    with contextlib.suppress(Rejected, *MALFORMED):
        served = _try_chatting(client, served)
    return served


def _try_chatting(client: Client, served: Served) -> Served:
    """Records what shows of the server's hidden template: the length of a prompt, and whether the model reasons."""
    ask = Ask(_CHAT, dataclasses.replace(_sampling(served, 4), think_start="<think>", think_end="</think>"))
    *pieces, end = client.retried(lambda: list(dialect(client, served).generate(ask)))
    assert isinstance(end, End)
    reasons = "".join(piece.text for piece in pieces if isinstance(piece, Piece)).lstrip().startswith("<think>")
    # Tasks tell a model that reasons by this mark in its template.
    template = "(hidden) </think>" if reasons else "(hidden)"
    return dataclasses.replace(
        served, template=template, reported={**served.reported, "chat": [end.prompt_tokens, reasons]}
    )


def _try_scoring(client: Client, served: Served) -> Served:
    server = dialect(client, served)
    if served.takes_ids:
        with contextlib.suppress(Rejected, *MALFORMED):
            first, second = server.trace(TEXT), server.trace(TEXT)
            # Log-probabilities that are taken after greedy sampling are all 0.
            if server.score(Span(_SOME_IDS, 2)).logprobs[0] < 0 and len(set(first)) > 2:
                trace = Trace([round(number, 5) for number in first], round(gap(first, second), 5), None)
                return dataclasses.replace(served, scores=True, trace=trace)
    if served.always_samples:  # Two sampled answers that agree would do so by chance.
        return dataclasses.replace(served, trace=Trace([], 0, None))
    text, again = (_write(client, served, Sampling(_BUDGET)) for _ in range(2))
    return dataclasses.replace(served, trace=Trace([], 0, text if text == again else None))


def _sampling(served: Served, budget: int) -> Sampling:
    """Returns the settings of a short probe. A reasoning model may reject a budget that leaves it no room to begin."""
    return Sampling(_BUDGET if served.fields == "untuned" else budget, temperature=float(served.always_samples))


def _write(client: Client, served: Served, sampling: Sampling) -> str:
    ask = Ask(TEXT if served.completes else _CHAT, sampling)
    pieces = client.retried(lambda: list(dialect(client, served).generate(ask)))
    return "".join(piece.text for piece in pieces if isinstance(piece, Piece))
