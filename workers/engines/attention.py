"""Attends over keys and values that we keep ourselves, through transformers' attention interface."""

import contextvars
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from evalsweep.workers.prefixes import shared_length

NAME = "evalsweep"

Layers = dict[int, tuple[Tensor, Tensor]]
"""Maps the identity of each attention module to its keys and values."""

_ROW_GROWTH = 128


class _Attender(Protocol):
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor: ...


_current: contextvars.ContextVar[_Attender] = contextvars.ContextVar("attender")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: object, **settings: Any
) -> tuple[Tensor, None]:
    if any(settings.get(name) is not None for name in ("softcap", "s_aux", "sinks", "position_bias")):
        raise NotImplementedError("its attention is not the plain kind")
    return _current.get().attend(id(module), query, key, value, settings.get("scaling")), None


AttentionInterface.register(NAME, _attention)


def _forward(body: Any, attender: _Attender, tokens: list[list[int]], positions: list[list[int]]) -> Tensor:
    reset = _current.set(attender)
    try:
        inputs, places = (torch.tensor(rows, device=body.device) for rows in (tokens, positions))
        hidden: Tensor = body(input_ids=inputs, position_ids=places, use_cache=False).last_hidden_state
    finally:
        _current.reset(reset)
    return hidden


class PrefixTree:
    """Runs sequences packed into one row, each only from where it parts from the one before.

    Given in sorted order, they are a depth-first walk of their prefix tree. Every distinct token is then computed once,
    and only the latest sequence's keys and values need to be kept.
    """

    def __init__(self, body: Any, queries_at_once: int) -> None:
        self._body = body
        self._queries_at_once = queries_at_once
        self.path: list[int] = []
        self.layers: Layers = {}
        """These belong to the path, and are each shaped (heads, tokens, size)."""
        self._hidden: Tensor | None = None
        self._groups: list[tuple[slice, Tensor, Tensor]] = []
        self._kept = torch.empty(0)

    def run(self, sequences: Sequence[list[int]]) -> tuple[Tensor, list[Tensor], int]:
        """Returns final hidden states, each sequence's rows among them, and the number of tokens computed."""
        path, slots = self.path, torch.arange(len(self.path))
        tokens: list[int] = []
        positions: list[int] = []
        pieces, rows = [], []
        for sequence in sequences:
            if (shared := shared_length(path, sequence)) < len(sequence):
                first = len(self.path) + len(tokens)
                path, slots = sequence, torch.cat([slots[:shared], torch.arange(first, first + len(sequence) - shared)])
                tokens += sequence[shared:]
                positions += range(shared, len(sequence))
                pieces.append((shared, slots))
            rows.append(slots[: len(sequence)])
        hidden = self._hidden
        if tokens:
            self._groups, self._kept = self._group(pieces), slots
            new = _forward(self._body, self, [tokens], [positions])[0]
            hidden = new if hidden is None else torch.cat([hidden, new])
            self.path, self._hidden = path, hidden[slots]
        assert hidden is not None
        return hidden, rows, len(tokens)

    def resume(self, path: list[int], layers: Layers) -> int:
        """Goes on from keys and values that were kept without their hidden states, which read as NaN.

        Returns how much of the path has those. `cut` it to that length before running anything but its continuation.
        """
        assert self._hidden is not None
        known = shared_length(self.path, path)
        unknown = self._hidden.new_full((len(path) - known, self._hidden.shape[1]), torch.nan)
        self.path, self.layers, self._hidden = path, layers, torch.cat([self._hidden[:known], unknown])
        self.cut(len(path))
        return known

    def cut(self, length: int) -> None:
        assert self._hidden is not None
        self.path, self._hidden = self.path[:length], self._hidden[:length]
        self.layers = {layer: (key[:, :length], value[:, :length]) for layer, (key, value) in self.layers.items()}

    def _group(self, pieces: Sequence[tuple[int, Tensor]]) -> list[tuple[slice, Tensor, Tensor]]:
        """Cuts the new tokens into runs. Each gets the slots that any of its tokens may see, and a mask over them."""
        runs: list[list[tuple[int, Tensor]]] = [[]]
        room = self._queries_at_once
        for start, slots in pieces:
            while start < len(slots):
                if not room:
                    runs.append([])
                    room = self._queries_at_once
                end = min(len(slots), start + room)
                runs[-1].append((start, slots[:end]))
                room, start = room - (end - start), end
        groups, first = [], 0
        for run in runs:
            seen = torch.unique(torch.cat([slots for _, slots in run]))
            masks = []
            for start, slots in run:
                place = torch.full((len(seen),), len(slots))
                place[torch.searchsorted(seen, slots)] = torch.arange(len(slots))
                masks.append(place[None] <= torch.arange(start, len(slots))[:, None])
            mask = torch.cat(masks)
            groups.append((slice(first, first + len(mask)), seen.to(self._body.device), mask.to(self._body.device)))
            first += len(mask)
        return groups

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        keys, values = key[0], value[0]
        if layer in self.layers:
            keys, values = (torch.cat(pair, 1) for pair in zip(self.layers[layer], (keys, values), strict=True))
        # Each key head becomes a batch entry, so that its query heads share it without a copy.
        queries = torch.unflatten(query[0], 0, (len(keys), -1))
        outputs = []
        for rows, seen, mask in self._groups:
            visible = (tensor.index_select(1, seen.to(keys.device))[:, None] for tensor in (keys, values))
            seen_keys, seen_values = (tensor.expand(-1, queries.shape[1], -1, -1) for tensor in visible)
            attended = scaled_dot_product_attention(
                queries[:, :, rows], seen_keys, seen_values, mask.to(keys.device), scale=scale
            )
            outputs.append(attended.flatten(0, 1).transpose(0, 1))
        kept = self._kept.to(keys.device)
        self.layers[layer] = keys.index_select(1, kept), values.index_select(1, kept)
        return torch.cat(outputs)[None]


