"""Reads what a GGUF or IRPA file says of its model, without loading the weights."""

import dataclasses
import hashlib
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.forks import forked
from evalsweep.tasks.errors import InputError
from evalsweep.workers.checkpoint import heads
from evalsweep.workers.checkpoint.files import File, stamp
from evalsweep.workers.checkpoint.weights import UNFINISHED, check_not_pointer
from evalsweep.workers.errors import explain

_FLOATS = ("float32", "float16", "bfloat16")


@dataclass(frozen=True, slots=True)
class Header:
    window: int
    vocabulary: int
    dtype: str | None = None
    depends_on_window: bool = False
    sizes: dict[str, int] | None = None
    """llama.cpp reports the same sizes for the file that it serves."""
    tokenizer: str = ""
    """It is a hash of the tokenizer."""
    template: str | None = None
    adds_bos: bool | None = None


def identity(file: File) -> list[object]:
    """Returns what changes whenever the file's header may have."""
    return [file.id] if file.repo else [file.path, stamp(Path(file.path))]


@dataclass(frozen=True, slots=True)
class ReadGguf:
    parts: Sequence[File]

    def run(self) -> Header:
        with heads.readable(self.parts) as paths:
            return forked(lambda _: self._read(paths))  # The reader leaves a million small arrays behind.

    def _read(self, paths: Sequence[Path]) -> Header:
        readers = [_open_gguf(path) for path in paths]
        if readers[0].data_offset > heads.GGUF_BYTES and not self.parts[0].is_here():
            raise InputError("its header is too long to be fetched alone.", "Download the file, and name the copy.")
        fields = readers[0].fields
        tensors = [tensor for reader in readers for tensor in reader.tensors]

        def value(name: str) -> Any:
            return fields[name].contents() if name in fields else None

        window = value(f"{value('general.architecture')}.context_length")
        if value("general.type") not in (None, "model") or not window or "tokenizer.ggml.tokens" not in fields:
            raise InputError(
                f"it is not a language model with a tokenizer ({value('general.type')}).", "Name the model's file."
            )
        tokenizer = hashlib.sha256(b"phi" if "phi" in str(value("general.name")).lower() else b"")  # A quirk by name.
        for name in sorted(name for name in fields if name.startswith("tokenizer.")):
            tokenizer.update(b"".join(part.tobytes() for part in fields[name].parts))
        return Header(
            window=int(window),
            vocabulary=len(fields["tokenizer.ggml.tokens"].data),
            depends_on_window=any("rope_factors_long" in tensor.name for tensor in tensors),
            sizes={
                "n_params": sum(int(tensor.n_elements) for tensor in tensors),
                "size": sum(int(tensor.n_bytes) for tensor in tensors),
            },
            tokenizer=tokenizer.hexdigest(),
            template=value("tokenizer.chat_template"),
            adds_bos=value("tokenizer.ggml.add_bos_token"),
        )


def _open_gguf(path: Path) -> Any:
    from gguf import GGUFReader

    check_not_pointer(path)
    try:
        return GGUFReader(path)
    except (ValueError, LookupError, OverflowError, MemoryError) as error:
        raise InputError(
            f"{path} is incomplete, corrupt or no GGUF file ({explain(error)[:80]}).", UNFINISHED
        ) from None


@dataclass(frozen=True, slots=True)
class ReadIrpa:
    parts: Sequence[File]

    def run(self) -> Header:
        with heads.readable(self.parts) as paths:
            return forked(lambda _: self._read(paths[0]))

    def _read(self, path: Path) -> Header:
        from evalsweep.workers.engines.sharktank import load_dataset

        check_not_pointer(path)
        dataset = load_dataset(path)
        properties = dataset.properties
        embedding = dataset.root_theta.optional_tensor("token_embd", "weight")
        window = properties.get(f"{properties.get('general.architecture', 'llama')}.context_length")
        if not window or embedding is None or dataset.root_theta.optional_tensor("output", "weight") is None:
            raise InputError(
                "it lacks the settings, the embedding or the output head of a paged model.",
                "Export it again. A tied embedding must be copied to lm_head.weight first.",
            )
        dtype = str(getattr(embedding, "dtype", "")).removeprefix("torch.")
        return Header(int(window), int(embedding.shape[0]), dtype if dtype in _FLOATS else "float16")


@dataclass(frozen=True, slots=True)
class GgufTokenizer:
    """Uses llama.cpp's tokenizer, since transformers' reading of the file splits some texts otherwise."""

    parts: Mapping[str, File]
    template: str | None
    binary: str

    def tokenizer(self, add_bos_token: bool | None) -> Any:
        from evalsweep.workers.engines.servers.llama import Llama
        from evalsweep.workers.engines.servers.llama_process import LlamaProcess
        from evalsweep.workers.engines.servers.tokenizer import ServerTokenizer

        # The weights are only mapped, and no GPU is touched.
        flags = ["--device", "none", "-c", "256", "-np", "1", "-t", "1", "--no-warmup", "--no-repack", "--fit", "off"]
        with heads.readable(list(self.parts.values())) as paths, tempfile.TemporaryDirectory() as folder:
            # It looks for the parts of a split file side by side, where those that were fetched do not lie.
            for name, path in zip(self.parts, paths, strict=True):
                Path(folder, name).symlink_to(path)
            process = LlamaProcess(self.binary, Path(folder, next(iter(self.parts))), flags)
        return ServerTokenizer(
            Llama(process.client, dataclasses.replace(process.served, template=self.template)), add_bos_token
        )
