"""Calls one server, with time-outs, and again with back-off while it is busy or away."""

import contextlib
import email.utils
import ipaddress
import itertools
import json
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import httpx

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.requests import well_formed
from evalsweep.workers.engines.servers.served import Address

T = TypeVar("T")

_MOST_FAULTS = 4
_LONGEST_RETRY_AFTER = 3600


class Rejected(Exception):
    """The server will not answer this request, though it may answer others."""


class NotText(Rejected):
    """llama.cpp has written bytes that are no UTF-8, and will not send them."""


class Away(ConnectionError):
    """The server has answered nothing for too long."""


class _Transient(Exception):
    """Waiting may mend this fault. Without a status, the connection failed."""

    def __init__(self, reason: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.status, self.retry_after = status, retry_after


def broken_off() -> Exception:
    return _Transient("its reply broke off")


class Client:
    """Any number of threads may share one."""

    def __init__(
        self,
        address: Address,
        key: str | None = None,
        check: Callable[[], None] = lambda: None,
        longest_pause: float = 15,
    ) -> None:
        """`check` is called before each retry, and raises if there is no hope."""
        self.address = address
        self.outages = 0
        """It grows whenever the server may have been restarted."""
        self.replies = 0
        self._key = key or os.environ.get(address.key_name, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{address.key_name} holds characters that no API key has.", "Set it again.")
        self._check = check
        self._longest_pause = longest_pause
        self._not_before = 0.0
        self._closed = threading.Event()
        self._sessions: dict[int, httpx.Client] = {}

    def call(self, path: str, body: Any = None) -> Any:
        """Returns a reply's JSON. A path with a leading slash starts at the server's root, any other at its API."""
        return self.retried(lambda: next(self.events(path, body), None))

    def ask(self, path: str, body: Any = None) -> Any:
        """Calls a path that the server may not have, and then returns an empty mapping."""

        def attempt() -> Any:
            try:
                return next(self.events(path, body), None)
            except _Transient as fault:
                if fault.status in (None, 429, 503):
                    raise
            except (Rejected, InputError):
                pass
            return None

        return reply if isinstance(reply := self.retried(attempt), dict) else {}

    def knock(self) -> None:
        """Raises at once if nothing listens, which at the start is likelier a wrong address than a restart."""
        try:
            list(self.events("models", None))
        except _Transient as fault:
            if fault.status in (None, 408):
                raise self._away(fault) from None
        except (Rejected, InputError):
            pass

    def events(self, path: str, body: Any) -> Iterator[Any]:
        """Yields the reply's JSON, or that of each event of a stream. Use it within `retried`."""
        url = f"{self.address.url.removesuffix('/v1')}{path}" if path[0] == "/" else f"{self.address.url}/{path}"
        # httpx's own encoding fails on half of a surrogate pair.
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        try:
            with self._session().stream(method, url, content=content) as reply:
                if reply.status_code != 200:
                    raise self._fault(reply.status_code, reply.read(), reply.headers.get("retry-after"))
                is_stream = reply.headers.get("content-type", "").startswith("text/event-stream")
                if is_stream:  # A surrogate pair may be split between two events, so the worker mends the whole answer.
                    yield from map(self._parse, _data(reply))
                else:
                    yield json.loads(well_formed(json.dumps(self._parse(reply.read()), ensure_ascii=False)))
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            raise _Transient(f"no reply within the timeout of {self.address.timeout:g} s", 408) from None
        except httpx.RequestError as error:
            raise _Transient(self._redacted(str(error)) or type(error).__name__) from None

    def retried(self, attempt: Callable[[], T]) -> T:
        faults, deadline = 0, None
        for tries in itertools.count():
            if self._closed.wait(max(0, self._not_before - time.monotonic())):
                break
            try:
                return attempt()
            except _Transient as fault:
                self._check()
                now = time.monotonic()
                self.outages += fault.status in (None, 502, 503, 504)
                if fault.status in (None, 429, 502, 503):
                    if now >= (deadline := deadline or now + self.address.patience):
                        raise self._away(fault) from None
                elif (faults := faults + 1) == _MOST_FAULTS:
                    raise Rejected(str(fault)) from None
                # A limit on the rate holds for all threads.
                self._not_before = max(self._not_before, now + fault.retry_after)
                self._closed.wait(min(self._longest_pause, 0.25 * 2 ** min(tries, 10)) * random.uniform(0.5, 1))
        raise Away("the engine was closed")

    def close(self) -> None:
        self._closed.set()
        if session := self._sessions.get(os.getpid()):
            session.close()

    def _away(self, fault: Exception) -> Away:
        return Away(f"the server at {self.address} does not answer ({fault})")

    def _session(self) -> httpx.Client:
        """Returns this process's connections, since a forked one must not use its parent's."""
        if os.getpid() not in self._sessions:
            headers = {"content-type": "application/json"}
            headers |= {"authorization": f"Bearer {self._key}"} if self._key else {}
            timeout = httpx.Timeout(self.address.timeout, connect=min(10, self.address.timeout), pool=None)
            limits = httpx.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=2)
            session = httpx.Client(headers=headers, timeout=timeout, limits=limits, trust_env=not is_here(self.address))
            self._sessions.setdefault(os.getpid(), session)
        return self._sessions[os.getpid()]

    def _parse(self, content: bytes) -> Any:
        self.replies += 1
        try:
            reply = json.loads(content.decode(errors="replace"))
        except ValueError:
            raise Rejected(f"the server's reply is not JSON: {self._redacted(repr(content[:400]))[:80]}") from None
        if isinstance(reply, dict) and (error := reply.get("error")):
            status = error.get("code") if isinstance(error, dict) else None
            raise self._fault(status if type(status) is int else 500, content, None)
        return reply

    def _fault(self, status: int, content: bytes, retry_after: str | None) -> Exception:
        reason = f"HTTP {status}: {self._redacted(_message(content))[:200]}".rstrip(":. ")
        if status in (401, 403):
            remedy = f"{'Correct' if self._key else 'Put'} the API key in {self.address.key_name}."
            return InputError(f"the server at {self.address} refuses access ({reason}).", remedy)
        if "Failed to parse input at pos" in reason:
            return NotText("llama.cpp wrote bytes that are no text, and gives no answer then")
        if status in (408, 429) or (status >= 500 and status != 501):
            return _Transient(reason, status, _seconds(retry_after))
        return Rejected(reason)

    def _redacted(self, text: str) -> str:
        """Returns the text on one line and without the API key, which some servers quote."""
        return well_formed(" ".join((text.replace(self._key, "(secret)") if self._key else text).split()))


def is_here(address: Address) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(address.host).is_loopback
    return address.host == "localhost"


def _data(reply: httpx.Response) -> Iterator[bytes]:
    """Yields each event's data. `iter_lines` would also split at the Unicode line separators in a model's text."""
    rest = b""
    for chunk in reply.iter_bytes():
        *lines, rest = (rest + chunk).split(b"\n")
        events = (line.removeprefix(b"data:").strip() for line in lines if line.startswith(b"data:"))
        yield from (data for data in events if data not in (b"", b"[DONE]"))


def _message(content: bytes) -> str:
    message: Any = content.decode(errors="replace")
    with contextlib.suppress(ValueError):
        message = json.loads(message)
    for name in ("error", "detail", "message", "msg"):
        message = message.get(name, message) if isinstance(message, dict) else message
    return str(message)


def _seconds(retry_after: str | None) -> float:
    """Reads the header, which is a number of seconds or a date."""
    try:
        seconds = float(retry_after or 0)
    except ValueError:
        date = email.utils.parsedate_tz(retry_after)
        seconds = email.utils.mktime_tz(date) - time.time() if date else 0
    return min(seconds, _LONGEST_RETRY_AFTER) if seconds > 0 else 0
