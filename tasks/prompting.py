"""Decides how a task is put to a model: with its chat template or without, and whether the model reasons first."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from evalsweep.tasks.definitions import Task
from evalsweep.tasks.errors import Unsuited
from evalsweep.tasks.options import Options
from evalsweep.tasks.requests import Sampling

_USUAL_END = "</think>"
HARMONY_END = "<|channel|>final<|message|>"
_ENDS = {end: end for end in (_USUAL_END, "[/THINK]", "</seed:think>")} | {"<|channel|>final": HARMONY_END}
"""It maps a sign in a chat template to the text that ends reasoning there. The last is gpt-oss's."""
_NO_SWITCH = "its chat template has no switch to turn reasoning off."


@dataclass(frozen=True, slots=True)
class ModelInterface:
    """Holds all that a task's prompts take from a checkpoint."""

    tokenizer: Any
    chat: Callable[..., str]
    window: int


class Prompting:
    def __init__(self, task: Task, output_type: str, options: Options, model: ModelInterface) -> None:
        self._options = options
        template = str(model.tokenizer.chat_template or "")
        usual = bool(options.think or (template and task.setting("prefers_chat")))
        # A whole document is scored as it stands, so no template or instruction reaches the model.
        self.has_prompt = output_type != "loglikelihood_rolling"
        self.chat = self.has_prompt and (usual if options.chat is None else options.chat)
        self._generates = output_type == "generate_until"
        # There is no room to reason before a choice's likelihood, or in an answer that the task has begun.
        has_room = self._generates and not task.config.get("gen_prefix")
        self._think = options.think if has_room or options.think is None else False
        self.template = functools.partial(model.chat, think=self._think) if self.chat else None

        template_end = next((end for sign, end in _ENDS.items() if sign in template and self.chat), None)
        self._end = (template_end or _USUAL_END) if options.think_end is None else options.think_end
        may_reason = options.think or options.think_end or template_end
        self._reasons = bool(self._end and may_reason and has_room and self._think is not False)
        self._start = self._end.replace("/", "") if "/" in self._end else ""
        if template_end and has_room and options.think is False:
            on, off = (model.chat([{"role": "user", "content": "?"}], think=think) for think in (True, False))
            if on == off:
                raise Unsuited(_NO_SWITCH, "Leave out --no-think.")

    def effective(self) -> dict[str, Any]:
        """Returns only what the user chose, since a variant lines up models whose templates differ."""
        has_custom_end = self._generates and self._options.think_end not in (None, _USUAL_END)
        return {
            "chat": self.chat or None,
            "system": (self._options.system or None) if self.has_prompt else None,
            "think": self._think if self.chat or self._generates else None,
            "think_end": self._options.think_end if has_custom_end else None,
        }

    def check(self, prompt: str) -> None:
        if self.chat and self._is_opened(prompt) and (self._think is False or not self._generates):
            if self._think is None:
                raise Unsuited("its chat template makes it reason, and the task scores choices.", "Add --no-think.")
            raise Unsuited(_NO_SWITCH, "Use --no-chat for this task.")

    def sampling(self, prompt: str, sampling: Sampling) -> Sampling:
        if not self._reasons:
            return sampling
        start = "" if self._is_opened(prompt) else self._start
        # The marks are often special tokens.
        return dataclasses.replace(sampling, think_end=self._end, think_start=start, skip_special_tokens=False)

    def _is_opened(self, prompt: str) -> bool:
        return bool(self._start) and prompt.rstrip().endswith(self._start)
