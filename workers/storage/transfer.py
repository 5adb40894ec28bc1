"""Fetches an object into the cache, in ranges side by side, and keeps it only if it is whole and of one version."""

import contextlib
import functools
import hashlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import BinaryIO, TypeVar

from evalsweep.tasks.errors import InputError
from evalsweep.workers.storage import cache, client
from evalsweep.workers.storage.client import Object

T = TypeVar("T")

RANGE_BYTES = 8 << 20
RANGES_AT_ONCE = 8
PAUSES = (1, 4, 15, 40)
"""A call that fails is tried again after each of these, in seconds."""
_MOST_TRANSFERS = 3


def key_of(wanted: Object) -> cache.Key:
    return cache.Key(f"{wanted.address} {wanted.version}", wanted.size, wanted.address.rpartition("/")[2])


def fetch(wanted: Object, cancelled: threading.Event | None = None) -> cache.Entry:
    """Returns the object's copy in the cache, which is hashed as it arrives."""
    return cache.obtain(key_of(wanted), lambda stream: _download(wanted, stream, cancelled or threading.Event()))


def read_start(wanted: Object, length: int) -> bytes:
    """Returns the object's first bytes, or all of them if it has fewer."""
    return b"".join(_ranges(wanted, min(length, wanted.size), threading.Event()))


def check_version(wanted: Object) -> None:
    """Raises `InputError` if the object has been replaced, since what was read of it may then be of two versions."""
    _patiently(lambda: _check_version(wanted), threading.Event())


def _check_version(wanted: Object) -> None:
    now = client.describe(wanted.address)
    if now is None or (now.version, now.size) != (wanted.version, wanted.size):
        raise InputError(
            f"{wanted.address} was {'replaced' if now else 'deleted'} after it was found.",
            "Run again when it has been uploaded, or use --watch.",
        )


def _download(wanted: Object, stream: BinaryIO, cancelled: threading.Event) -> str:
    earlier = set()
    for _ in range(_MOST_TRANSFERS):
        stream.seek(0)
        sha256, md5 = hashlib.sha256(), hashlib.md5(usedforsecurity=False)
        for content in _ranges(wanted, wanted.size, cancelled):
            stream.write(content)
            sha256.update(content)
            if wanted.md5:
                md5.update(content)
        if md5.hexdigest() == wanted.md5:
            return sha256.hexdigest()
        check_version(wanted)
        # The ETag of an encrypted object looks like an MD5 and is none. Two transfers that agree vouch for each other.
        if not wanted.md5 or sha256.hexdigest() in earlier:
            return sha256.hexdigest()
        earlier.add(sha256.hexdigest())
    raise InputError(f"{wanted.address} arrived damaged {_MOST_TRANSFERS} times.", "Check the network, then run again.")


def _ranges(wanted: Object, length: int, cancelled: threading.Event) -> Iterator[bytes]:
    """Yields the content in order, with a bounded part of it on its way."""

    def read(start: int) -> bytes:
        try:
            return client.read(wanted.address, start, min(start + RANGE_BYTES, length))
        except client.Interrupted:
            _check_version(wanted)  # A range beyond the end of a newer version would fail for ever.
            raise

    starts = range(0, length, RANGE_BYTES)
    waiting: deque[AsyncResult[bytes]] = deque()
    # An executor's threads are joined at exit, so a connection that hangs would keep the process from ending.
    with ThreadPool(max(1, min(RANGES_AT_ONCE, len(starts)))) as readers:
        for start in starts:
            waiting.append(readers.apply_async(_patiently, (functools.partial(read, start), cancelled)))
            if len(waiting) == RANGES_AT_ONCE:
                yield waiting.popleft().get()
        while waiting:
            yield waiting.popleft().get()


def _patiently(call: Callable[[], T], cancelled: threading.Event) -> T:
    for pause in PAUSES:
        if cancelled.is_set():
            raise InputError("fetching was interrupted.")
        with contextlib.suppress(client.Interrupted):
            return call()
        cancelled.wait(pause)
    return call()
