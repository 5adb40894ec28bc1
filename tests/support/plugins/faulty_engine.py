"""The hf engine with a fault that raises no error, for `verify` to find."""

from evalsweep.workers.engines.hf import Transformers


class Faulty(Transformers):
    """With `fault=drift` its numbers are slightly wrong, and with `fault=stale` a swap keeps the old weights."""

    neutral = frozenset({"fault"})

    @classmethod
    def check(cls, arguments):
        pass

    def swap(self, folder):
        fault = self.settings.arguments["fault"]
        if fault != "stale" or self._loaded is None:
            super().swap(folder)
        if fault == "drift":
            self._loaded.model.layers[0].self_attn.q_proj.weight.data *= 0.5
