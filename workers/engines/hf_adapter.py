"""Puts adapters on one loaded base, through peft."""

import dataclasses
import re
import tempfile
from pathlib import Path
from typing import Any

from evalsweep.tasks.errors import InputError
from evalsweep.workers.checkpoint import tensor_names
from evalsweep.workers.engines import self_check
from evalsweep.workers.engines.base import Settings
from evalsweep.workers.engines.padded import PaddedBatches

_PEFT_PREFIX = "base_model.model."
_SAVED_TWICE = re.compile(r"\.(modules_to_save|original_module|token_adapter)\.")
_HOLDERS = re.compile(r"^((model|language_model|transformer)\.)*")
"""These depend on the class that held the layers: the bare model, one with a head, or one that also takes images."""


class Adaptable:
    def __init__(self, base: Any, first: Path, settings: Settings) -> None:
        """The base is resized to the vocabulary of the `first` adapter, which `settings` then has."""
        self._base = base
        self._adapted: Any = None
        self.is_changed = False
        """It is set once an adapter has overwritten part of the base, which then suits no other."""
        if (rows := _vocabulary(base, first)) is not None:
            base.resize_token_embeddings(rows, mean_resizing=False)
            settings = dataclasses.replace(settings, vocabulary=rows)
        self.settings = settings
        self._unadapted = self._probe()

    def adapt(self, folder: Path) -> Any:
        """Returns the base, with this adapter's layers in place of the last one's."""
        import torch
        from peft import PeftModel, load_peft_weights

        if self._adapted is not None:
            self._adapted.unload()
            vars(self._base).pop("peft_config", None)
        tensors = self._renamed(load_peft_weights(str(folder), "cpu"))
        self.is_changed = not all(".lora_" in name for name in tensors)
        with tempfile.TemporaryDirectory(dir=folder.parent.parent) as renamed:  # peft loads only from files.
            torch.save(tensors, Path(renamed, "adapter_model.bin"))
            Path(renamed, "adapter_config.json").symlink_to(folder / "adapter_config.json")
            self._adapted = PeftModel.from_pretrained(self._base, renamed, torch_device="cpu").eval()
            # peft drops tensors that it has no place for, and only warns of layers that it did not fill. Only this
            # call returns them.
            report = self._adapted.load_adapter(renamed, "default", torch_device="cpu")
        unplaced = [name for name in report.unexpected_keys if not _SAVED_TWICE.search(name)]
        for fault, names in (("has no place for", unplaced), ("lacks", report.missing_keys)):
            if names := sorted(name for name in names if not re.search(tensor_names.NOT_TEXT, name)):
                raise InputError(
                    f"its adapter {fault} the tensor {names[0].replace('.default', '')}.",
                    "Save it again with its own adapter_config.json.",
                )
        self_check.check_adapted(self._unadapted, self._probe())
        return self._base

    def _renamed(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """Gives the tensors the names that their layers have in this base, where they have one."""
        holders: dict[str, str] = {}
        for name, _ in self._base.named_modules():
            if not re.search(tensor_names.NOT_TEXT, name) and (inner := _HOLDERS.sub("", name)):
                holders[inner.partition(".")[0]] = name.removesuffix(inner)

        def rename(name: str) -> str:
            inner = _HOLDERS.sub("", tensor_names.unwrapped(name).removeprefix(_PEFT_PREFIX))
            holder = holders.get(inner.partition(".")[0])
            return name if holder is None else f"{_PEFT_PREFIX}{holder}{inner}"

        return {rename(name): tensor for name, tensor in tensors.items()}

    def _probe(self) -> list[float]:
        spans = self_check.made_up_spans(self.settings, 20)
        return self_check.score(PaddedBatches(self._base, self.settings, len(spans), 1024, self_check.Silent()), spans)


def _vocabulary(base: Any, adapter: Path) -> int | None:
    """Returns the number of tokens that the adapter has saved embeddings for, if that is not the base's."""
    from peft import load_peft_weights

    ends = {"embedding": base.get_input_embeddings(), "head": base.get_output_embeddings()}
    tensors = load_peft_weights(str(adapter), "cpu")
    rows: dict[str, int] = {}
    for end, layer in ends.items():
        names = [name.rpartition(".")[2] for name, module in base.named_modules() if module is layer]
        whole = re.compile(rf"\.({'|'.join(names)})(\.token_adapter)?(\.base_layer|\.modules_to_save)?\.weight$")
        if saved := list(filter(whole.search, tensors)):
            rows[end] = len(tensors[saved[0]])
    usual = len(ends["embedding"].weight)
    if set(rows.values()) <= {usual}:
        return None
    is_tied = ends["head"].weight is ends["embedding"].weight
    if max(rows.values()) > usual and len(rows) < 2 and not is_tied:
        # peft would fill those rows with random numbers, which enter every probability.
        raise InputError(
            f"its adapter adds tokens, but has not saved the {min(ends.keys() - rows.keys())} for them.",
            "Save it with `save_embedding_layers=True`, or name the resized base with --base.",
        )
    return max(rows.values())
