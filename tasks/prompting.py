"""Decides how a task is put to a model: with its chat template or without, and whether the model reasons first."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from evalsweep.tasks import reasoning
from evalsweep.tasks.definitions import Task
from evalsweep.tasks.errors import Unsuited
from evalsweep.tasks.options import Options
from evalsweep.tasks.reasoning import Marks
from evalsweep.tasks.requests import Sampling

_NO_SWITCH = "its chat template has no switch to turn reasoning off."
_QUESTION = {"role": "user", "content": "?"}


@dataclass(frozen=True, slots=True)
class ModelInterface:
    """Holds all that a task's prompts take from a checkpoint."""

    tokenizer: Any
    chat: Callable[..., str]
    window: int


class Prompting:
    def __init__(self, task: Task, output_type: str, options: Options, model: ModelInterface) -> None:
        self._options = options
        self._model = model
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

        in_template = reasoning.of_template(template, model.chat) if self.chat else None
        # A tokenizer may have the marks though its model never uses them, so they count only if the user expects some.
        self._found = in_template or (reasoning.of_tokenizer(model.tokenizer) if options.think else None)
        self._named_start, self._named_end = (
            reasoning.spelt_out(mark, model.tokenizer) for mark in (options.think_start, options.think_end)
        )
        self._marks = self._choose_marks()
        is_expected = in_template and (
            in_template in reasoning.ALWAYS_EXPECTED.values() or not self._is_off_by_default()
        )
        may_reason = options.think or options.think_end or options.think_start or is_expected
        self._reasons = bool(self._marks.end and may_reason and has_room and self._think is not False)
        if in_template and has_room and options.think is False and not self._has_switch():
            raise Unsuited(_NO_SWITCH, "Leave out --no-think.")

    def effective(self) -> dict[str, Any]:
        """Returns only what the user chose, since a variant lines up models whose templates differ."""
        has_custom_end = self._generates and self._named_end not in (None, reasoning.USUAL.end)
        return {
            "chat": self.chat or None,
            "system": (self._options.system or None) if self.has_prompt else None,
            "think": self._think if self.chat or self._generates else None,
            "think_end": self._named_end if has_custom_end else None,
            "think_start": self._named_start if self._reasons else None,
        }

    def ignored_by_model(self) -> dict[str, str]:
        """Returns the options that suit the task but do not reach this model, each with the reason."""
        ignored = {}
        thinks_anyway = self._think and (self._found or self._named_end)
        if self.effective()["think"] is not None and not thinks_anyway and not (self.chat and self._has_switch()):
            ignored["think"] = "the chat template has no switch for it" if self.chat else "no chat template is used"
        if self.chat and self._options.system:
            with contextlib.suppress(Unsuited):
                instructed = self._model.chat([{"role": "system", "content": self._options.system}, _QUESTION])
                if instructed == self._model.chat([_QUESTION]) and self._options.system not in instructed:
                    ignored["system"] = "the chat template leaves it out"
        return ignored

    def check(self, prompt: str) -> None:
        if self.chat and self._is_opened(prompt) and (self._think is False or not self._generates):
            if self._think is None:
                raise Unsuited("its chat template makes it reason, and the task scores choices.", "Add --no-think.")
            raise Unsuited(_NO_SWITCH, "Use --no-chat for this task.")

    def sampling(self, prompt: str, sampling: Sampling) -> Sampling:
        if not self._reasons:
            return sampling
        start = "" if self._is_opened(prompt) else self._marks.start
        # The marks are often special tokens.
        return dataclasses.replace(sampling, think_end=self._marks.end, think_start=start, skip_special_tokens=False)

    def _choose_marks(self) -> Marks:
        start, end = self._named_start, self._named_end
        if end is None:
            marks = reasoning.starting_with(start, self._found) if start else self._found or reasoning.USUAL
        else:
            marks = reasoning.ending_with(end, [self._found, reasoning.of_tokenizer(self._model.tokenizer)])
        return marks if start is None else Marks(start, marks.end)

    def _has_switch(self) -> bool:
        return self._model.chat([_QUESTION], think=True) != self._model.chat([_QUESTION], think=False)

    def _is_off_by_default(self) -> bool:
        return self._has_switch() and self._model.chat([_QUESTION]) == self._model.chat([_QUESTION], think=False)

    def _is_opened(self, prompt: str) -> bool:
        # Gemma 4 names its channel after the mark.
        start = self._marks.start
        return bool(start and re.search(rf"{re.escape(start)}(thought)?$", prompt.rstrip()[-len(start) - 7 :]))
