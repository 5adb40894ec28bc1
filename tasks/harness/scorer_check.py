"""Refuses a task whose metrics or scorer could not be loaded, which lm-eval would notice only after all the work."""

import ast
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from types import MethodWrapperType
from typing import Any

from lm_eval.api.task import ConfigurableTask

from evalsweep.tasks.errors import HUB_CODE_REMEDY, InputError

# For these kinds of task lm-eval computes a fixed set, and leaves out any other metric without a word.
_FIXED_METRICS = {
    "loglikelihood": ("perplexity", "acc"),
    "loglikelihood_rolling": ("word_perplexity", "byte_perplexity", "bits_per_byte"),
    "multiple_choice": (
        *("acc", "acc_norm", "acc_bytes", "acc_mutual_info"),
        *("f1", "mcc", "exact_match", "brier_score", "likelihood"),
    ),
}


def check(built: Any) -> list[str]:
    """Raises `InputError`, or returns the metrics that the task names but will not get. No scorer is run."""
    metrics, aggregations = (getattr(built, name, {}) for name in ("_metric_fn_list", "_aggregation_list"))
    is_standard = type(built).process_results is ConfigurableTask.process_results and not built.config.process_results
    fixed = _FIXED_METRICS.get(built.OUTPUT_TYPE) if is_standard else None
    left_out = [name for name in metrics if fixed and name not in fixed]
    if fixed and metrics and len(left_out) == len(metrics):
        raise InputError(
            f"a {built.OUTPUT_TYPE} task cannot have the metric {left_out[0]}.", f"Use {', '.join(fixed)}."
        )
    for name, metric in metrics.items():
        if is_standard and not fixed and metric is None:
            raise InputError(
                f"its metric {name} cannot be loaded: neither lm-eval nor `evaluate` could supply it.",
                f"Correct the name, or install what it needs. {HUB_CODE_REMEDY}",
            )
        if name in aggregations and aggregations[name] is None and name not in left_out:
            raise InputError(
                f"its metric {name} has no aggregation that lm-eval knows.", "Give it `aggregation: mean`."
            )
    filters = [step.get("filter_fn") for entry in built.config.filter_list or () for step in entry.get("filter") or ()]
    scorer = built.config.process_results or (None if is_standard else type(built).process_results)
    seen: set[Any] = set()
    for function in (scorer, *metrics.values(), *aggregations.values(), *filters):
        _check_function(function, seen)
    return left_out


def _check_function(function: Any, seen: set[Any]) -> None:
    """Checks what a function loads on every call, and so on through the functions that it calls."""
    if isinstance(function, MethodWrapperType):  # lm-eval keeps a metric's `__call__`.
        function = function.__self__
    if not inspect.isfunction(function) or function in seen:
        return
    seen.add(function)
    try:
        source = textwrap.dedent(inspect.getsource(function))
        definition = ast.parse(source).body[0]
    except (OSError, SyntaxError):  # Its source may be gone, or be part of a longer line.
        return
    if isinstance(definition, ast.FunctionDef) and "sys.path" not in source:
        for node in _always_reached(definition):
            _check_node(node, function, lambda called: _check_function(called, seen))


def _always_reached(definition: ast.FunctionDef) -> Iterator[ast.AST]:
    simple = ast.Import | ast.ImportFrom | ast.Assign | ast.AnnAssign | ast.Expr | ast.Return
    return (node for statement in definition.body if isinstance(statement, simple) for node in ast.walk(statement))


def _check_node(node: ast.AST, function: Any, follow: Callable[[Any], None]) -> None:
    modules = []
    match node:
        case ast.Import(names=names):
            modules = [alias.name for alias in names]
        case ast.ImportFrom(module=str(module), level=0):
            modules = [module]
        case ast.Call(func=ast.Attribute(value=ast.Name(id="evaluate"), attr="load"), args=[ast.Constant(), *_]):
            import evaluate

            evaluate.load(*(part.value for part in node.args if isinstance(part, ast.Constant)))
        case ast.Call(func=ast.Name(id=name)):
            if getattr(called := function.__globals__.get(name), "__globals__", None) is function.__globals__:
                follow(called)
    for package in (module.partition(".")[0] for module in modules):
        if package not in sys.modules and not find_spec(package):
            raise InputError(
                f"its scorer {function.__name__} imports {package}, which cannot be found.",
                "Install it, or put its folder on PYTHONPATH.",
            )
