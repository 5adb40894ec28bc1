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
    "baseline": "",
}
# These count only where there is none of the above.
_LAST_RESORTS = {"answer": "response completion ideal chosen rewardmodel"}
_CONVERSATIONS = ("messages", "conversation", "conversations")
_CHOICE = re.compile(r"(?:choice|option|opt|op|answer|ending)(\d\d?|[a-z])(?:text)?|([a-z])")


@dataclass(frozen=True, slots=True)
class Columns:
    question: list[str]
    """Several columns are joined, as an instruction is with its input."""
    answer: str | None
    """Only a conversation can do without."""
    choices: list[str]
    """Either one column holds a list, or there is a column for each choice."""
    context: list[str]
    baseline: str | None = None
    """It holds another model's answers, for a judge to compare with."""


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
    matches = matches or _named(free, _LAST_RESORTS.get(role, "").split())
    # This takes the A of "Q,A", and not that of "A,B,C,D".
    return matches or (_named(free, ["a"]) if role == "answer" and not _named(free, ["b"]) else [])


def _named(names: Sequence[str], keys: Sequence[str]) -> list[str]:
    return [name for name in names if normalised(name) in keys and normalised(name)]


def find_columns(
    path: Path,
    names: Sequence[str],
    chosen: Mapping[str, str],
    conversations: Sequence[str] = (),
    *,
    needs_answer: bool = True,
) -> Columns:
    """Finds the column of each role. `chosen` has those that the user named, where an empty name leaves one out.

    The columns in `conversations` hold turns.
    """
    by_role = {role: _of_role(path, role, names, chosen) for role in ROLES}
    if "question" not in chosen and not set(by_role["question"]) & set(conversations):
        # Beside whole conversations, a column of prompts that has no answers only repeats their first turns.
        whole = _named(conversations, _CONVERSATIONS) or ([] if by_role["question"] else list(conversations))
        if whole and not (by_role["question"] and by_role["answer"]):
            by_role["question"] = whole[:1]
    is_chat = bool(by_role["question"]) and by_role["question"][0] in conversations
    if is_chat and "answer" not in chosen:
        by_role["answer"] = _answer_of_conversation(path, names, by_role["question"][0], by_role["answer"])
    needed = ("question", "answer") if needs_answer and not is_chat else ("question",)
    for role in ROLES:
        if not by_role[role] and (chosen.get(role) or role in needed):
            raise _no_column(path, role, names, chosen)
    if not by_role["choices"] and "choices" not in chosen:
        by_role["choices"] = _lettered(
            path, [name for name in names if name not in (*by_role["question"], *by_role["answer"])]
        )
    answer, baseline = (next(iter(by_role[role]), None) for role in ("answer", "baseline"))
    return Columns(by_role["question"], answer, by_role["choices"], by_role["context"], baseline)


def _answer_of_conversation(path: Path, names: Sequence[str], question: str, found: list[str]) -> list[str]:
    """Beside a conversation, a column such as `label` more often says what kind it is, or whether it is good."""
    if found == [question]:
        return []
    if not found or normalised(found[0]) != "label":
        return found
    others = _named(names, _LAST_RESORTS["answer"].split())
    raise InputError(
        f"{path} could have its answer in '{found[0]}' or in the assistant's last turn.",
        f"Name one: --column answer={found[0]}, or for that turn --column answer={next(iter(others), '')}",
    )


def _of_role(path: Path, role: str, names: Sequence[str], chosen: Mapping[str, str]) -> list[str]:
    parts = chosen.get(role, "").split(",") if role != "answer" and chosen.get(role) not in names else []
    if parts[1:]:
        found = [name for part in parts for name in _named(names, [normalised(part)])]
        return found if len(found) >= len(parts) else []
    matches = _candidates(role, names, chosen)
    if role == "question" and sorted(map(normalised, matches)) == ["input", "instruction"]:
        return sorted(matches, key=normalised, reverse=True)
    if matches[1:]:
        joined = f" To ask with both: --column {role}={','.join(matches)}" if role in ("question", "context") else ""
        raise InputError(
            f"{path} could have its {role} in '{matches[0]}' or in '{matches[1]}'.",
            f"Name one: --column {role}={matches[0]}{joined and '.'}{joined}",
        )
    return matches


def _no_column(path: Path, role: str, names: Sequence[str], chosen: Mapping[str, str]) -> InputError:
    wanted = f"column '{chosen[role]}'" if role in chosen else f"{role} column that is known by its name"
    remedy = f"Its columns are {', '.join(filter(None, names))[:200]}. Name it with --column {role}=NAME."
    if role == "answer" and role not in chosen:
        remedy += " Without one, a --judge can rate the answers."
    if not chosen and "json" not in path.suffix.lower() and path.suffix.lower() != ".parquet":
        choices = f" --column choices={','.join(map(str, range(2, len(names))))}" if len(names) > 3 else ""
        remedy += (
            f"\nIf its first line is no header, number them: --column question=1{choices} --column answer={len(names)}"
        )
    return InputError(f"{path} has no {wanted}.", remedy)


def without_header(rows: Sequence[Sequence[str]], chosen: Mapping[str, str]) -> list[str] | None:
    """Returns names for the columns, if the first of these rows is no header."""
    if not rows or len(first := [cell.strip() for cell in rows[0]]) < 2:
        return None
    numbers = [part for name in chosen.values() for part in name.split(",") if part]
    if numbers and all(part.isdecimal() for part in numbers) and not set(numbers) <= set(first):
        return [str(number) for number in range(1, max(map(len, rows)) + 1)]
    # As the original MMLU has it: a question, its choices, and the right one's letter.
    letters = list(string.ascii_uppercase[: len(first) - 2])
    if chosen or len(letters) < 2 or not all(len(row) == len(first) and row[-1].strip() in letters for row in rows):
        return None
    # An id before the question, or a subject among the choices, would shift every column.
    has_ids = all(re.fullmatch(r"[\w.-]+", row[0].strip()) for row in rows)
    constant = sum(len({row[place] for row in rows}) == 1 for place in range(1, len(first) - 1))
    is_doubtful = has_ids or (len(rows) > 2 and 0 < constant < len(letters))
    return None if is_doubtful or count_known(first[:1], {}) else ["question", *letters, "answer"]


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
