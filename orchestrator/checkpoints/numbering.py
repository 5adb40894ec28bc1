"""Reads what a checkpoint's name says of its place in the training, such as `stage2-step1000-tokens4B`."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

_AMOUNT = r"(?P<number>\d{1,15}(?:\.\d+)?)(?P<scale>[kmbt])?"
_SCALES = {"k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_START = r"(?:(?<![a-z])|(?-i:(?<=[a-z])(?=[A-Z])))"
_COUNT = r"(?P<number>\d{1,3}(?:_\d{3})*_000|\d{1,15}|\d+\.\d+(?=[km]))(?P<scale>[km])?"
# A number is no count if it goes on as a version or a size does: 3.5, 7b.
_END = r"(?!\d|\.\d|[a-z](?![a-z]))"
# Within a unit, the earlier form wins: `sft-1000steps-checkpoint-500` is at step 500.
_FORMS = {
    "steps": (
        r"(?:checkpoint|(?:global[-_]?)?step)[-_=]?(?P<number>\d{1,15})(?P<scale>)$",
        rf"(?:(?:global|train(?:ing)?)[-_]?)?steps?[-_=.]?{_COUNT}{_END}",
        rf"{_START}(?:iter(?:ation)?s?|updates?|(?<=\d-)ba)[-_=]?{_COUNT}{_END}",
        rf"(?<![\d.]){_COUNT}[-_]?(?:steps|iters|iterations|updates)(?![a-z])",
        rf"(?:checkpoint|{_START}ch?kpt)[-_=]?(?!\d{{4}}-\d\d-\d\d|\d\d?_\d+$){_COUNT}{_END}",
        rf"^(?:model[-_](?=\d\d)|hf[-_]|(?=\d+k?(?:[-_]hf)?$)){_COUNT}(?:[-_]hf)?$",
    ),
    "tokens": (
        rf"{_START}tok(?:en)?s[-_=]?{_AMOUNT}(?![\da-z])",
        rf"(?<![\d.]){_AMOUNT}[-_]?tok(?:en)?s?(?![a-z])",
    ),
    "samples": (rf"{_START}samples[-_=]?{_AMOUNT}(?![\da-z])",),
    "epochs": (
        rf"{_START}(?:epochs?[-_=]?|ep[-_=]?)(?P<number>\d{{1,6}}(?:\.\d+)?)(?P<scale>)(?![\da-z])",
        r"(?<![\d.])(?P<number>\d{1,6}(?:\.\d+)?)(?P<scale>)[-_]?epochs?(?![a-z])",
    ),
}
UNITS = tuple(_FORMS)
"""A run is counted in the first of these that one of its checkpoints has."""

_STAGE = re.compile(rf"{_START}(?:stage|phase|round)[-_=]?(?P<number>\d+)", re.IGNORECASE)
_AVERAGE = re.compile(r"(?<![a-z])(?:ema|swa)(?![a-z])", re.IGNORECASE)
# These differ between the checkpoints of one run.
_NOISE = re.compile(
    r"(?<![a-z])(?:(?:val|eval|train)[-_]?)?(?:loss|acc|accuracy|ppl|reward|score)[-_=]?-?\d+(?:\.\d+)?"
    r"|[a-z]\w*=-?\d+\.\d+"
    r"|\d{4}-?\d\d-?\d\d(?:[-_T]\d\d[-_:]?\d\d(?:[-_:]?\d\d)?)?",
    re.IGNORECASE,
)
_FILLERS = re.compile(
    r"(?:(?:^|[-_.=]+)(?:model|checkpoint|ckpt|hf|best|last|latest|final|merged|adapter|weights|save|ema|swa|at))+$",
    re.IGNORECASE,
)
_SEPARATORS = "-_.= "


@dataclass(frozen=True, slots=True)
class Numbering:
    counts: dict[str, Decimal]
    """It has the name's number in each unit, and is empty for a name such as `final`."""
    prefix: str = ""
    """This text precedes the first number, apart from a stage, a date or a loss."""
    branch: str = ""
    """A later stage, or an average of weights, is not on the run's own curve."""

    @property
    def stem(self) -> str:
        """Returns the prefix without words that any run might use: `llama` of `llama-checkpoint`."""
        return _FILLERS.sub("", self.prefix)

    def count(self, unit: str) -> int | None:
        number = self.counts.get(unit)
        return None if number is None or number % 1 or number >= 2**63 else int(number)


@functools.lru_cache(4096)
def read(name: str, pattern: str | None = None) -> Numbering:
    """Reads a folder's or a revision's name. The user's pattern, where it matches, replaces our own forms."""
    if pattern and (match := _expression(pattern).fullmatch(name)):
        return Numbering({"steps": Decimal(match["step"])}, branch=match.groupdict().get("run") or "")
    counts, starts = {}, []
    for unit, forms in _FORMS.items():
        matches = [match for form in forms if (match := re.search(form, name, re.IGNORECASE))]
        if matches:
            counts[unit] = Decimal(matches[0]["number"]) * _SCALES.get((matches[0]["scale"] or "").lower(), 1)
            starts.append(matches[0].start())
    if not counts:
        return Numbering({})
    prefix, branches = _NOISE.sub("", name[: min(starts)]), []
    if stage := _STAGE.search(prefix):
        prefix, words = prefix[: stage.start()], _FILLERS.sub("", prefix[stage.start() :].strip(_SEPARATORS))
        branches.append("" if int(stage["number"]) == 1 and words == stage[0] else words)
    elif (stage := _STAGE.search(name)) and int(stage["number"]) != 1:
        branches.append(stage[0])
    branches += _AVERAGE.findall(name)[:1]
    return Numbering(counts, prefix.strip(_SEPARATORS), "-".join(filter(None, branches)))


def _expression(pattern: str) -> re.Pattern[str]:
    fields = {"{step}": r"(?<!\d)(?P<step>\d{1,15})(?!\d)", "{run}": "(?P<run>.+?)", "*": ".*?"}
    return re.compile("".join(fields.get(part) or re.escape(part) for part in re.split(r"(\{\w+\}|\*)", pattern)))


def is_average(name: str) -> bool:
    return bool(_AVERAGE.search(name))


def natural_order(name: str) -> tuple[bool, list[tuple[str, Decimal]]]:
    """Returns a key that puts `v2` before `v10`, and `final` after both."""
    parts = re.findall(r"(\D*)(\d+(?:\.\d+)?|$)", name)
    is_end = bool(re.search(r"(?<![a-z])(final|last|latest)(?![a-z])", name, re.IGNORECASE))
    return is_end, [(text, Decimal(number or -1)) for text, number in parts]


def suggest_pattern(names: Sequence[str]) -> str | None:
    """Returns a pattern that takes the last number that differs between the names, if they are alike otherwise."""
    pieces = [re.split(r"(\d+)", name) for name in names]
    if len({tuple(piece[::2]) for piece in pieces}) > 1 or len(pieces[0]) < 2:
        return None
    varying = [place for place, column in enumerate(zip(*pieces, strict=True)) if len(set(column)) > 1]
    fields = dict.fromkeys(varying, "*") | {max(varying, default=len(pieces[0]) - 2): "{step}"}
    return "".join(fields.get(place, piece) for place, piece in enumerate(pieces[0]))
