"""The `hf` engine runs transformers and torch, on a CPU or on GPUs."""

import gc
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from evalsweep.tasks.errors import InputError
from evalsweep.workers.checkpoint.positions import depends_on_window
from evalsweep.workers.encoding import Span
from evalsweep.workers.engines import self_check
from evalsweep.workers.engines.base import ADAPTER, Settings, Sink, check_arguments
from evalsweep.workers.engines.hf_loading import load_model
from evalsweep.workers.engines.tokens import TokenEngine, TokenSequence
from evalsweep.workers.errors import explain, is_out_of_memory

_COUNTS = ("max_num_seqs", "max_num_batched_tokens", "tensor_parallel_size")
_ARGUMENTS = (*_COUNTS, "device", "enable_prefix_caching", "attn_implementation", "hf_overrides")


class Transformers(TokenEngine):
    neutral = frozenset({*_COUNTS, "device", "enable_prefix_caching"})
    defaults: ClassVar[Mapping[str, Any]] = {"attn_implementation": "sdpa"}
    swaps = True

    @classmethod
    def check(cls, arguments: Mapping[str, Any]) -> None:
        check_arguments("hf", arguments, _ARGUMENTS, counts=_COUNTS)
        if arguments.get("device", "cpu") not in ("cpu", "cuda", "mps"):
            raise InputError("device must be cpu, cuda or mps.", "Choose among GPUs with CUDA_VISIBLE_DEVICES.")

    @classmethod
    def gpus(cls, arguments: Mapping[str, Any]) -> int:
        return int(arguments.get("tensor_parallel_size", 1)) if arguments.get("device", "cuda") == "cuda" else 0

    @classmethod
    def warm(cls) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel  # noqa: F401

    def __init__(self, folder: Path, settings: Settings, sink: Sink) -> None:
        super().__init__(folder, settings, sink)
        self._device = self.torch_device()
        if self._device != "cuda" and settings.arguments.get("tensor_parallel_size", 1) > 1:
            sink.notice("tensor_parallel_size has no effect without GPUs.")
        self._packs: bool | None = None
        self._chunks = False
        self._batches: self_check.Runner | None = None
        self._base: Any = None
        self._loaded: Any = None
        self.swap(folder)

    def swap(self, folder: Path) -> None:
        """Loads the weights as at a start. Only the tokenizer and the self-check are not done again."""
        self._loaded = self._model(folder)
        self._make_batches(self._loaded)

    def _make_batches(self, model: Any) -> None:
        from evalsweep.workers.engines import attention
        from evalsweep.workers.engines.packed import PackedBatches
        from evalsweep.workers.engines.padded import PaddedBatches

        on_cpu = model.device.type == "cpu"
        shrink = self.settings.shrink
        # On a CPU a larger batch is no faster, and its answers would be saved later.
        tokens = self.settings.arguments.get("max_num_batched_tokens", 1024 if on_cpu else 8192)
        self.capacity = 64 * tokens
        tokens = max(1, tokens >> shrink)
        if self._packs is None:
            self._packs = self._check_packing(model)
            self._chunks = not self._packs and tokens < self.settings.window and self._check_chunking(model)
        # A CPU writes a token in about half the time with 64 rows as with 16, but padding would take that back.
        rows = self.settings.arguments.get("max_num_seqs", (64 if self._packs else 16) if on_cpu else 128)
        rows = max(1, rows >> shrink)
        if self._packs:
            model.set_attn_implementation(attention.NAME)
            self._batches = PackedBatches(model, rows, tokens, self.sink, keeps_turns=not shrink)
        else:
            self._batches = PaddedBatches(model, self.settings, rows, tokens, self.sink, chunks=self._chunks)

    def _model(self, folder: Path) -> Any:
        from evalsweep.workers.engines.hf_adapter import Adaptable

        if self._base is None or self._base.is_changed:
            self.close()
            model = load_model(folder, self.settings, self._device, self.sink.notice)
            if not self.settings.adapter_rank:
                return model
            self._base = Adaptable(model, folder / ADAPTER, self.settings)
            self.settings = self._base.settings
        elif self._packs:
            _restore_attention(self._loaded)
        return self._base.adapt(folder / ADAPTER)

    def _check_packing(self, model: Any) -> bool:
        if not self.settings.arguments.get("enable_prefix_caching", True):
            return False
        if reason := _fault_of(lambda: _try_packing(model, self.settings)):
            notice = f"the hf engine does not share prefixes for this model ({reason}), so it will be slower."
            self.fall_back("prefix_sharing", reason, notice)
        return not reason

    def _check_chunking(self, model: Any) -> bool:
        from evalsweep.workers.engines.padded import try_chunking

        # Such a model scales its positions by the length that it sees at once, so chunks would change its numbers.
        if depends_on_window(model.config.to_dict()):
            return False
        if reason := _fault_of(lambda: try_chunking(model, self.settings)):
            notice = f"the hf engine reads this model's prompts whole ({reason}), so long ones take more memory."
            self.fall_back("chunked_prefill", reason, notice)
        return not reason

    def submit(self, sequences: list[TokenSequence]) -> None:
        assert self._batches
        self._batches.submit(sequences)

    def compute(self) -> None:
        assert self._batches
        self._batches.step()

    def stop_sharing(self) -> None:
        if self._packs:
            _restore_attention(self._loaded)
            self._packs = False
            self._make_batches(self._loaded)

    def peak_gpu_bytes(self) -> list[int]:
        import torch

        gpus = range(torch.cuda.device_count() if self._device == "cuda" else 0)
        return [torch.cuda.max_memory_reserved(gpu) for gpu in gpus]

    def close(self) -> None:
        import torch

        if self._batches:
            self._batches = self._base = self._loaded = None
            gc.collect()
            torch.cuda.empty_cache()


