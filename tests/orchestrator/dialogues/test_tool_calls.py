"""Each family's calls are read by transformers' parser, with the response template that fits the chat template."""

import pytest

from evalsweep.orchestrator.plan import tool_calls
from evalsweep.tasks.errors import Unsuited
from evalsweep.workers.encoding import Encoder
from support import tiny

CALLS = [{"name": "math.add", "arguments": {"a": 1, "b": "two"}}, {"name": "stop", "arguments": {}}]
TOOLS = [
    {"type": "function", "function": {"name": "math.add", "parameters": {"properties": {"a": {"type": "integer"}}}}}
]
EACH = "{% for call in m.tool_calls %}{% set f = call.function %}FORM{% endfor %}"
XML = "{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n{{ v }}\n</parameter>{% endfor %}"
FORMS = {
    "hermes": EACH.replace("FORM", "<tool_call>\n{{ f | tojson }}\n</tool_call>"),
    "xml": EACH.replace("FORM", f"<tool_call>\n<function={{{{ f.name }}}}>{XML}</function>\n</tool_call>"),
    "mistral": "[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}",
    "newer mistral": EACH.replace("FORM", "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
    "llama": EACH.replace("FORM", '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
}


def encoder_of(form, tools="{{ tools | tojson }}"):
    tokenizer = tiny.build_tokenizer()
    tokenizer.chat_template = (
        f"{tools}{{% for m in messages %}}[{{{{ m.role }}}}]{{% if m.tool_calls %}}{form}"
        "{% else %}{{ m.content }}{% endif %}</s>{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    return Encoder(tokenizer)


@pytest.mark.parametrize("family", FORMS)
def test_calls_that_a_template_writes_are_read_back_and_broken_ones_are_counted(family):
    encoder, calls = encoder_of(FORMS[family]), CALLS[: 1 if family == "llama" else 2]
    template = tool_calls.find_template(encoder.tokenizer, "llama", encoder.chat)
    message = {"role": "assistant", "content": "", "tool_calls": [{"function": call} for call in calls]}
    written = encoder.chat([message], tools=TOOLS).split("[assistant]")[1].removesuffix("</s>")
    assert tool_calls.parse(template, written, TOOLS) == ("", calls, None)
    assert tool_calls.parse(template, "No tool fits.", TOOLS) == ("No tool fits.", [], None)
    if family != "xml":
        _, found, fault = tool_calls.parse(template, written.replace("1", "1,,"), TOOLS)
        assert not found and "could not be parsed" in fault


def test_tokenizers_own_response_template_is_taken_and_an_unknown_form_is_refused():
    encoder = encoder_of(EACH.replace("FORM", "CALL {{ f.name }} {{ f.arguments }}"))
    with pytest.raises(Unsuited, match="no parser for the tool calls"):
        tool_calls.find_template(encoder.tokenizer, "llama", encoder.chat)
    encoder.tokenizer.response_template = {"fields": "its own"}
    assert tool_calls.find_template(encoder.tokenizer, "llama", encoder.chat) == {"fields": "its own"}
    encoder = encoder_of(FORMS["hermes"], tools="")
    with pytest.raises(Unsuited, match="leaves tools out"):
        tool_calls.find_template(encoder.tokenizer, "llama", encoder.chat)
