"""Turns a dialogue's chats into one checkpoint's requests, and its responses into replies."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evalsweep.orchestrator.forks import ForkedCall
from evalsweep.orchestrator.plan import tool_calls
from evalsweep.orchestrator.plan.limits import Limits
from evalsweep.orchestrator.plan.probe import TokenizerSource
from evalsweep.tasks import reasoning
from evalsweep.tasks.definitions import Task
from evalsweep.tasks.dialogues.protocol import Chat, Message, Reply
from evalsweep.tasks.errors import InputError, Unsuited
from evalsweep.tasks.options import Options, resolve_sampling
from evalsweep.tasks.prompting import ModelInterface, Prompting
from evalsweep.tasks.questions.conversations import transcript
from evalsweep.tasks.requests import Request, Response, well_formed
from evalsweep.workers.encoding import fit

_ANY_TASK = Task("", {}, Path())
_NEXT_TURN = "\nUser:"
_LIKE_A_MARK = re.compile(r"<.+>|\[.{2,}\]")


@dataclass(frozen=True, slots=True)
class Speaker:
    """Holds all that a dialogue's requests take from one checkpoint. It can be sent to another process."""

    tokenizer: TokenizerSource
    window: int
    limits: Limits
    options: Options
    """If `chat` is None, a tokenizer without a template gets a transcript."""
    is_judge: bool = False
    calls: tool_calls.ResponseTemplate | None = None
    """It says how the checkpoint writes its tool calls, once that is known."""

    def warm(self) -> None:
        with contextlib.suppress(InputError):  # The fork will meet the same fault, and report it.
            self.tokenizer.encoder()


class Voice:
    """This is a speaker at work, with its tokenizer loaded."""

    def __init__(self, speaker: Speaker) -> None:
        self._speaker = speaker
        self._encoder = encoder = speaker.tokenizer.encoder()
        has_template = bool(encoder.tokenizer.chat_template or encoder.server_renders)
        if speaker.options.chat and not has_template:
            raise Unsuited("its tokenizer has no chat template.", "Add --no-chat to ask it with a plain transcript.")
        self._options = dataclasses.replace(speaker.options, chat=has_template and speaker.options.chat is not False)
        model = ModelInterface(encoder.tokenizer, encoder.chat, speaker.window)
        self._prompting = Prompting(_ANY_TASK, "generate_until", self._options, model)
        self._calls = speaker.calls
        added: dict[str, int] = getattr(encoder.tokenizer, "get_added_vocab", dict)() if speaker.is_judge else {}
        marks = sorted(filter(_LIKE_A_MARK.fullmatch, added), key=len, reverse=True)
        self._own_marks = re.compile("|".join(map(re.escape, marks))) if marks else None

    def calls(self, model_type: str = "") -> tool_calls.ResponseTemplate:
        if self._encoder.server_renders:
            raise Unsuited(
                "it needs tools, which go through the model's own chat template.",
                "Name the model's tokenizer with --tokenizer, on a server that has a completions API.",
            )
        if not self._prompting.template:
            raise Unsuited("it needs tools, which go through the chat template.", "Leave out --no-chat.")
        self._calls = self._calls or tool_calls.find_template(
            self._encoder.tokenizer, model_type, self._prompting.template
        )
        return self._calls

    def request(self, chat: Chat, repeat: int = 0) -> tuple[Request, int, bool]:
        """Returns the request, the tokens of its prompt, and whether the window has changed it."""
        options, messages = self._options, self._without_own_marks(chat.messages)
        if chat.tools:
            self.calls()
        template = self._prompting.template
        prompt = well_formed(template(messages, tools=chat.tools) if template else transcript(messages))
        self._prompting.check(prompt)
        # The marks of a tool call are often special tokens.
        sampling = resolve_sampling({"skip_special_tokens": not chat.tools, **chat.gen}, options.gen)
        if not template:
            sampling = dataclasses.replace(sampling, stop=(*sampling.stop, _NEXT_TURN))
        request = Request("generate_until", prompt, sampling=self._prompting.sampling(prompt, sampling))
        if sampling.temperature > 0:
            request = dataclasses.replace(request, seed=options.seed, repeat=repeat)
        ((span,),) = self._encoder.spans([request])
        window = self._speaker.window
        if len(span.tokens) >= window and not options.truncate:
            raise Unsuited(
                f"its prompt has {len(span.tokens):,} tokens, and the window has {window:,}.",
                "Raise --engine-arg max_model_len, or have the model write less with --gen max_gen_toks."
                if not self._speaker.is_judge
                else "Raise --engine-arg max_model_len, or take a judge with a larger window.",
            )
        fitted = fit(request, [span], window, truncate=options.truncate)
        if self._speaker.limits.server:
            self._speaker.limits.check(fitted)
        return fitted, min(len(span.tokens), window), fitted != request

    def reply(self, chat: Chat, request: Request, response: Response, prompt_tokens: int) -> Reply:
        assert request.sampling
        whole = response.text or ""
        text = request.sampling.answer(whole)
        # A model may reason though its template does not say so.
        if text == whole and self._options.think_end != "" and (marks := reasoning.opened_by(whole)):
            text = dataclasses.replace(request.sampling, think_start=marks.start, think_end=marks.end).answer(whole)
        thought = whole[: len(whole) - len(text)]
        text, calls, unparsed = tool_calls.parse(self.calls(), text, chat.tools) if chat.tools else (text, [], None)
        return Reply(text, thought, calls, unparsed, response.finish_reason == "length", prompt_tokens, response.tokens)

    def count_tokens(self, text: str) -> int:
        return len(self._encoder.encode([text])[text])

    def _without_own_marks(self, messages: list[Message]) -> list[Message]:
        """An answer that spells out the judge's special tokens could otherwise end the turn, and write the verdict."""
        if not (marks := self._own_marks):
            return messages
        return [
            message | {"content": marks.sub(lambda mark: f"{mark[0][0]} {mark[0][1:]}", message["content"])}
            for message in messages
        ]


@dataclass(frozen=True, slots=True)
class CheckSpeaker(ForkedCall[tool_calls.ResponseTemplate | None]):
    """Tries a dialogue's openings on a checkpoint, and returns how that writes its tool calls, if they need any."""

    speaker: Speaker
    model_type: str
    openings: Sequence[Chat]

    def before_fork(self) -> None:
        self.speaker.warm()

    def in_fork(self, scratch: Path, tell: Callable[[Any], None]) -> tool_calls.ResponseTemplate | None:
        voice = Voice(self.speaker)
        calls = voice.calls(self.model_type) if any(chat.tools for chat in self.openings) else None
        for chat in self.openings:
            voice.request(chat)
        return calls


def as_the_judges(error: InputError) -> InputError:
    """Returns the error with the judge's flags in its remedy."""
    remedy = re.sub(r"--(engine-arg|engine|gen)\b", r"--judge-\1", error.remedy)
    remedy = remedy.replace("with --tokenizer", "as `tokenizer` under `judge` in a sweep file")
    return type(error)(f"the judge: {error.cause}", remedy)
