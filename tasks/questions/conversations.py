"""Reads rows that are conversations, as fine-tuning data is. The assistant's last turn is the answer."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from evalsweep.tasks import reasoning
from evalsweep.tasks.errors import InputError

Turn = dict[str, str]

_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant")


def is_conversation(cell: Any) -> bool:
    first = cell[0] if isinstance(cell, list) and cell else None
    return isinstance(first, dict) and (first.keys() >= {"role", "content"} or first.keys() >= {"from", "value"})


def turns(where: str, cell: Any) -> list[Turn]:
    """Returns the turns in the form that chat templates take."""
    if not is_conversation(cell) or not all(isinstance(turn, dict) for turn in cell):
        raise InputError(f"{where} is no conversation, as the other rows are.", 'Write it as [{"role":, "content":}].')
    found = []
    for turn in cell:
        role, content = str(turn.get("role") or turn.get("from")), turn.get("content", turn.get("value"))
        if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            content = "".join(str(part.get("text")) for part in content)
        if role.lower() not in _ROLES or turn.get("tool_calls") or not isinstance(content, str):
            raise InputError(
                f"{where} has a turn of '{role[:20]}' that is not text from the system, the user or the assistant.",
                "Remove the conversations that have tools or images.",
            )
        found.append({"role": _ROLES[role.lower()], "content": content})
    return found


def split(where: str, asked: Sequence[Turn], answers: list[str]) -> tuple[list[Turn], list[str]]:
    """Returns the turns before the answer, and the answers. Those of a column of their own win over the last turn."""
    *before, last = asked
    if last["role"] == "assistant":
        asked, answers = before, answers or [last["content"].strip()]
    answers = list(map(after_reasoning, answers))
    if not answers or not answers[0]:
        raise InputError(
            f"{where} has a conversation that does not end with the assistant's answer.",
            "Add that turn, name the answer's column with --column answer=NAME, or have a --judge rate the answers.",
        )
    if not asked or asked[-1]["role"] != "user":
        raise InputError(f"{where} has no turn of the user before the assistant's answer.", "Add one.")
    return list(asked), answers


def after_reasoning(answer: str) -> str:
    """Only what follows a model's reasoning is scored, so only that can be expected."""
    marks = reasoning.opened_by(answer)
    return answer.rpartition(marks.end if marks else reasoning.USUAL.end)[2].strip()


def prompt(
    doc: Mapping[str, Any],
    examples: Sequence[Mapping[str, Any]],
    system: str | None,
    template: Callable[..., str] | None,
) -> str:
    """Writes the conversation after the examples' turns. Without a chat template it is a transcript."""
    instructions = [system, *(turn["content"] for turn in doc["turns"][:1] if turn["role"] == "system")]
    messages = [{"role": "system", "content": text}] if (text := "\n\n".join(filter(None, instructions))) else []
    for example in examples:
        messages += [turn for turn in example["turns"] if turn["role"] != "system"]
        messages.append({"role": "assistant", "content": example["answer"]})
    messages += doc["turns"][doc["turns"][0]["role"] == "system" :]
    return template(messages) if template else transcript(messages)


def transcript(messages: Sequence[Turn]) -> str:
    return "".join(f"{turn['role'].title()}: {turn['content']}\n" for turn in messages) + "Assistant:"
