"""Reloads the weights of a live vLLM engine, and proves that all of them changed."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from evalsweep.tasks.errors import InputError
from evalsweep.workers.checkpoint.weights import tensor_sizes
from evalsweep.workers.engines import self_check
from evalsweep.workers.engines.base import Settings


class Swapper:
    """A swap that raises leaves the engine unfit for use."""

    def __init__(self, engine: Any, folder: Path, settings: Settings, probe: Callable[[], list[float]]) -> None:
        """`probe` gives the log-likelihoods of a few made-up requests, without the prefix cache."""
        self._engine = engine
        self._settings = settings
        self._probe = probe
        self._tensors = _tensors(folder)
        self._first: Path | None = folder
        """Until the first swap, this is the checkpoint that the engine started on."""

    def swap(self, folder: Path) -> None:
        # vLLM fuses tensors, and counts a parameter as loaded when any one of its parts is.
        if not self._tensors or _tensors(folder) != self._tensors:
            raise InputError("its tensors are not those of the checkpoint before")
        first, self._first = self._first, None
        if first and any(self._engine.collective_rpc(has_experts)):
            self._swap_experts(first, folder)
        else:
            self._reload(folder)

    def _swap_experts(self, first: Path, folder: Path) -> None:
        """Proves the swap by its numbers. Kernels keep experts in their own layouts, so being filled is not enough."""
        started = self._probe()
        if all(path.exists() for path in first.iterdir()):  # A trainer may have deleted it by now.
            self._erase_and_reload(first)
            if not self_check.agree(started, self._probe(), self._settings):
                raise InputError("vLLM computes otherwise with experts that it has reloaded")
            self._reload(folder)
        else:
            self._erase_and_reload(folder)

    def _erase_and_reload(self, folder: Path) -> None:
        before = self._probe()
        self._engine.collective_rpc(erase_experts)
        # A GPU's rounding can differ from one call to the next, so a mere difference would prove nothing.
        if self_check.agree(before, self._probe(), self._settings):
            raise InputError("vLLM computes with a copy of the experts, which a reload may not reach")
        self._reload(folder)

    def _reload(self, folder: Path) -> None:
        # A pause empties the prefix cache, and lets the reload borrow its memory, which by default is all that is left.
        core = self._engine.engine_core.engine_core
        core.pause_scheduler(clear_cache=True)
        replies = self._engine.collective_rpc(reload, args=(str(folder),))
        core.resume_scheduler()
        if unfilled := [name for reply in replies for name in reply]:
            raise InputError(f"vLLM did not fill {unfilled[0]}")
        if not self._engine.reset_prefix_cache():
            raise InputError("vLLM did not empty its prefix cache")


def _tensors(folder: Path) -> dict[str, int] | None:
    return tensor_sizes(folder.glob("*.safetensors"))


# The functions below run on each of vLLM's workers.


def has_experts(worker: Any) -> bool:
    return bool(_experts(worker.get_model()))


def erase_experts(worker: Any) -> None:
    for parameter in _experts(worker.get_model()):
        parameter.data.zero_()


def _experts(model: Any) -> list[Any]:
    """Returns the parameters that stack all experts of a layer."""
    return [parameter for name, parameter in model.named_parameters() if name.endswith(("w13_weight", "w2_weight"))]


def reload(worker: Any, folder: str) -> list[str]:
    """Returns the parameters left as they were, about which vLLM only warns."""
    model = worker.get_model()
    unfilled = {name for name, _ in model.named_parameters()}
    tied = _tied_layers(model)
    load = model.load_weights

    def load_and_note(*arguments: Any, **settings: Any) -> Any:
        loaded = load(*arguments, **settings)
        unfilled.difference_update(loaded or ())
        return loaded

    model.load_weights = load_and_note
    try:
        worker.reload_weights(weights_path=folder)
    finally:
        model.load_weights = load
    if worker.device.type == "cpu":
        _repack_experts(model)
    return sorted(unfilled) + [name for name, owner in tied if not _retie(model, name, owner)]


def _repack_experts(model: Any) -> None:
    """Puts experts in the layout that a CPU's kernel reads, which vLLM does only at its start."""
    for layer in model.modules():
        if hasattr(layer, "w13_weight") and (kernel := getattr(layer.quant_method, "moe_kernel", None)):
            kernel.fused_experts.process_weights_after_loading(layer)


def _tied_layers(model: Any) -> list[tuple[str, str]]:
    """Returns each layer whose weight is another's, such as a tied output head, with that other."""
    owners: dict[int, str] = {}
    weights = [(name, getattr(layer, "weight", None)) for name, layer in model.named_modules()]
    pairs = [(name, owners.setdefault(id(weight), name)) for name, weight in weights if weight is not None]
    return [(name, owner) for name, owner in pairs if name != owner]


def _retie(model: Any, name: str, owner: str) -> bool:
    """Returns whether the layer computes with its owner's new weight.

    On a CPU it uses a packed copy, which vLLM does not make again for a layer that has no tensor of its own to load.
    """
    import torch

    layer, weight = model.get_submodule(name), model.get_submodule(owner).weight
    layer.quant_method.process_weights_after_loading(layer)
    # Unit vectors read columns of the weight back exactly, in any precision.
    units = torch.eye(8, weight.shape[1], dtype=weight.dtype, device=weight.device)
    with torch.no_grad():
        return bool(torch.equal(layer.quant_method.apply(layer, units), weight[:, :8].T))
