"""Finds which columns of a user's file hold the question, its choices and its answer."""

import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from evalsweep.tasks.errors import InputError
from evalsweep.tasks.options import ROLES

# A role's own name wins over these. Between two of these there is no telling.
_OTHER_NAMES = {
    "question": "questions questiontext q prompt query problem input instruction stem",
    "answer": "answers answerkey answertext answerindex answeridx correct correctanswer correctoption correctchoice "
    "target label gold goldanswer solution output expected expectedanswer expectedoutput reference groundtruth",
    "choices": "options answerchoices answeroptions endings candidates",
    "context": "passage paragraph article story",
}
_CHOICE = re.compile(r"(?:choice|option|opt|op|answer|ending)(\d\d?|[a-z])(?:text)?|([a-z])")


@dataclass(frozen=True, slots=True)
class Columns:
    question: str
    answer: str
    choices: list[str]
    """One column that holds a list, or a column for each."""
    context: str | None


def key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def fit(names: Sequence[str], given: Mapping[str, str]) -> int:
    """For how many of the question and the answer there is a column."""
    return sum(bool(_candidates(role, names, given)) for role in ("question", "answer"))


def _candidates(role: str, names: Sequence[str], given: Mapping[str, str]) -> list[str]:
    if role in given:
        return [name for name in names if name.strip() == given[role]] or _named(names, [key(given[role])])
    free = [name for name in names if key(name) not in map(key, given.values())]
    found = _named(free, [role]) or _named(free, _OTHER_NAMES[role].split())
    # The A of "Q,A", and not that of "A,B,C,D".
    return found or (_named(free, ["a"]) if role == "answer" and not _named(free, ["b"]) else [])


def _named(names: Sequence[str], keys: Sequence[str]) -> list[str]:
    return [name for name in names if key(name) in keys and key(name)]


def find_columns(path: Path, names: Sequence[str], given: Mapping[str, str]) -> Columns:
    """A role that is given as nothing is left out."""
    has = f"Its columns are {', '.join(filter(None, names))[:200]}"
    found: dict[str, list[str]] = {}
    for role in ROLES:
        parts = given.get(role, "").split(",") if role == "choices" and given.get(role) not in names else []
        if parts[1:]:
            found[role] = [name for part in parts for name in _named(names, [key(part)])]
        elif len(own := _candidates(role, names, given)) > 1:
            raise InputError(
                f"{path} could have its {role} in '{own[0]}' or in '{own[1]}'.", f"Name one: --column {role}={own[0]}"
            )
        else:
            found[role] = own
        if len(found[role]) < max(len(parts[1:]) and len(parts), bool(given.get(role)) or role in ROLES[:2]):
            wanted = f"column '{given[role]}'" if role in given else f"{role} column that is known by its name"
            raise InputError(f"{path} has no {wanted}.", f"{has}. Name it with --column {role}=NAME.")
    if not found["choices"] and "choices" not in given:
        found["choices"] = _lettered(
            path, [name for name in names if name not in (*found["question"], *found["answer"])]
        )
    return Columns(found["question"][0], found["answer"][0], found["choices"], next(iter(found["context"]), None))


def _lettered(path: Path, names: Sequence[str]) -> list[str]:
    """Columns A, B, C, or option_1, option_2, in that order wherever they stand."""
    marks = {match[1] or match[2]: name for name in names if (match := _CHOICE.fullmatch(key(name)))}
    for run in (string.ascii_lowercase, list(map(str, range(27))), list(map(str, range(1, 27)))):
        count = next((place for place, mark in enumerate(run) if mark not in marks), len(run))
        if count > 1:
            if run[count + 1 :] and run[count + 1] in marks:
                raise InputError(f"{path} has the choice '{marks[run[count + 1]]}', but not the one before.", "Add it.")
            return [marks[mark] for mark in run[:count]]
    return []
