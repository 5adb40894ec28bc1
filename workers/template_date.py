"""Shows chat templates a fixed date, so that a prompt is the same on whichever day it is written."""

import datetime
import string
from typing import Any

_DATE = datetime.datetime(2025, 1, 1)
_DIRECTIVES = [f"%{flag}{letter}" for flag in ("", "-") for letter in string.ascii_letters]

# transformers passes a template plain data alone, so the function is replaced in the template's own language.
_MACRO = """\
{% macro strftime_now(format) %}
    {% for part in format.split("%%") %}
        {% set date = namespace(text=part) %}
        {% for directive, text in fixed_date.items() if directive in part %}
            {% set date.text = date.text.replace(directive, text) %}
        {% endfor %}
        {{- date.text ~ ("" if loop.last else "%") -}}
    {% endfor %}
{% endmacro %}
"""


def fixed_date_settings(template: str) -> dict[str, Any]:
    """Returns the arguments for `apply_chat_template` under which this template's `strftime_now` gives our date."""
    if "strftime_now" not in template:
        return {}
    texts = {directive: _DATE.strftime(directive) for directive in _DIRECTIVES}
    return {"chat_template": _MACRO + template, "fixed_date": texts}
