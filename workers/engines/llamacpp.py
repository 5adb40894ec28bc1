"""The `llamacpp` engine starts a `llama-server` of its own for each GGUF file."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from evalsweep.tasks.errors import InputError
from evalsweep.workers import devices
from evalsweep.workers.engines.base import Settings, Sink, check_arguments
from evalsweep.workers.engines.remote import RemoteEngine

BINARY = "llama-server"

_COUNTS = ("max_num_seqs", "tensor_parallel_size")
_CACHES = {"auto": "f16", "float16": "f16", "bfloat16": "bf16", "float32": "f32"}
_CACHED_TOKENS = 16_384
_RESERVED = {
    **dict.fromkeys(("-m", "--model", "-hf", "--hf-repo", "-mu", "--model-url"), "Name the file with -c."),
    **dict.fromkeys(("--lora", "--lora-scaled", "--control-vector", "--control-vector-scaled"), "Merge it first."),
    **dict.fromkeys(("--host", "--port", "--api-key", "--api-prefix"), "For your own server, use --engine server."),
    **dict.fromkeys(("-c", "--ctx-size"), "Use --engine-arg max_model_len."),
    **dict.fromkeys(("-np", "--parallel"), "Use --engine-arg max_num_seqs."),
}


class LlamaCpp(RemoteEngine):
    neutral = frozenset({*_COUNTS, "binary"})
    defaults: ClassVar[Mapping[str, Any]] = {"flags": ""}
    loads = ("gguf",)

    @classmethod
    def check(cls, arguments: Mapping[str, Any]) -> None:
        check_arguments("llamacpp", arguments, (*_COUNTS, "binary", "flags"), counts=_COUNTS)
        for flag in (word.replace("_", "-") for word in _flags(arguments)):
            if flag in _RESERVED:
                raise InputError(f"llama-server's {flag} cannot be given.", _RESERVED[flag])

    @classmethod
    def gpus(cls, arguments: Mapping[str, Any]) -> int:
        return int(arguments.get("tensor_parallel_size", 1))

    def __init__(self, folder: Path, settings: Settings, sink: Sink) -> None:
        from evalsweep.workers.engines.servers.llama import Llama
        from evalsweep.workers.engines.servers.llama_process import LlamaProcess

        arguments = settings.arguments
        cache = _CACHES[settings.dtype]
        slots = max(1, arguments.get("max_num_seqs", min(4, _CACHED_TOKENS // settings.window)) >> settings.shrink)
        threads = os.environ.get("OMP_NUM_THREADS") or str(devices.cores())
        # Each slot has a context of its own, so that no request can take another's room.
        flags = ["-np", str(slots), "-c", str(slots * settings.window), "--no-kv-unified", "-t", threads]
        flags += ["--no-mmap"]  # A file that is only mapped could be overwritten under us.
        flags += ["-ctk", cache, "-ctv", cache, *(["-fa", "off"] if cache == "f32" else []), *_flags(arguments)]
        self._process = LlamaProcess(str(arguments.get("binary", BINARY)), min(folder.glob("*.gguf")), flags)
        served = self._process.served
        if (served.window or 0) < settings.window:
            self._process.stop()
            raise InputError(f"llama-server has room for only {served.window} tokens.", "Lower max_model_len.")
        self.versions = {"llama.cpp": served.version or "unknown"}
        self.connect(Llama(self._process.client, served), folder, settings, sink, slots)

    def close(self) -> None:
        self._process.stop()


def _flags(arguments: Mapping[str, Any]) -> list[str]:
    try:
        return shlex.split(str(arguments.get("flags", "")))
    except ValueError as error:
        raise InputError(f"flags cannot be read ({error}).", "Write them as in a shell.") from None
