"""Stands in for every model that an Inspect task asks, and passes each request on to the dialogue's asker.

`evalsweep/checkpoint` is the model under test. Any other model, by name or by a grading role, is the judge: a task must
never reach a service that the user has not named, and that no key records.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from inspect_ai.log import transcript
from inspect_ai.model import (
    ChatCompletionChoice,
    ChatMessageAssistant,
    ContentReasoning,
    ContentText,
    ModelAPI,
    ModelOutput,
    ModelUsage,
    get_model,
    modelapi,
)
from inspect_ai.solver import solver
from inspect_ai.tool import ToolCall

from evalsweep.tasks.dialogues.protocol import Asker, Chat, Halted, Message, Reply, Role, Thread
from evalsweep.tasks.errors import InputError
from evalsweep.tasks.keys import digest

CHECKPOINT, JUDGE = "evalsweep/checkpoint", "evalsweep/judge"
BUDGET = 2048
"""This is Inspect's own default for a local model."""

_GRADING_ROLES = ("grader", "judge", "judger", "rater", "evaluator", "refusal_judge")
_SETTINGS = {name: name for name in ("max_tokens", "temperature", "top_p", "top_k")} | {"stop_seqs": "until"}
_SETTINGS |= {name: name for name in ("presence_penalty", "frequency_penalty")}
_UNSUPPORTED = ("logprobs", "prompt_logprobs", "logit_bias")


class Connection:
    """Joins Inspect's samples to the asker. A process has one, since Inspect makes its models itself."""

    asker: Asker

    def __init__(self) -> None:
        self._threads: dict[int, tuple[Thread, Any]] = {}

    def thread(self) -> Thread | None:
        """Returns the thread of the running sample. Inspect gives a provider no id, but each has its own transcript."""
        return self._threads.get(id(transcript()), (None,))[0]

    def first_step(self, places: Mapping[Any, int]) -> Any:
        """Returns a solver that only notes which sample is running. `places` has each one's place, by its id."""

        def begin_thread() -> Any:
            async def solve(state: Any, generate: Any) -> Any:
                # The transcript is held so that no later one gets its id.
                self._threads[id(transcript())] = Thread(places[state.sample_id], state.epoch - 1), transcript()
                return state

            return solve

        return solver(begin_thread)()


connection = Connection()


class Provider(ModelAPI):  # type: ignore[misc]
    def __init__(self, model_name: str, **_: Any) -> None:
        super().__init__(model_name)
        self._role: Role = "model" if f"evalsweep/{model_name}" == CHECKPOINT else "judge"

    async def generate(self, input: Sequence[Any], tools: Sequence[Any], tool_choice: Any, config: Any) -> Any:
        if (thread := connection.thread()) is None:
            raise InputError("it asks a model outside any sample.", "Run it with Inspect itself.")
        try:
            chat = Chat(list(map(as_message, input)), _gen(config), list(map(_as_schema, tools)))
        except InputError as error:
            connection.asker.fail(thread, error)
            raise Halted from None
        return self._output(chat, await connection.asker.ask(self._role, thread, chat))

    def _output(self, chat: Chat, reply: Reply) -> Any:
        def call_id(number: int) -> str:
            """It comes back in the next prompt, and so cannot be random. Mistral's templates want nine characters."""
            return digest([chat.key(), number])[:9]

        calls = [ToolCall(call_id(n), call["name"], call["arguments"]) for n, call in enumerate(reply.calls)]
        if reply.unparsed:
            calls.append(ToolCall(call_id(len(calls)), "unknown", {}, parse_error=reply.unparsed))
        parts = [ContentReasoning(reasoning=reply.reasoning), ContentText(text=reply.text)]
        message = ChatMessageAssistant(
            content=parts if reply.reasoning else reply.text,
            tool_calls=calls or None,
            model=self.model_name,
            source="generate",
        )
        reason = "max_tokens" if reply.is_capped else "tool_calls" if calls else "stop"
        tokens = {"input_tokens": reply.prompt_tokens, "output_tokens": reply.tokens}
        return ModelOutput(
            model=self.model_name,
            choices=[ChatCompletionChoice(message=message, stop_reason=reason)],
            usage=ModelUsage(**tokens, total_tokens=sum(tokens.values())),
        )

    async def count_text_tokens(self, text: str) -> int:
        return connection.asker.count_tokens(text)

    def max_tokens(self) -> int:
        return BUDGET

    def collapse_user_messages(self) -> bool:
        return True


def as_message(message: Any) -> Message:
    """Returns it as a chat template takes it. An answer's reasoning is left out."""
    if not isinstance(message.content, str) and {part.type for part in message.content} - {"text", "reasoning"}:
        raise InputError("it needs images, audio or documents.", "evalsweep runs text tasks only; leave it out.")
    found = {"role": message.role, "content": message.text}
    if message.role == "tool":
        found |= {"tool_call_id": message.tool_call_id, "name": message.function}
        found["content"] = f"Error: {message.error.message}" if message.error else message.text
    if calls := getattr(message, "tool_calls", None):
        found["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.function, "arguments": call.arguments}}
            for call in calls
        ]
    return found


def _as_schema(tool: Any) -> dict[str, Any]:
    function = tool.model_dump(mode="json", exclude_none=True, include={"name", "description", "parameters"})
    return {"type": "function", "function": function}


def _gen(config: Any) -> dict[str, Any]:
    wanted = [name for name in _UNSUPPORTED if getattr(config, name, None)]
    if wanted or (config.num_choices or 1) > 1:
        setting = next(iter(wanted), "num_choices")
        raise InputError(f"it asks for {setting}, which a dialogue cannot have.", "Run it with Inspect itself.")
    return {ours: value for theirs, ours in _SETTINGS.items() if (value := getattr(config, theirs)) is not None}


def install() -> None:
    """Has every model of this process be ours. It cannot be undone, so fork first."""
    provider = modelapi("evalsweep")(Provider)
    # Inspect has no public way to replace a provider, or to have roles while a task is being made.
    models: Any = sys.modules[get_model.__module__]
    models.registry_find = lambda _: [provider]
    judge = get_model(JUDGE)
    models.model_roles = lambda: dict.fromkeys(_GRADING_ROLES, judge)
    if (
        not isinstance(get_model("mockllm/other").api, Provider)
        or get_model(role="grader", default=CHECKPOINT) is not judge
    ):
        raise InputError("this release of Inspect finds its models in another way.", "Install inspect-ai 0.3.298.")
