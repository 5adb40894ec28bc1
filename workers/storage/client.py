"""Lists, reads and writes objects through fsspec, and turns its failures into errors that a user can act on."""

import base64
import contextlib
import functools
import json
import logging
import os
import re
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from evalsweep.tasks.errors import InputError, summarise
from evalsweep.workers.storage import addresses

_CONNECTIONS = 32
_REQUEST_SECONDS = 120
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS, or `gcloud auth application-default login`",
}
_ENDPOINTS = {"s3": "AWS_ENDPOINT_URL", "gs": "STORAGE_EMULATOR_HOST"}

_lent: dict[str, Mapping[str, Any]] = {}
_connecting = threading.Lock()


class Denied(InputError):
    """The credentials do not allow it."""


class Interrupted(InputError):
    """The network or the service has failed, so the same call may yet succeed."""


@dataclass(frozen=True, slots=True)
class Object:
    address: str
    version: str
    """It changes whenever the content does. It is S3's ETag, or Google's generation."""
    size: int
    modified_ns: int = 0
    md5: str | None = None
    """The service gives this as the content's MD5, or gives something that looks like one."""


def use(scheme: str, settings: Mapping[str, Any]) -> None:
    """From now on this process connects with the driver's settings, where it has given any."""
    _lent[scheme] = settings


def list_folder(address: str) -> dict[str, Object | None]:
    """Returns the objects in a folder by their names, with None for a subfolder. An object is listed under ""."""
    with _explained(address, "listed"):
        try:
            entries = _filesystem(address).ls(address, detail=True)
        except FileNotFoundError:
            _check_bucket(address)
            return {}
    listed = {_name_within(address, entry): entry for entry in sorted(entries, key=_is_folder)}
    # Some tools mark a folder with an empty object, whose name ends in a slash.
    return {
        name: None if _is_folder(entry) else _object(address, entry)
        for name, entry in sorted(listed.items())
        if "/" not in name and name not in (".", "..") and (name or not _is_folder(entry))
    }


def list_tree(address: str) -> list[Object]:
    """Returns all objects below a folder."""
    with _explained(address, "listed"):
        entries = _filesystem(address).find(address, detail=True).values()
    return [_object(address, entry) for entry in entries if not _is_folder(entry) and _name_within(address, entry)]


def describe(address: str) -> Object | None:
    """Returns the object as it is now, or None if there is none."""
    with _explained(address, "read"):
        try:
            entry = _filesystem(address).info(address)
        except FileNotFoundError:
            _check_bucket(address)
            return None
    return None if _is_folder(entry) else _object(address, entry)


def read(address: str, start: int, end: int) -> bytes:
    with _explained(address, "fetched"):
        content: bytes = _filesystem(address).cat_file(address, start=start, end=end)
        if len(content) != end - start:
            raise ConnectionError(f"{len(content):,} bytes came in place of {end - start:,}")
    return content


def upload(path: Path, address: str) -> None:
    """Writes the object, which appears whole or not at all."""
    with _explained(address, "written"):
        try:
            _filesystem(address).put_file(str(path), address)
        except FileNotFoundError:
            _check_bucket(address)
            raise


def _is_folder(entry: Mapping[str, Any]) -> bool:
    return bool(entry["type"] == "directory" or entry["name"].endswith("/"))


def _name_within(folder: str, entry: Mapping[str, Any]) -> str:
    return str(entry["name"]).removeprefix(folder.partition("://")[2]).strip("/")


def _object(near: str, entry: Mapping[str, Any]) -> Object:
    modified = entry.get("LastModified") or entry.get("mtime")
    # A listing gives milliseconds, but a single object's headers do not.
    seconds = int(modified.timestamp()) if isinstance(modified, datetime) else 0
    tag = str(entry.get("ETag") or "").strip('"')
    md5 = base64.b64decode(entry["md5Hash"]).hex() if entry.get("md5Hash") else tag
    address = f"{near.partition('://')[0]}://{entry['name']}"
    version = str(entry.get("generation") or tag or seconds)
    return Object(address, version, entry["size"], seconds * 10**9, md5 if re.fullmatch("[0-9a-f]{32}", md5) else None)