class Rows:
    """Holds the keys and values of the answers being written, one row each. Rows come and go between steps."""

    def __init__(self, body: Any) -> None:
        self._body = body
        self._layers: Layers = {}
        """Each is shaped (rows, heads, tokens, size), with room to spare."""
        self.lengths: list[int] = []
        self._places = self._mask = torch.empty(0)

    def add(self, prompt: Layers, length: int) -> None:
        if not self._layers:
            self._layers = {layer: (key[None, :, :0], value[None, :, :0]) for layer, (key, value) in prompt.items()}
        row = len(self.lengths)
        self.lengths.append(length)
        self._make_room()
        for layer, pair in prompt.items():
            for held, new in zip(self._layers[layer], pair, strict=True):
                held[row, :, :length] = new[:, :length]
                held[row, :, length:] = 0  # A mask does not hide a NaN that an earlier row left.

    def copy_of(self, row: int) -> Layers:
        place = row, slice(None), slice(self.lengths[row])
        return {layer: (keys[place].clone(), values[place].clone()) for layer, (keys, values) in self._layers.items()}

    def remove(self, row: int) -> None:
        """Removes a row, and moves the last one into its place."""
        last = self.lengths.pop()
        if row < len(self.lengths):
            self.lengths[row] = last
            for pair in self._layers.values():
                for held in pair:
                    held[row] = held[len(self.lengths)]
        elif not self.lengths:
            self._layers = {}

    def step(self, tokens: list[int]) -> Tensor:
        """Appends a token to each row, and returns their final hidden states."""
        places, self.lengths = self.lengths, [length + 1 for length in self.lengths]
        self._make_room()
        self._places = torch.tensor(places, device=self._body.device)
        self._mask = (torch.arange(max(self.lengths), device=self._body.device) <= self._places[:, None])[:, None, None]
        return _forward(self._body, self, [[token] for token in tokens], [[place] for place in places])[:, 0]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        rows, places = torch.arange(len(query), device=key.device), self._places.to(key.device)
        keys, values = (held[: len(query), :, : self._mask.shape[-1]] for held in self._layers[layer])
        keys[rows, :, places], values[rows, :, places] = key[:, :, 0], value[:, :, 0]
        # The query heads of a key head stand in for positions, so that its keys are read once.
        queries = torch.unflatten(query[:, :, 0], 1, (keys.shape[1], -1))
        attended = scaled_dot_product_attention(queries, keys, values, self._mask.to(key.device), scale=scale)
        return attended.flatten(1, 2)[:, None]

    def _make_room(self) -> None:
        rows, _, width, _ = next(iter(self._layers.values()))[0].shape
        if rows >= len(self.lengths) and width >= max(self.lengths):
            return
        rows = rows if rows >= len(self.lengths) else max(len(self.lengths), rows * 3 // 2)
        width = width if width >= max(self.lengths) else max(self.lengths) * 9 // 8 + _ROW_GROWTH

        def grown(old: Tensor) -> Tensor:
            new = old.new_zeros(rows, old.shape[1], width, old.shape[3])
            new[: len(old), :, : old.shape[2]] = old
            return new

        for layer, (keys, values) in self._layers.items():
            self._layers[layer] = grown(keys), grown(values)
