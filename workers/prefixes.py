"""Finds what texts begin with in common, so that a few-shot block or a question is tokenised once."""

from collections.abc import Iterable, Sequence

TAIL_CHARACTERS = 160
"""This much of a prefix is tokenised again, together with the text that follows it."""
SHORTEST_PREFIX = 2 * TAIL_CHARACTERS

_OVERLAP_TOKENS = 6


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the length of their common prefix. Bisecting on slices keeps the comparisons in C."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def shared_prefixes(texts: Iterable[str]) -> dict[str, str]:
    """Maps each text to a prefix that it shares with its neighbours. One that shares little is its own prefix."""
    runs: list[tuple[str, list[str]]] = []
    for text in sorted(texts):
        length = shared_length(runs[-1][0], text) if runs else 0
        if length >= max(SHORTEST_PREFIX, len(text) // 3):
            runs[-1][1].append(text)
            runs[-1] = text[:length], runs[-1][1]
        else:
            runs.append((text, [text]))
    return {text: prefix for prefix, members in runs for text in members}


def splice(prefix: list[int], tail: list[int], longer_tail: list[int]) -> list[int] | None:
    """Returns the tokens of a prefix and the text after it, or None if they cannot be told from these.

    `tail` is the prefix's last characters, tokenised alone, and `longer_tail` is those with the text after them.
    Cutting changes the tail's first tokens, and adding text changes its last. Where tokens between them are the same in
    all three, no merge of byte-pair encoding reaches across, so what lies on either side can be joined.
    """
    kept = shared_length(tail, longer_tail)
    changed = len(tail) - kept
    if kept < _OVERLAP_TOKENS or tail[kept - _OVERLAP_TOKENS :] != prefix[-changed - _OVERLAP_TOKENS :]:
        return None
    return prefix[: len(prefix) - changed] + longer_tail[kept:]
