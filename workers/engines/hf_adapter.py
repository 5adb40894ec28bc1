"""Puts LoRA adapters on one loaded base, through peft."""

from pathlib import Path
from typing import Any

from evalsweep.tasks.errors import InputError
from evalsweep.workers.engines import self_check
from evalsweep.workers.engines.base import Settings
from evalsweep.workers.engines.padded import PaddedBatches


class Adaptable:
    def __init__(self, base: Any, settings: Settings) -> None:
        self._base = base
        self._settings = settings
        self._adapted: Any = None
        self._unadapted = self._probe()

    def adapt(self, folder: Path) -> Any:
        """Returns the base, with this adapter's layers in place of the last one's."""
        from peft import PeftModel, get_peft_model_state_dict, load_peft_weights

        if self._adapted is not None:
            self._adapted.unload()
            vars(self._base).pop("peft_config", None)
        self._adapted = PeftModel.from_pretrained(self._base, str(folder), torch_device="cpu").eval()
        # peft drops tensors that it has no place for, and only warns of layers that it did not fill.
        placed = get_peft_model_state_dict(self._adapted, save_embedding_layers=False).keys()
        if unmatched := sorted(
            name for name in placed ^ load_peft_weights(str(folder), "cpu").keys() if "lora_" in name
        ):
            fault = "lacks" if unmatched[0] in placed else "has no place for"
            raise InputError(
                f"its adapter {fault} the tensor {unmatched[0]}.", "Save it again with its own adapter_config.json."
            )
        self_check.check_adapted(self._unadapted, self._probe())
        return self._base

    def _probe(self) -> list[float]:
        spans = self_check.made_up_spans(self._settings, 20)
        return self_check.score(PaddedBatches(self._base, self._settings, len(spans), 1024, self_check.Silent()), spans)