def _check_bucket(address: str) -> None:
    """fsspec raises one error for a missing bucket and for a missing folder, but only a folder is worth waiting for."""
    bucket, _ = addresses.split(address)
    try:
        # The credentials may be for one folder alone.
        with contextlib.suppress(PermissionError):
            _filesystem(address).info(bucket)
    except FileNotFoundError:
        remedy = f"Check its name, and {_ENDPOINTS[bucket.partition(':')[0]]} if you have a server of your own."
        raise InputError(f"the bucket {bucket} does not exist.", remedy) from None
    except OSError as error:
        if not _is_denial(error):
            raise


def _filesystem(address: str) -> Any:
    scheme = address.partition("://")[0]
    variables = sorted(item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_", "STORAGE_")))
    with _connecting:
        return _connect(scheme, json.dumps(_lent.get(scheme, {})), (os.getpid(), *variables))


@functools.lru_cache(maxsize=4)
def _connect(scheme: str, lent: str, _surroundings: object) -> Any:
    """Returns a filesystem, which serves only its own process, and only while the environment stays as it is."""
    try:
        from fsspec.config import conf

        settings = {"use_listings_cache": False, "skip_instance_cache": True, **json.loads(lent)}
        if scheme == "s3":
            from s3fs import S3FileSystem

            # s3fs repeats a call that botocore has given up, and `transfer.py` repeats it again.
            config = {"max_pool_connections": _CONNECTIONS, "retries": {"mode": "standard", "total_max_attempts": 3}}
            config |= conf.get("s3", {}).get("config_kwargs", {}) | settings.get("config_kwargs", {})
            return S3FileSystem(**settings | {"config_kwargs": config})
        # The package's default class also calls a second service, over gRPC.
        from gcsfs.core import GCSFileSystem

        logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It would print a traceback before our error.
        return GCSFileSystem(**{"requests_timeout": _REQUEST_SECONDS} | settings)
    except ImportError:
        extra = addresses.EXTRAS[scheme]
        raise InputError(
            f"{scheme}:// needs {extra}fs, which is not installed.",
            f"Install evalsweep's `{extra}` extra on every node: pip install 'evalsweep[{extra}]'",
        ) from None


@contextlib.contextmanager
def _explained(address: str, verb: str) -> Iterator[None]:
    scheme = address.partition("://")[0]
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        # The library's error is not chained, since a log would show it with whatever it holds.
        cause = f"{address} could not be {verb} ({_without_keys(summarise(error), scheme).rstrip('.')})."
        if type(error).__name__ == "NoCredentialsError":
            remedy = f"Set {_CREDENTIALS[scheme]}. For a public bucket, set FSSPEC_S3_ANON=true."
            raise InputError(f"there are no credentials for {addresses.split(address)[0]}.", remedy) from None
        if _is_denial(error):
            raise Denied(cause, f"Check the credentials, and what they allow: {_CREDENTIALS[scheme]}.") from None
        if re.search("Credential|Profile|Token|SSO", type(error).__name__):
            raise InputError(cause, f"Check the credentials: {_CREDENTIALS[scheme]}.") from None
        if isinstance(error, FileNotFoundError):
            raise InputError(f"{address} no longer exists.", "Keep it until the run has read it.") from None
        raise Interrupted(cause, f"Check the network and {_ENDPOINTS[scheme]}, then run again.") from None


def _is_denial(error: Exception) -> bool:
    """gcsfs has no class of error for this."""
    is_googles = str(error).startswith("Forbidden") or getattr(error, "code", None) == 401
    return isinstance(error, PermissionError) or is_googles


def _without_keys(text: str, scheme: str) -> str:
    """A server may repeat the request's headers in its message."""
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
    keys = [*map(os.environ.get, names), *map(_lent.get(scheme, {}).get, ("key", "secret", "token"))]
    for key in (key.strip() for key in keys if isinstance(key, str) and len(key.strip()) >= 8):
        # The text may have been cut within a long token.
        text = re.sub(rf"{re.escape(key[:12])}[\w+/=-]*", "(secret)", text)
    return text
