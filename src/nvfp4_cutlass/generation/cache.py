"""Keeps keys and values at fixed addresses, as a CUDA graph needs, on a DynamicCache's behalf."""

from typing import Any

import torch
from transformers import Cache, DynamicCache
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

_USUAL_TOKENS, _USUAL_BYTES = 8192, 1 << 30


def _layers(cache: Any) -> list[Any]:
    """Returns the cache's layers, without the last ones if they reuse an earlier layer's keys."""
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


def _tensors(cache: Any) -> list[torch.Tensor]:
    return [tensor for layer in _layers(cache) for tensor in (layer.keys, layer.values)]


def capacity_for(cache: Any, least: int) -> int:
    """Returns a generous power of two of tokens: spare ones cost no time, but growing does."""
    bytes_per_token = sum(tensor[:, :, :1].nbytes for tensor in _tensors(cache))
    usual = min(_USUAL_TOKENS, _USUAL_BYTES // bytes_per_token + 1)
    return max(1 << usual.bit_length() - 1, 1 << (least - 1).bit_length())


class FixedCache:
    """A sliding-window layer is as long as any other here, because the mask applies its window."""

    def __init__(self, like: Any, capacity: int) -> None:
        self.tensors = [t.new_zeros(*t.shape[:2], capacity, t.shape[3]) for t in _tensors(like)]

    def copy_from(self, cache: Any) -> None:
        end = cache.get_seq_length()
        for own, given in zip(self.tensors, _tensors(cache), strict=True):
            own.zero_()  # A leftover NaN would spoil a product even where it is masked.
            own[:, :, end - given.shape[2] : end] = given

    def share_with(self, cache: Any, end: int) -> None:
        """Fills `cache` with views of the first `end` tokens, as its own update would leave it."""
        pairs = zip(self.tensors[::2], self.tensors[1::2], strict=True)
        for layer, (keys, values) in zip(_layers(cache), pairs, strict=True):
            start = 0
            if layer.is_sliding:
                layer.cumulative_length = end
                start = max(0, end - layer.sliding_window + (not layer.record_past))
            layer.keys, layer.values = (t.narrow(2, start, end - start) for t in (keys, values))


def stop_sharing(cache: Any) -> None:
    for layer in _layers(cache):
        layer.keys, layer.values = layer.keys.clone(), layer.values.clone()


class _TracedLayer(CacheLayerMixin):
    is_compileable, is_sliding = True, False

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, length: torch.Tensor) -> None:
        self.keys, self.values, self.is_initialized = keys, values, True
        self._length, self._capacity = length, keys.shape[2]

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """Does nothing, because the tensors are allocated already."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> Any:
        pairs: Any = ((self.keys, key_states), (self.values, value_states))
        return tuple(held.index_copy_(2, self._length[None], new) for held, new in pairs)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._capacity, 0

    def get_seq_length(self) -> Any:
        return self._length

    def get_max_length(self) -> int:
        return self._capacity


def for_tracing(tensors: list[torch.Tensor], length: torch.Tensor) -> Cache:
    """Returns a transformers cache over `tensors`, which holds `length` tokens so far."""
    pairs = zip(tensors[::2], tensors[1::2], strict=True)
    return Cache(layers=[_TracedLayer(keys, values, length) for keys, values in pairs])
