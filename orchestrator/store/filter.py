"""Says which results and scores a query means, and turns that into SQL."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Filter:
    """Names are globs. A result must match one name of each kind that is given."""

    models: Sequence[str] = ()
    checkpoints: Sequence[str] = ()
    tasks: Sequence[str] = ()
    superseded: bool = False
    metrics: Sequence[str] = ()
    filters: Sequence[str] = ()
    engines: Sequence[str] = ()
    """Each is a name, or the start of an engine key."""
    variants: Sequence[str] = ()
    """Each is the start of a variant."""
    tags: Sequence[str] = ()
    steps: tuple[int, int | None] | None = None
    since: float | None = None
    until: float | None = None
    tokens_per_step: int | None = None
    """It picks nothing, but places the checkpoints of every model by tokens."""


class Where:
    """Builds a filter's conditions on the tables `results` and `scores`, with their parameters."""

    def __init__(self, wanted: Filter) -> None:
        self._wanted = wanted
        self.parameters: dict[str, Any] = {}

    def results(self) -> list[str]:
        wanted = self._wanted
        first, last = wanted.steps or (None, None)
        bounds = {"step >=": first, "step <=": last, "finished_at >=": wanted.since, "finished_at <": wanted.until}
        tagged = self._like("tag", wanted.tags)
        conditions = [
            "" if wanted.superseded else "results.is_current",
            self._like("results.model", wanted.models),
            _any([self._checkpoint(text) for text in wanted.checkpoints]),
            self._like("results.task", wanted.tasks),
            self._engine(wanted.engines),
            self._like("results.variant", [f"{start}*" for start in wanted.variants]),
            tagged and f"results.id IN (SELECT result_id FROM main.tags WHERE {tagged})",
            *(f"results.{test} {self._bind(value)}" for test, value in bounds.items() if value is not None),
        ]
        return list(filter(None, conditions))

    def scores(self) -> list[str]:
        wanted = self._wanted
        conditions = self._like("scores.metric", wanted.metrics), self._like("scores.filter", wanted.filters)
        return list(filter(None, conditions))

    def _bind(self, value: Any) -> str:
        # An argument that was not UTF-8 matches nothing.
        value = value.encode(errors="replace").decode() if isinstance(value, str) else value
        self.parameters[name := f"p{len(self.parameters)}"] = value
        return f":{name}"

    def _like(self, column: str, patterns: Sequence[str]) -> str:
        # A name that is no pattern can use an index.
        globs = [f"{column} GLOB {self._bind(pattern)}" for pattern in patterns if set(pattern) & set("*?[")]
        return _any([*(f"{column} = {self._bind(pattern)}" for pattern in patterns), *globs])

    def _engine(self, engines: Sequence[str]) -> str:
        starts = [f"{engine}*" for engine in engines if len(engine) >= 4]
        named = _any([self._like("engine", engines), self._like("engine_key", starts)])
        return named and f"results.engine_key IN (SELECT engine_key FROM main.engines WHERE {named})"

    def _checkpoint(self, text: str) -> str:
        """Matches `math@2562`, `math@final`, a name or step alone, or a path. A final `#vllm` names the engine."""
        rest, _, engine = text.rpartition("#")
        on_engine = f"({self._name(rest)} AND {self._engine([engine])})" if rest and engine else ""
        return _any([self._name(text), on_engine])

    def _name(self, text: str) -> str:
        model, at, name = text.rpartition("@")
        named = _any([self._like("results.checkpoint", [name]), self._like("CAST(results.step AS TEXT)", [name])])
        path = os.path.abspath(os.path.expanduser(text))  # noqa: PTH100, PTH111
        paths = [text, f"{text}@main", *([path, f"{path}/*"] if "/" in text or text == "." else [])]
        named = f"({self._like('results.model', [model])} AND {named})" if at else named
        return _any([named, self._like("results.path", paths)])


def _any(conditions: Sequence[str]) -> str:
    present = list(filter(None, conditions))
    return f"({' OR '.join(present)})" if present else ""
