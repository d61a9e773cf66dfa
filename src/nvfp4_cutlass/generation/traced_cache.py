"""Stands in for transformers' cache while a step is traced, over a FixedCache's tensors."""

import copy
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from transformers import Cache
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer

from .cache_layers import STATE_TABLES, Place, has_keys, places_of, window_of
from .refusals import UnsupportedError


class _Room:
    """Describes the slots of all layers that have the same window, or have none."""

    def __init__(self, window: int, size: Any, start: Any, length: torch.Tensor) -> None:
        self.window, self.size, self._start, self._length = window, size, start, length
        self._new_slots: torch.Tensor | None = None

    def new_slots(self, count: int) -> torch.Tensor:
        if self._new_slots is None:
            first = self._length - self._start if self.window else self._length
            self._new_slots = first + torch.arange(count, device=first.device)
        return self._new_slots

    def own_mask(self, mask: torch.Tensor) -> torch.Tensor:
        """Turns a mask [B, T, capacity] over the tokens into one over these slots."""
        if not self.window:
            return mask
        tokens = self._start + torch.arange(self.size, device=mask.device)
        # Some models leave the window to the cache, so their mask does not apply it.
        is_held: torch.Tensor = (tokens > self._length - self.window) & (
            tokens < self._length + mask.shape[1]
        )
        return mask.index_select(2, torch.where(is_held, tokens, 0)) & is_held


class _Keys(CacheLayerMixin):
    """Asks the model for a mask over all tokens, even if it holds only a window of them."""

    is_compileable = True

    def hold(self, room: _Room, capacity: int, length: torch.Tensor) -> None:
        self.is_initialized, self.is_sliding = True, bool(room.window)
        self._room, self._capacity, self._length = room, capacity, length

    def lazy_initialization(self, *_: Any, **__: Any) -> None:
        """Does nothing, because the tensors are allocated already."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> Any:
        slots = self._room.new_slots(key_states.shape[2])
        self._length = self._length + key_states.shape[2]
        pairs: Any = ((self.keys, key_states), (self.values, value_states))
        return tuple(held.index_copy_(2, slots, new.to(held.dtype)) for held, new in pairs)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._capacity, 0

    def get_seq_length(self) -> Any:
        return self._length

    def get_max_length(self) -> int:
        return self._capacity


class _States(LinearAttentionLayer):
    """Counts tokens in new tensors, which the trace drops unless the model reads them."""

    def increase_count(self, state_idx: int) -> None:
        if state_idx == 0:
            self.cumulative_length_linear = self.cumulative_length_linear + 1

    def update_conv_state(self, *args: Any, **keywords: Any) -> Any:
        self.cumulative_length_linear = self.cumulative_length_linear.clone()
        return super().update_conv_state(*args, **keywords)


class _KeysAndStates(_Keys, _States):
    pass


class TracedCache:
    """`given` has a stand-in for each of a FixedCache's inputs. The model takes `cache`."""

    def __init__(self, like: Any, given: dict[Hashable, Any]) -> None:
        self._given, self._rooms = given, dict[int, _Room]()
        self._places = [*places_of(like)]
        self.capacity = given["mask"].shape[1]
        self.cache = Cache(layers=[self._layer(*each) for each in enumerate(like.layers)])
        self.layers_with_keys = sum(map(has_keys, like.layers))
        for place in self._places:
            place.set(self.cache, given[place])

    def _layer(self, index: int, like: Any) -> Any:
        length, has_states = self._given["length"], isinstance(like, LinearAttentionLayer)
        if not has_keys(like) and not has_states:
            return copy.copy(like)
        kind: Any = _States if not has_keys(like) else _KeysAndStates if has_states else _Keys
        layer = object.__new__(kind)
        vars(layer).update(
            {name: copy.copy(x) if type(x) is dict else x for name, x in vars(like).items()}
        )
        layer.cumulative_length_linear = length
        if has_keys(like):
            window, size = window_of(like), self._given[Place(index, "keys")].shape[2]
            room = _Room(window, size, self._given.get(("start", window)), length)
            layer.hold(self._rooms.setdefault(window, room), self.capacity, length)
        return layer

    def room_of(self, keys: torch.Tensor) -> _Room:
        """Finds where keys came from by their symbolic length, which survives any projection."""
        rooms = [r for r in self._rooms.values() if statically_known_true(r.size == keys.shape[2])]
        if len(rooms) != 1:
            raise UnsupportedError("its attention reads other keys than those of one cache layer")
        return rooms[0]

    def write_back(self) -> None:
        """Stores the states that the model replaced, where others update them in place."""
        for place in self._places:
            if (new := place.get(self.cache)) is not self._given[place]:
                if place.field not in STATE_TABLES:
                    raise UnsupportedError(f"its forward replaces the {place.field} in its cache")
                self._given[place].copy_(new)
