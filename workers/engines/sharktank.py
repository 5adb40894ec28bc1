"""The `sharktank` engine runs AMD's paged model, through its Python API."""

import gc
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from evalsweep.tasks.errors import InputError
from evalsweep.workers.devices import version
from evalsweep.workers.engines.base import Settings, Sink, check_arguments
from evalsweep.workers.engines.tokens import TokenEngine, TokenSequence
from evalsweep.workers.errors import explain

_ARGUMENTS = ("device", "max_num_seqs")


class Sharktank(TokenEngine):
    neutral = frozenset(_ARGUMENTS)
    loads = ("irpa",)

    @classmethod
    def check(cls, arguments: Mapping[str, Any]) -> None:
        check_arguments("sharktank", arguments, _ARGUMENTS, counts=["max_num_seqs"])
        if arguments.get("device", "cpu") not in ("cpu", "cuda"):
            raise InputError("device must be cpu or cuda.", "Torch calls AMD's GPUs cuda too.")

    @classmethod
    def gpus(cls, arguments: Mapping[str, Any]) -> int:
        return int(arguments.get("device", "cuda") == "cuda")

    def __init__(self, folder: Path, settings: Settings, sink: Sink) -> None:
        from evalsweep.workers.engines.paged import PagedBatches

        super().__init__(folder, settings, sink)
        rows = max(1, settings.arguments.get("max_num_seqs", 8) >> settings.shrink)
        self._batches: Any = PagedBatches(_load_model(folder / "model.irpa", settings, self.torch_device()), rows, sink)
        self.versions = {"sharktank": version("amdsharktank") or "unknown"}

    def submit(self, sequences: list[TokenSequence]) -> None:
        self._batches.submit(sequences)

    def compute(self) -> None:
        self._batches.step()

    def close(self) -> None:
        import torch

        self._batches = None
        gc.collect()
        torch.cuda.empty_cache()


def load_dataset(path: Path) -> Any:
    if not find_spec("amdsharktank"):
        raise InputError("sharktank is not installed here.", "Run `make setup-sharktank`, or see docs/engines.md.")
    from amdsharktank.types import Dataset

    try:
        return Dataset.load(path, file_type="irpa")
    except Exception as error:
        raise InputError(
            f"sharktank cannot read it ({explain(error)[:200]}).",
            "Copy it again, or export it with amdsharktank 3.9, which refuses earlier versions' files.",
        ) from error


def _load_model(path: Path, settings: Settings, device_name: str) -> Any:
    import torch

    dataset, dtype = load_dataset(path), getattr(torch, settings.dtype)
    from amdsharktank.layers.configs import LlamaModelConfig
    from amdsharktank.models.llm import PagedLlmModelV1
    from amdsharktank.types import DefaultPrimitiveTensor

    def copy_into_memory(tensor: Any) -> Any:
        """Copies the tensor, since the file is only mapped, and could be overwritten under us."""
        if not isinstance(tensor, DefaultPrimitiveTensor):
            return tensor
        data = tensor.as_torch()
        wanted = dtype if data.is_floating_point() and data.element_size() > 1 else data.dtype
        return DefaultPrimitiveTensor(name=tensor.name, data=data.to(wanted, copy=True))

    device = torch.device(device_name)
    dataset.transform(copy_into_memory)
    dataset.to(device=device)
    # A file with a quantised cache names that cache's type itself.
    is_quantised = "q_output" in (dataset.root_theta.optional_tensor("blk", 0, "attn_k") or ())
    cache = {} if is_quantised else {"attention_dtype": dtype, "kv_cache_dtype": dtype}
    config = LlamaModelConfig.from_dataset(dataset, device=device, activation_dtype=dtype, **cache)
    return PagedLlmModelV1(dataset.root_theta, config)
