"""The `vllm` engine steps vLLM's own scheduler inside the worker's process."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evalsweep.tasks.errors import InputError
from evalsweep.workers.devices import unusable_gpu, vllm_build
from evalsweep.workers.engines import self_check, vllm_arguments
from evalsweep.workers.engines.base import ADAPTER, Settings, Sink
from evalsweep.workers.engines.tokens import TokenEngine, TokenSequence
from evalsweep.workers.engines.vllm_requests import Requests
from evalsweep.workers.engines.vllm_swap import Swapper


class Vllm(TokenEngine):
    neutral = vllm_arguments.NEUTRAL
    defaults = vllm_arguments.DEFAULTS
    needs_fresh_process = True
    swaps = True

    @classmethod
    def check(cls, arguments: Mapping[str, Any]) -> None:
        vllm_arguments.check(arguments)

    @classmethod
    def gpus(cls, arguments: Mapping[str, Any]) -> int:
        return vllm_arguments.gpus(arguments)

    @classmethod
    def warm(cls) -> None:
        if vllm_build() is None:
            raise InputError(
                "vLLM is not installed on the worker.", "Install evalsweep's `vllm` extra, or use --engine hf."
            )
        vllm_arguments.prepare_environment()
        from vllm import LLM  # noqa: F401

    def __init__(self, folder: Path, settings: Settings, sink: Sink) -> None:
        self.warm()
        if vllm_build() == "gpu" and (fault := unusable_gpu()):
            raise fault
        from vllm import LLM

        super().__init__(folder, settings, sink)
        arguments = vllm_arguments.build(folder, settings, on_gpu=vllm_build() == "gpu")
        # The model's path is part of the key of vLLM's compile cache. Only its last part is the same at every start.
        with contextlib.chdir(folder.parent):
            self._engine = LLM(model=folder.name, **arguments).llm_engine
        cache = self._engine.vllm_config.cache_config
        self.capacity = max(self.capacity, 2 * (cache.num_gpu_blocks or 0) * cache.block_size)
        # The context fills a block, which the cache must then supply, and ends on the edge of a second, where the cache
        # reaches furthest into what must be read.
        self._spans = self_check.made_up_spans(settings, 2 * cache.block_size)
        self._swapper = Swapper(self._engine, folder, settings, self._probe)
        self._adapter: Any = None
        self._unadapted = self._probe()
        plain = self._adapt(folder) if settings.adapter_rank else self._unadapted
        self._shares = self._caches = False
        if settings.arguments.get("enable_prefix_caching", True):
            self._check_sharing(plain, cache.block_size)
        self._renew_requests()

    def _renew_requests(self) -> None:
        self._requests = Requests(
            self._engine, self.sink, self._adapter, share_prefixes=self._shares, use_cache=self._caches
        )

    def _probe(self) -> list[float]:
        return self_check.score(
            Requests(self._engine, self_check.Silent(), self._adapter, share_prefixes=False), self._spans
        )

    def _check_sharing(self, plain: list[float], block: int) -> None:
        # No hit is possible in a window that a block fills.
        spans = [span for span in self._spans if span.scored > 1 and len(span.tokens) - span.scored > block]
        requests = Requests(self._engine, sink := self_check.Silent(), self._adapter, share_prefixes=True)
        self._shares = self_check.agree(plain, self_check.score(requests, self._spans), self.settings)
        # Counted on a second pass, since recurrent and sliding layers keep a prefix only once it has been asked for.
        sink.tokens = 0
        expected = [value for span, value in zip(self._spans, plain, strict=True) if span in spans]
        self._shares &= self_check.agree(expected, self_check.score(requests, spans), self.settings)
        self._caches = not spans or sink.tokens < self_check.unshared(spans)
        if not (self._shares and self._caches):
            fault = "saved no tokens" if self._shares else "did not give the same log-likelihoods"
            reason = f"vLLM's prefix cache {fault}"
            self.fall_back("prefix_sharing", reason, f"{reason}, so choices are scored without it, more slowly.")

    def _adapt(self, folder: Path) -> list[float]:
        """Returns the made-up requests' log-likelihoods with the adapter."""
        from vllm.lora.request import LoRARequest

        number = 1
        if self._adapter:
            self._engine.remove_lora(self._adapter.lora_int_id)
            number += self._adapter.lora_int_id
        # vLLM knows an adapter by its number, and its cached prefixes by its name.
        self._adapter = LoRARequest(f"adapter-{number}", number, str(folder / ADAPTER))
        self._engine.add_lora(self._adapter)
        self_check.check_adapted(self._unadapted, adapted := self._probe())
        return adapted

    def submit(self, sequences: list[TokenSequence]) -> None:
        self._requests.submit(sequences)

    def compute(self) -> None:
        self._requests.step()

    def swap(self, folder: Path) -> None:
        # With asynchronous scheduling, steps of answers that were stopped can still be under way.
        for _ in range(1 + self.gpus(self.settings.arguments)):
            self._engine.step()
        if self._adapter:
            self._adapt(folder)
            self._renew_requests()
        else:
            self._swapper.swap(folder)

    def stop_sharing(self) -> None:
        self._shares = False
        self._renew_requests()

    def peak_gpu_bytes(self) -> list[int]:
        return list(self._engine.collective_rpc(_used_gpu_bytes)) if vllm_build() == "gpu" else []

    def close(self) -> None:
        self._engine.engine_core.shutdown()


def _used_gpu_bytes(worker: Any) -> int:
    """Asks the GPU's driver, since torch does not allocate vLLM's cache. vLLM keeps what it has once taken."""
    import torch

    free, total = torch.cuda.mem_get_info(worker.device)
    return int(total - free)