def _fault_of(check: Callable[[], str | None]) -> str | None:
    """Returns why a shortcut's check failed, or None if it passed."""
    try:
        return check()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return explain(error)


def _try_packing(model: Any, settings: Settings) -> str | None:
    from evalsweep.workers.engines import attention
    from evalsweep.workers.engines.packed import PackedBatches, packing_obstacle
    from evalsweep.workers.engines.padded import PaddedBatches

    if (implementation := settings.arguments.get("attn_implementation", "sdpa")) != "sdpa":
        return f"attn_implementation is {implementation}"
    if not (spans := self_check.made_up_spans(settings, 20)):
        return "the window is too small to check it"
    if obstacle := packing_obstacle(model, settings.window):
        return obstacle
    after_long, after_short = spans[1], spans[3]
    next_turn = Span(after_long.tokens, 1)
    padded = PaddedBatches(model, settings, len(spans) + 1, 1024, self_check.Silent())
    *plain, plain_next_turn = self_check.score(padded, [*spans, next_turn])
    model.set_attn_implementation(attention.NAME)
    try:
        packed = PackedBatches(model, 2, 16, sink := self_check.Silent(), keeps_turns=True)
        scored, computed = self_check.score(packed, spans), sink.tokens
        written = packed.force([span.tokens[:-3] for span in (after_short, after_long)], after_long.tokens[-3:])
        sink.tokens = 0
        written += packed.force([next_turn.tokens[:-1]], next_turn.tokens[-1:])
    finally:
        _restore_attention(model)
    if packed.attention_layers < model.config.get_text_config().num_hidden_layers:
        return "some of its layers are not attention"
    if not self_check.agree([*plain, plain[3], plain[1], plain_next_turn], [*scored, *written], settings):
        return "that did not give the same numbers"
    # The next turn's prompt was all read in the turn before, so at most its last token is computed again.
    return None if computed < self_check.unshared(spans) and sink.tokens <= 1 else "that saved no tokens"


def _restore_attention(model: Any) -> None:
    model.set_attn_implementation(model.get_correct_attn_implementation(None))
