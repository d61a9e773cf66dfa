"""Keys and values at fixed addresses, which stand in for a DynamicCache's while it decodes."""

from typing import Any

import torch
from transformers import Cache, DynamicCache
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

_USUAL_TOKENS, _USUAL_BYTES = 8192, 1 << 30


def _layers(cache: Any) -> list[Any]:
    """Less the last ones, if they only read an earlier layer's keys."""
    layers = [*cache.layers]
    while layers and type(layers[-1]).__name__ == "DummyLayer":
        layers.pop()
    return layers


def refusal(cache: object) -> str | None:
    if cache is None:
        return "it runs without a cache"
    if type(cache) is not DynamicCache or cache.offloading:
        return f"its cache is a {type(cache).__name__}, and not a DynamicCache on the GPU"
    if others := {*map(type, _layers(cache))} - {DynamicLayer, DynamicSlidingWindowLayer}:
        return f"its cache has a {min(kind.__name__ for kind in others)}"
    return None


def _held(cache: Any) -> list[torch.Tensor]:
    return [tensor for layer in _layers(cache) for tensor in (layer.keys, layer.values)]


def room_for(cache: Any, least: int) -> int:
    """A power of two of tokens. Attention costs the same in any room, but growing does not."""
    bytes_per_token = sum(tensor[:, :, :1].nbytes for tensor in _held(cache))
    usual = min(_USUAL_TOKENS, _USUAL_BYTES // bytes_per_token + 1)
    return max(1 << usual.bit_length() - 1, 1 << (least - 1).bit_length())


class FixedCache:
    """A sliding layer gets as much room as any other: the mask has its window."""

    def __init__(self, like: Any, room: int) -> None:
        self.tensors = [t.new_zeros(*t.shape[:2], room, t.shape[3]) for t in _held(like)]

    def take_from(self, cache: Any) -> None:
        end = cache.get_seq_length()
        for own, given in zip(self.tensors, _held(cache), strict=True):
            own.zero_()  # a masked NaN would still spoil a product
            own[:, :, end - given.shape[2] : end] = given

    def lend_to(self, cache: Any, end: int) -> None:
        """Leaves `cache` as its own update would, so that generate() may crop it, or go on."""
        for layer, keys, values in zip(
            _layers(cache), self.tensors[::2], self.tensors[1::2], strict=True
        ):
            start = 0
            if layer.is_sliding:
                layer.cumulative_length = end
                start = max(0, end - layer.sliding_window + (not layer.record_past))
            layer.keys, layer.values = (t.narrow(2, start, end - start) for t in (keys, values))


def give_own_copies(cache: Any) -> None:
    for layer in _layers(cache):
        layer.keys, layer.values = layer.keys.clone(), layer.values.clone()


class _TracedLayer(CacheLayerMixin):
    is_compileable, is_sliding = True, False

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, length: torch.Tensor) -> None:
        self.keys, self.values, self.is_initialized = keys, values, True
        self._length, self._room = length, keys.shape[2]

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """It has its tensors."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> Any:
        pairs: Any = ((self.keys, key_states), (self.values, value_states))
        return tuple(held.index_copy_(2, self._length[None], new) for held, new in pairs)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._room, 0

    def get_seq_length(self) -> Any:
        return self._length

    def get_max_length(self) -> int:
        return self._room


def for_tracing(tensors: list[torch.Tensor], length: torch.Tensor) -> Cache:
    """`length` counts the tokens before the new one."""
    pairs = zip(tensors[::2], tensors[1::2], strict=True)
    return Cache(layers=[_TracedLayer(keys, values, length) for keys, values in pairs])
