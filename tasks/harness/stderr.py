"""Computes standard errors as lm-eval defines them, with its slow bootstraps vectorised."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from lm_eval.api import metrics
from numpy.typing import NDArray

Array = NDArray[np.float64]

_TEXT_METRICS = ("bleu", "chrf", "chrf++", "ter")


def standard_error(metric: str, aggregate: Callable[..., Any], items: Sequence[Any]) -> float | None:
    if len(items) < 2:
        return None
    if aggregate in _OF_VALUES:
        return _bootstrap_values(_OF_VALUES[aggregate], np.asarray(items, dtype=float))
    if aggregate in _OF_CONFUSION:
        return _bootstrap_confusion(_OF_CONFUSION[aggregate], items)
    # lm-eval draws 100 times for the text metrics, with a fixed seed that we share by calling it.
    estimate = metrics.stderr_for_metric(aggregate, 100 if metric in _TEXT_METRICS else 1000)
    return float(estimate(items)) if estimate else None


def _bootstrap_values(statistic: Callable[[Array], Array], values: Array) -> float:
    """Few samples give heavy tails, which need many draws. Many samples need few."""
    rng = np.random.default_rng(0)
    draws = min(100_000, max(10_000, 50_000_000 // len(values)))
    block = max(1, 2_000_000 // len(values))
    drawn = [statistic(rng.choice(values, (min(block, draws - done), len(values)))) for done in range(0, draws, block)]
    return float(np.concatenate(drawn).std(ddof=1))


def _bootstrap_confusion(statistic: Callable[[Array, list[Any]], Array], pairs: Sequence[Any]) -> float:
    """Resampling (right, predicted) pairs is a multinomial draw over the cells of their confusion matrix."""
    labels = sorted({label for pair in pairs for label in pair})
    cells = np.zeros((len(labels), len(labels)))
    for right, predicted in pairs:
        cells[labels.index(right), labels.index(predicted)] += 1
    draws = np.random.default_rng(0).multinomial(len(pairs), cells.ravel() / len(pairs), size=20_000)
    return float(statistic(draws.reshape(-1, *cells.shape).astype(float), labels).std(ddof=1))


def _ratio(above: Array, below: Array) -> Array:
    ratio: Array = np.divide(above, below, out=np.zeros_like(above), where=below > 0)
    return ratio


def _f1(confusion: Array, labels: list[Any]) -> Array:
    if 1 not in labels:
        return np.zeros(len(confusion))
    yes = labels.index(1)
    return _ratio(2 * confusion[:, yes, yes], confusion[:, yes, :].sum(1) + confusion[:, :, yes].sum(1))


def _matthews(confusion: Array, labels: list[Any]) -> Array:
    right, predicted, total = confusion.sum(2), confusion.sum(1), confusion.sum((1, 2))
    covariance = np.trace(confusion, axis1=1, axis2=2) * total - (right * predicted).sum(1)
    return _ratio(covariance, np.sqrt((total**2 - (right**2).sum(1)) * (total**2 - (predicted**2).sum(1))))


_OF_VALUES: dict[Callable[..., Any], Callable[[Array], Array]] = {
    metrics.perplexity: lambda draws: np.exp(-draws.mean(axis=1)),
    metrics.median: lambda draws: np.sort(draws, axis=1)[:, draws.shape[1] // 2],
    metrics.nanmean: lambda draws: np.nanmean(draws, axis=1),
}
_OF_CONFUSION = {metrics.f1_score: _f1, metrics.matthews_corrcoef: _matthews}
