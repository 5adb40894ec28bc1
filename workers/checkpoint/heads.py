"""Stands in for a remote file of weights with its header alone, so that a driver can check it without fetching it.

The stand-in is a sparse file of the full size, which the formats' own libraries read as they would the file.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import BinaryIO

from evalsweep.tasks.errors import InputError, summarise
from evalsweep.workers.checkpoint.files import File, cache_keys
from evalsweep.workers.storage import cache, transfer

GGUF_BYTES = 32 << 20
"""A GGUF file does not say how long its header is. Most of it is the vocabulary, which takes a few megabytes."""

_FIRST_BYTES = 1 << 16
_LONGEST_HEADER = 100_000_000
"""safetensors refuses a longer one."""
_READERS = 8


@contextmanager
def readable(files: Sequence[File]) -> Iterator[list[Path]]:
    """Gives a path from which each file's header can be read. An `InputError` about one gets the file's own name."""
    if not any(file.object or (file.repo and _is_gguf(file)) for file in files):
        yield [file.locate() for file in files]
        return
    with cache.holding([*(_key(file) for file in files if file.repo), *cache_keys(files)]):
        with ThreadPool(_READERS) as readers:
            paths = readers.map(_locate, files, chunksize=1)
        try:
            yield paths
        except InputError as error:
            cause = error.cause
            for file, path in zip(files, paths, strict=True):
                cause = cause.replace(str(path), file.shown)
            raise InputError(cause, error.remedy) from None


def _key(file: File) -> cache.Key:
    size = GGUF_BYTES if _is_gguf(file) else _FIRST_BYTES
    return cache.Key(f"head of {file.id}", size, Path(file.path).name)


def _is_gguf(file: File) -> bool:
    return file.path.lower().endswith(".gguf")


def _locate(file: File) -> Path:
    if file.is_here() or not (_is_gguf(file) or (file.object and file.path.endswith(".safetensors"))):
        return file.locate()
    return cache.obtain(_key(file), lambda stream: _write(file, stream)).path


def _write(file: File, stream: BinaryIO) -> str:
    if file.object:
        size, head = file.object.size, transfer.read_start(file.object, _key(file).size)
        if not _is_gguf(file) and len(head) < (end := 8 + int.from_bytes(head[:8], "little")) <= _LONGEST_HEADER:
            head = transfer.read_start(file.object, end)
        transfer.check_version(file.object)
    else:
        size, head = _start_on_hub(file)
    stream.write(head)
    stream.truncate(size)
    return ""


def _start_on_hub(file: File) -> tuple[int, bytes]:
    """Returns the file's size, and its first bytes."""
    from huggingface_hub import get_hf_file_metadata, get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    assert file.repo
    url = hf_hub_url(file.repo, file.path, revision=file.commit)
    try:
        size = get_hf_file_metadata(url).size or 0
        headers = build_hf_headers() | {"Range": f"bytes=0-{GGUF_BYTES - 1}"}
        head = bytearray()
        with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=30) as response:
            # A mirror of the hub may ignore the range.
            for content in response.raise_for_status().iter_bytes():
                head += content
                if len(head) >= GGUF_BYTES:
                    break
        if len(head) < min(size, GGUF_BYTES):
            raise ConnectionError(f"only {len(head):,} bytes came")
    except Exception as error:
        cause = f"{file.path} of {file.repo} could not be fetched ({summarise(error)})."
        raise InputError(cause, "Check the network and HF_TOKEN.") from None
    return size, bytes(head[:GGUF_BYTES])
