"""The `server` engine asks a model that is already being served, behind an OpenAI-compatible API."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from evalsweep.tasks.errors import InputError
from evalsweep.workers.engines.base import Settings, Sink, check_arguments
from evalsweep.workers.engines.remote import RemoteEngine
from evalsweep.workers.engines.servers.served import KOBOLD, LLAMA, TOLERANCE, Address

_NUMBERS = ("timeout", "patience", "tolerance")
_NEUTRAL = ("url", "model", "api_key_env", "max_num_seqs", *_NUMBERS)
_USUAL_SLOTS = 16


class Server(RemoteEngine):
    neutral = frozenset(_NEUTRAL)
    loads = ("folder", "gguf", "irpa", "label")
    has_deadlines = True

    @classmethod
    def check(cls, arguments: Mapping[str, Any]) -> None:
        if arguments.keys() & {"api_key", "token"}:
            raise InputError("the API key is not taken as an argument.", "Put it in OPENAI_API_KEY.")
        check_arguments("server", arguments, (*_NEUTRAL, "label"), counts=["max_num_seqs"])
        for name in arguments.keys() & set(_NUMBERS):
            if type(arguments[name]) not in (int, float) or not 0 < arguments[name] < 1e7:
                raise InputError(f"{name} must be a number above 0, not {arguments[name]!r}.")
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", str(arguments.get("api_key_env", "_"))):
            raise InputError(
                "api_key_env is the name of a variable, such as MY_KEY.", "Put the key itself in that variable."
            )
        addresses(arguments)

    @classmethod
    def gpus(cls, arguments: Mapping[str, Any]) -> int:
        return 0

    @classmethod
    def workers(cls, arguments: Mapping[str, Any]) -> int | None:
        return len(addresses(arguments))

    def __init__(self, folder: Path, settings: Settings, sink: Sink) -> None:
        from evalsweep.workers.engines.servers.client import Away, Client
        from evalsweep.workers.engines.servers.probing import dialect

        assert settings.served
        servers = addresses(settings.arguments)
        self._settings = settings
        self._client = Client(servers[settings.worker % len(servers)])
        served = self._served = settings.served
        slots = settings.arguments.get("max_num_seqs", served.slots or _USUAL_SLOTS)
        # llama.cpp's slots may share one context.
        room = served.window if served.kind == LLAMA and served.window else math.inf
        try:
            self.verify()
        except Away as away:
            raise InputError(f"{away}.", "Start it, and run again to resume.") from None
        self.connect(dialect(self._client, served), folder, settings, sink, min(slots, served.slots or slots), room)
        # By default it clears an idle slot when another begins, and so would compute the prompt again for each token.
        self.scores_alone = served.kind == LLAMA and "max_num_seqs" not in settings.arguments
        if served.version:
            self.versions = {"llama.cpp" if served.kind == LLAMA else "server": served.version}
        if served.kind == KOBOLD:
            sink.notice("unless KoboldCpp was started with --noshift, an answer can depend on the request before.")

    def verify(self) -> None:
        from evalsweep.workers.engines.servers.probing import check_same

        check_same(self._client, self._served, self._settings.arguments.get("tolerance", TOLERANCE))


def addresses(arguments: Mapping[str, Any]) -> list[Address]:
    setting = arguments.get("url") or []
    urls = [str(url).strip() for url in (setting if isinstance(setting, list) else str(setting).split(",")) if url]
    if not urls:
        raise InputError("the server engine needs an address.", "Give it as --engine-arg url=http://HOST:PORT/v1.")
    settings = {name: arguments[name] for name in ("timeout", "patience") if name in arguments}
    key_name = arguments.get("api_key_env", "OPENAI_API_KEY")
    return [Address(url, key_name, **settings) for url in dict.fromkeys(map(_api_of, urls))]


def _api_of(url: str) -> str:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.fragment or " " in url:
            raise ValueError
        if "@" in url and "://" not in url:  # Its password would not be known for one.
            raise ValueError
        _ = parts.hostname.encode("idna"), parts.port  # Each raises if it is malformed.
    except ValueError:
        raise InputError(
            "the url is not that of a server.", "Write it as http://HOST:PORT/v1, with no query."
        ) from None
    path = re.sub(r"(/chat)?/completions$", "", parts.path.rstrip("/"))
    return parts._replace(path=path or "/v1").geturl()
