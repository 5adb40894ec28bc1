"""Finds how a checkpoint writes its tool calls, and has transformers' parser read them.

That parser follows a *response template*. A tokenizer may bring its own, and transformers knows those of some families.
A candidate is taken if it reads back a call that the checkpoint's own chat template has written.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from evalsweep.tasks.errors import Unsuited, summarise

ResponseTemplate = dict[str, Any]

_ARGUMENTS = {"city": "Oslo", "days": 3}
_PARAMETERS = {"city": {"type": "string", "description": "Where."}, "days": {"type": "integer", "description": "When."}}
_FUNCTION = {"name": "look_up_weather", "description": "Gives the weather."}
_TOOLS = [{"type": "function", "function": _FUNCTION | {"parameters": {"type": "object", "properties": _PARAMETERS}}}]
_QUESTION = {"role": "user", "content": "?"}
_CALL = {"name": _FUNCTION["name"], "arguments": _ARGUMENTS}

_WHOLE = {"type": "function", "function": "{content}"}
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
# transformers has no templates for Mistral's two forms, or for Llama 3's.
_OTHER_FORMS = (
    {"open_pattern": r"\[TOOL_CALLS\](?P<name>[\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]", "transform": _NAMED}
    | {"close_pattern": r"(?=\[TOOL_CALLS\])", "repeats": True},
    {"open": "[TOOL_CALLS]"},
    {"open_pattern": r'(?:<\|python_tag\|>\s*|^\s*)(?=\{\s*"(?:name|type)")', "transform": _WHOLE, "repeats": True},
)


def find_template(tokenizer: Any, model_type: str, chat: Callable[..., str]) -> ResponseTemplate:
    """Raises `Unsuited` if the chat template takes no tools, or if nothing can read its calls."""
    prompt = chat([_QUESTION], tools=_TOOLS)
    if _FUNCTION["name"] not in prompt:
        raise Unsuited(
            "its chat template leaves tools out.", "Name a tokenizer whose template has them, with --tokenizer."
        )
    if own := getattr(tokenizer, "response_template", None):
        return dict(own)
    call = {"id": "a" * 9, "type": "function", "function": _CALL}
    result = {"role": "tool", "tool_call_id": call["id"], "name": _CALL["name"], "content": "?"}
    answered = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result]
    written = ""
    with contextlib.suppress(Unsuited, TypeError):
        whole = chat(answered, tools=_TOOLS)
        written = whole[len(os.path.commonprefix([prompt, whole])) :]  # noqa: RUF071
        for mark in _end_marks(tokenizer):
            before, _, _ = written.partition(mark)
            written = before if "Oslo" in before else written
    # Some templates only describe the form in their instructions, and leave an earlier call's text as it is.
    if "Oslo" not in written and "<tool_call>" in prompt:
        written = '<tool_call>{"name": "look_up_weather", "arguments": {"city": "Oslo", "days": 3}}</tool_call>'
    for template in _candidates(model_type):
        if parse(template, written, _TOOLS)[1] == [_CALL]:
            return template
    raise Unsuited(
        "transformers has no parser for the tool calls that its chat template writes.",
        "Describe them as the `response_template` in its tokenizer_config.json.",
    )


def _end_marks(tokenizer: Any) -> list[str]:
    return [*filter(None, [tokenizer.eos_token]), "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|tool_response>"]


def _candidates(model_type: str) -> Iterator[ResponseTemplate]:
    with contextlib.suppress(ImportError):
        from transformers.cli.serving.utils import get_response_template

        # Many families write their calls as one of Qwen's does.
        for family in (model_type, "qwen2", "qwen3_5"):
            if known := get_response_template(None, SimpleNamespace(config=SimpleNamespace(model_type=family))):
                yield known
    for form in _OTHER_FORMS:
        fields = {"tool_calls": {"content": "json", **form}, "content": {"content": "text"}}
        yield {"start_anchor": "\0", "fields": fields}


def parse(template: ResponseTemplate, text: str, tools: list[Any]) -> tuple[str, list[dict[str, Any]], str | None]:
    """Returns an answer's text, its calls, and why a call could not be parsed, if one could not."""
    from transformers.utils.chat_parsing import parse_response

    try:
        message = parse_response(text, template, prefix="", tools=tools)
        calls = [_call(call.get("function", call)) for call in message.get("tool_calls") or ()]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        return text, [], f"The tool call could not be parsed ({summarise(error)})."
    return str(message.get("content") or ""), calls, None


def _call(function: dict[str, Any]) -> dict[str, Any]:
    """Llama 3 calls the arguments `parameters`."""
    name, arguments = function["name"], function.get("arguments", function.get("parameters", {}))
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise TypeError("a call needs a name, and an object of arguments")
    return {"name": name, "arguments": arguments}
