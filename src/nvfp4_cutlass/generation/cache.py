"""Keeps a DynamicCache's tensors at fixed addresses, as a CUDA graph needs.

Convolution and recurrent states keep their size, and the step updates them in place. Keys and
values get room to spare. A sliding layer's room is little more than its window: when it is full,
the window moves back to its start. Unlike a ring, that keeps the tokens in order, so the
DynamicCache can hold plain views, and can crop them after speculation.

    tokens so far   0 1 2 3 4 5 6 7 8 9
    a full layer   [0 1 2 3 4 5 6 7 8 9 . . . . . .]
    a window of 4            [5 6 7 8 9 . .]             start = 5
"""

from collections.abc import Hashable
from typing import Any

import torch

from .cache_layers import NO_WINDOW, Place, has_keys, length_of, places_of, window_of
from .trace import Sized

_USUAL_TOKENS = 8192
_SPARE_TOKENS = 128  # A window moves at most once in this many tokens.
_COUNTER = "cumulative_length_linear"  # Newer releases count a recurrent layer's tokens on the GPU.


def room_name(window: int) -> str:
    return f"room_{window}"


def layout_of(cache: Any) -> dict[Place, tuple[Any, ...]]:
    """Returns each tensor's window, if it has tokens, its type, and its sizes that never change."""
    layout: dict[Place, tuple[Any, ...]] = {}
    for place in places_of(cache):
        tensor = place.get(cache)
        if place.state is None:
            window = window_of(cache.layers[place.layer])
            layout[place] = window, tensor.dtype, tensor.shape[1], tensor.shape[3]
        else:
            layout[place] = None, tensor.dtype, *tensor.shape[1:]
    return layout


def rooms_for(
    cache: Any, batch: int, count: int, reserved: int, usual_bytes: int
) -> dict[int, int]:
    """Returns the tokens to make room for, by window. Spare ones cost no time, but growing does."""
    layers = [*filter(has_keys, cache.layers)]
    longest = [x for x in layers if not 0 < window_of(x) < _USUAL_TOKENS] or layers
    bytes_per_token = batch * sum(t[0, :, :1].nbytes for x in longest for t in (x.keys, x.values))
    usual = min(_USUAL_TOKENS, usual_bytes // bytes_per_token + 1)
    least = max(length_of(cache) + count, reserved, 16)
    capacity = max(1 << usual.bit_length() - 1, 1 << (least - 1).bit_length())
    rooms = {NO_WINDOW: capacity}
    for layer in layers:
        if window := window_of(layer):
            wanted = max(window, layer.keys.shape[2]) + count + _SPARE_TOKENS
            rooms[window] = min(capacity, -(-wanted // 16) * 16)
    return rooms


class FixedCache:
    """Has `batch` rows, of which a DynamicCache may use the first few."""

    def __init__(self, like: Any, batch: int, rooms: dict[int, int]) -> None:
        self.batch, self.rooms, self.layout = batch, rooms, layout_of(like)
        self.tensors: dict[Place, torch.Tensor] = {}
        for place, (window, _, *sizes) in self.layout.items():
            if window is not None:
                sizes.insert(1, rooms[window])
            self.tensors[place] = some = place.get(like).new_zeros(batch, *sizes)
        self.mask = some.new_ones(batch, rooms[NO_WINDOW], dtype=torch.bool)
        self.length, self._counter = (some.new_zeros((), dtype=torch.int64) for _ in range(2))
        self._starts = dict.fromkeys(rooms, 0)  # This is the token in each window's first slot.
        self._device_starts = {window: self.length.clone() for window in rooms if window}
        self._by_window: dict[int, list[int]] = {}
        for place, (window, *_) in self.layout.items():
            if place.field == "keys":
                self._by_window.setdefault(window, []).append(place.layer)
        self.states = {p: tensor for p, tensor in self.tensors.items() if p.state is not None}
        self._rows = self.tensors
        self._has_counter = False

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def inputs(self) -> dict[Hashable, Sized]:
        """Returns all that a step reads here, with a name for each size that can vary."""
        inputs: dict[Hashable, Sized] = {
            ("start", w): Sized(t) for w, t in self._device_starts.items()
        }
        inputs["length"] = Sized(self.length)
        inputs["mask"] = Sized(self.mask, ("batch", room_name(NO_WINDOW)))
        for place, (window, *_) in self.layout.items():
            axes = ("batch",) if window is None else ("batch", None, room_name(window))
            inputs[place] = Sized(self.tensors[place], axes)
        return inputs

    def _held(self, cache: Any, window: int) -> int:
        return cache.layers[self._by_window[window][0]].keys.shape[2]  # type: ignore[no-any-return]

    def fits(self, cache: Any, count: int) -> bool:
        return length_of(cache) + count <= self.rooms[NO_WINDOW] and all(
            self._held(cache, window) + count <= self.rooms[window] for window in self._by_window
        )

    def _set_start(self, window: int, start: int) -> None:
        self._starts[window] = start
        if window:
            self._device_starts[window].fill_(start)

    def take_over(self, cache: Any) -> None:
        """Copies the cache's tensors here, and gives it views of the copies in their place."""
        length = length_of(cache)
        self.mask.fill_(True)
        self._rows = {p: own[: len(p.get(cache))] for p, own in self.tensors.items()}
        for place, own in self.tensors.items():
            own.zero_()  # A leftover NaN would spoil a product even where it is masked.
            given, rows = place.get(cache), self._rows[place]
            view = rows if place.state is not None else rows[:, :, : given.shape[2]]
            place.set(cache, view.copy_(given))
        for window in self._by_window:
            self._set_start(window, length - self._held(cache, window))
        counting = self._counting_layers(cache)
        self._has_counter = bool(counting)
        for layer in counting:
            setattr(layer, _COUNTER, self._counter)
        self._counter.fill_(length)

    def _counting_layers(self, cache: Any) -> list[Any]:
        layers = (cache.layers[p.layer] for p in self.states if p[1:] == ("conv_states", 0))
        return [layer for layer in layers if hasattr(layer, _COUNTER)]

    def prepare(self, cache: Any, mask: torch.Tensor | None, count: int, written: int) -> None:
        """Gets ready for `count` new tokens, which are padded to `written`."""
        length = length_of(cache)
        self.length.fill_(length)
        if mask is not None:
            self.mask[: len(mask), : length + count] = mask
        for window, layers in self._by_window.items():
            if length + written - self._starts[window] > self.rooms[window]:
                self._set_start(window, length - self._held(cache, window))
                for place in (Place(n, field) for n in layers for field in ("keys", "values")):
                    held = place.get(cache).clone()  # The old slots may overlap the new ones.
                    place.set(cache, self._rows[place][:, :, : held.shape[2]].copy_(held))

    def share_with(self, cache: Any, length: int, count: int) -> None:
        """Leaves the cache as its own update would, after `count` tokens followed `length`."""
        end, rows = length + count, self._rows
        for window, layers in self._by_window.items():
            held = self._held(cache, window) + count
            if window and not cache.layers[layers[0]].record_past:
                held = min(held, window - 1)
            first = end - held - self._starts[window]
            for index in layers:
                layer = cache.layers[index]
                layer.keys = rows[Place(index, "keys")].narrow(2, first, held)
                layer.values = rows[Place(index, "values")].narrow(2, first, held)
                if window:
                    layer.cumulative_length = end
        if self._has_counter:
            self._counter.fill_(end)

    def stop_sharing(self, cache: Any) -> None:
        for place in self.tensors:
            place.set(cache, place.get(cache).clone())
        for layer in self._counting_layers(cache):
            setattr(layer, _COUNTER, self._counter.clone())
