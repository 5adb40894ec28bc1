"""Shortens a sample's prompt, response and target for people to read."""

import json
import math
from typing import Any

from evalsweep.orchestrator.store.queries import Row


def brief(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, list):
        return f"[{', '.join(map(brief, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def start(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def end(text: str, most: int) -> str:
    return text if len(text) <= most else "..." + text[3 - most :]


def response(sample: Row) -> str:
    """Returns the text that was written, or the likeliest choice."""
    responses, requests = sample["responses"], sample["requests"]
    if sample.get("conversation") is not None:
        answers = [turn(message) for message in sample["conversation"] if message["role"] == "assistant"]
        return "\n\n".join(answers)
    if isinstance(responses[0], str):
        return responses[0]
    scored = [place for place, value in enumerate(responses) if isinstance(value, float)]
    if (best := max(scored, key=lambda place: responses[place], default=None)) is None:
        return ""
    choice = f"#{best}{requests[best]['continuation'] or ''} " if len(responses) > 1 else ""
    return f"{choice}(log p {responses[best]:.2f})"


def turn(message: Row) -> str:
    """Returns a message's text, and its tool calls as they would be written in Python."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    written = (
        f"{call['name']}({', '.join(f'{name}={value!r}' for name, value in call['arguments'].items())})"
        for call in calls
    )
    return " ".join(filter(None, [message["content"], *written]))


def both_ends(text: str, most: int) -> str:
    return text if len(text) <= most else start(text, most // 2 + 3) + text[-(most // 2) :]


def target(sample: Row) -> str:
    """Returns the target, with the text of the choice if it is a choice's number."""
    if sample["target"] is None:
        return ""
    text = brief(sample["target"])
    requests = sample["requests"]
    has_choices = len(requests) > 1 and requests[0]["kind"] == "loglikelihood"
    if has_choices and isinstance(sample["target"], int) and text in map(str, range(len(requests))):
        return f"#{text}{requests[int(text)]['continuation']}"
    return text


def metrics(sample: Row) -> str:
    return " ".join(_metric(name, value) for name, value in sample["metrics"].items())


def _metric(name: str, value: Any) -> str:
    """For its perplexities, lm-eval keeps a sample's log-likelihood, and for some also its words or bytes."""
    if name == "perplexity" and isinstance(value, int | float) and value <= 0:
        return f"log-likelihood={brief(value)}"
    is_sum = name in ("word_perplexity", "byte_perplexity", "bits_per_byte") and isinstance(value, list)
    if is_sum and len(value) == 2 and all(isinstance(part, int | float) for part in value) and value[1] > 0:
        nats = -value[0] / value[1]
        value = nats / math.log(2) if name == "bits_per_byte" else math.exp(min(nats, 700))
    return f"{name}={brief(value)}"
