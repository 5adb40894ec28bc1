"""Checks what the engine gave against what transformers gave. Every failure ends with its remedy."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from evalsweep.orchestrator.single.verify.engine_side import Measurement
from evalsweep.orchestrator.single.verify.reference import ReferenceAnswer

TURNED_OFF = "enable_prefix_caching is false"

_TOLERANCES = {"float32": 0.002, "float16": 0.02}
_COARSEST_TOLERANCE = 0.1
# One request may be further off than the mean, as when rounding picks another expert.
_OUTLIER = 5
_REPORT = "report this output as a bug"


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    ok: bool
    detail: str


def make_check(name: str, ok: bool, detail: str, remedy: str) -> Check:
    return Check(name, ok, detail if ok else f"{detail} {remedy}")


class OutputChecker:
    """Compares an engine's output with that of transformers, within a tolerance that suits the dtype."""

    def __init__(self, engine: str, dtype: str, *, is_quantised: bool) -> None:
        self._tolerance = _COARSEST_TOLERANCE if is_quantised else _TOLERANCES.get(dtype, _COARSEST_TOLERANCE)
        self._dtype = f"quantised {dtype}" if is_quantised else dtype
        self._engine = engine
        alternatives = ["--engine-arg dtype=float32"] if dtype != "float32" else []
        alternatives += ["--engine-arg enable_prefix_caching=false" if engine == "hf" else "--engine hf"]
        self._remedy = f"Do not sweep with these settings. Verify with {' or '.join(alternatives)}, and {_REPORT}."

    def loglikelihoods(self, measured: Measurement, expected: Sequence[float]) -> Check:
        errors = _errors(measured, expected)
        detail = (
            f"{len(errors)} choices differ from transformers by {statistics.fmean(errors):.1e} a token on average and "
            f"{max(errors):.1e} at most, where {self._dtype} may by {self._tolerance:g} and "
            f"{_OUTLIER * self._tolerance:g}."
        )
        return make_check("loglikelihoods", self._are_small(errors), detail, self._remedy)

    def greedy_text(self, answers: Sequence[Measurement], expected: Sequence[ReferenceAnswer]) -> Check:
        pairs = [(answer.responses[0].text, reference) for answer, reference in zip(answers, expected, strict=True)]
        differing = [(text, reference) for text, reference in pairs if text != reference.text]
        limit = _OUTLIER * self._tolerance
        wrong = [
            (text, reference) for text, reference in differing if reference.gap is None or not reference.gap <= limit
        ]
        detail = f"{len(pairs) - len(differing)} of {len(pairs)} answers are those of transformers."
        if wrong:
            detail += f" One is {wrong[0][0]!r}, not {wrong[0][1].text!r}."
        elif differing:
            detail += " The rest part from them at a near tie, which rounding decides."
        return make_check("greedy_text", not wrong, detail, self._remedy)

    def prefix_sharing(self, timed: Measurement, reason_off: str | None) -> Check:
        saved = timed.unshared - timed.computed
        if reason_off or saved <= 0:
            other = "Use --engine vllm" if self._engine == "hf" else f"Use --engine hf, and {_REPORT}"
            remedy = "Leave that out." if reason_off == TURNED_OFF else f"Scores are right, but slow. {other}."
            return make_check("prefix_sharing", False, f"It is off: {reason_off or 'it saved no tokens'}.", remedy)
        detail = f"It saves {saved / timed.unshared:.0%}: {timed.computed:,} tokens computed of {timed.unshared:,}."
        return Check("prefix_sharing", True, detail)

    def weight_swap(
        self, first: Measurement, there: Measurement, back: Measurement, expected: Sequence[float]
    ) -> str | None:
        """Returns the fault, if there is one. `expected` is what transformers gives for the other weights."""
        before = [_logprob(response.logprob) for response in first.responses]
        errors = _errors(there, expected)
        # In half precision a small change lies within the tolerance, so the swap must also have moved towards it.
        if not self._are_small(errors) or sum(errors) >= sum(_errors(first, expected)):
            return f"After a swap it differs from transformers by up to {max(errors):.1e} a token."
        if not self._are_small(errors := _errors(back, before)):
            return f"After a swap back it differs from its start by up to {max(errors):.1e} a token."
        return None

    def long_prompt(self, measured: Measurement, expected: float, window: int, reason_whole: str | None) -> Check:
        (error,) = _errors(measured, [expected])
        detail = (
            f"A prompt that fills the window of {window:,} took {measured.seconds:.1f} s, and differs from "
            f"transformers by {error:.1e} a token."
        )
        if not error <= _OUTLIER * self._tolerance:
            return make_check("long_prompt", False, detail, self._remedy)
        detail += f" It was read whole: {reason_whole}." if reason_whole else ""
        return make_check("long_prompt", not reason_whole, detail, "Use --engine vllm for long prompts.")

    def _are_small(self, errors: Sequence[float]) -> bool:
        return statistics.fmean(errors) <= self._tolerance and max(errors) <= _OUTLIER * self._tolerance


def _errors(measured: Measurement, expected: Sequence[float]) -> list[float]:
    """Returns each error over the root of its tokens, since independent rounding errors add up at that rate."""
    return [
        abs(_logprob(response.logprob) - value) / math.sqrt(max(1, response.tokens))
        for response, value in zip(measured.responses, expected, strict=True)
    ]


def _logprob(value: float | None) -> float:
    return math.nan if value is None else value
