"""Tells which GGUF or IRPA files are a checkpoint, and reads what a file's name says."""

import re
from pathlib import Path

SUFFIXES = (".gguf", ".irpa")

_SPLIT = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_PRECISION = re.compile(r"(?:^|[-_.])((?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|B?FP?(?:8|16|32)|MXFP4(?:_MOE)?))$", re.I)
_STEP = re.compile(r"(?:^|[-_.])(?:step|checkpoint|ckpt)[-_=]?(\d{1,15})$", re.IGNORECASE)
_NO_MODEL = re.compile(r"mmproj|(^|[-_.])imatrix\.gguf$|\.rank\d+\.irpa$|^\.", re.IGNORECASE)


def is_single(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def is_model(name: str) -> bool:
    """Tells whether a folder or a glob that holds this file means it."""
    return is_single(name) and not _NO_MODEL.search(name)


def parts(file: str | Path) -> dict[str, str]:
    """Returns a split GGUF's files, or else the one. The keys are ours, so that renaming the files changes no key."""
    name = Path(file).name
    if not (split := _SPLIT.search(name)):
        return {f"model{Path(name).suffix.lower()}": name}
    ends = [f"-{number:05}-of-{split[1]}" for number in range(1, max(1, int(split[1])) + 1)]
    return {f"model{end}.gguf": _SPLIT.sub(end, name) for end in ends}


def first_part(name: str) -> str:
    return next(iter(parts(name).values()))


def read_name(name: str) -> tuple[str, int | None, str]:
    """`math-step500-Q8_0.gguf` is the model `math`, at step 500, in the precision `Q8_0`. Each may be absent."""
    rest = Path(_SPLIT.sub("", name)).stem
    step, precision = None, ""
    if match := _PRECISION.search(rest):
        rest, precision = rest[: match.start()], match[1]
    if match := _STEP.search(rest):
        rest, step = rest[: match.start()], int(match[1])
    return "" if rest.lower() in ("model", "ggml-model") else rest, step, precision
