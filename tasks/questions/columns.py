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
    """Either one column holds a list, or there is a column for each choice."""
    context: str | None


def normalised(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def count_known(names: Sequence[str], chosen: Mapping[str, str]) -> int:
    """Counts for how many of the question and the answer there is a column."""
    return sum(bool(_candidates(role, names, chosen)) for role in ("question", "answer"))


def _candidates(role: str, names: Sequence[str], chosen: Mapping[str, str]) -> list[str]:
    if role in chosen:
        return [name for name in names if name.strip() == chosen[role]] or _named(names, [normalised(chosen[role])])
    free = [name for name in names if normalised(name) not in map(normalised, chosen.values())]
    matches = _named(free, [role]) or _named(free, _OTHER_NAMES[role].split())
    # This takes the A of "Q,A", and not that of "A,B,C,D".
    return matches or (_named(free, ["a"]) if role == "answer" and not _named(free, ["b"]) else [])


def _named(names: Sequence[str], keys: Sequence[str]) -> list[str]:
    return [name for name in names if normalised(name) in keys and normalised(name)]


def find_columns(path: Path, names: Sequence[str], chosen: Mapping[str, str]) -> Columns:
    """Finds the column of each role. `chosen` has those that the user named, where an empty name leaves one out."""
    listing = f"Its columns are {', '.join(filter(None, names))[:200]}"
    by_role: dict[str, list[str]] = {}
    for role in ROLES:
        parts = chosen.get(role, "").split(",") if role == "choices" and chosen.get(role) not in names else []
        if parts[1:]:
            by_role[role] = [name for part in parts for name in _named(names, [normalised(part)])]
        elif len(matches := _candidates(role, names, chosen)) > 1:
            raise InputError(
                f"{path} could have its {role} in '{matches[0]}' or in '{matches[1]}'.",
                f"Name one: --column {role}={matches[0]}",
            )
        else:
            by_role[role] = matches
        is_needed = bool(chosen.get(role)) or role in ("question", "answer")
        if len(by_role[role]) < (len(parts) if parts[1:] else is_needed):
            wanted = f"column '{chosen[role]}'" if role in chosen else f"{role} column that is known by its name"
            raise InputError(f"{path} has no {wanted}.", f"{listing}. Name it with --column {role}=NAME.")
    if not by_role["choices"] and "choices" not in chosen:
        by_role["choices"] = _lettered(
            path, [name for name in names if name not in (*by_role["question"], *by_role["answer"])]
        )
    return Columns(
        by_role["question"][0], by_role["answer"][0], by_role["choices"], next(iter(by_role["context"]), None)
    )


def _lettered(path: Path, names: Sequence[str]) -> list[str]:
    """Returns the columns A, B, C, or option_1, option_2, in that order wherever they stand."""
    marks = {match[1] or match[2]: name for name in names if (match := _CHOICE.fullmatch(normalised(name)))}
    for run in (string.ascii_lowercase, list(map(str, range(27))), list(map(str, range(1, 27)))):
        count = next((place for place, mark in enumerate(run) if mark not in marks), len(run))
        if count > 1:
            if run[count + 1 :] and run[count + 1] in marks:
                raise InputError(f"{path} has the choice '{marks[run[count + 1]]}', but not the one before.", "Add it.")
            return [marks[mark] for mark in run[:count]]
    return []
