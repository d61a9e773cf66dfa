"""Reads transformers' DynamicCache, whose layers hold keys and values, states, or both."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin

# Only these very classes are known, as a subclass may hold more. Releases have different ones.
_KNOWN = {
    f"transformers.cache_utils.{name}"
    for name in (
        "DynamicLayer",
        "DynamicSlidingWindowLayer",
        "LinearAttentionLayer",
        "LinearAttentionAndFullAttentionLayer",
        "LinearAttentionAndSlidingWindowAttentionLayer",
        "DummyLayer",
    )
}
NO_WINDOW = 0
STATE_TABLES = ("conv_states", "recurrent_states")


class Place(NamedTuple):
    """Names one tensor of a cache. `state` is its index in a table of states, if it is in one."""

    layer: int
    field: str
    state: int | None = None

    def get(self, cache: Any) -> torch.Tensor:
        value = getattr(cache.layers[self.layer], self.field)
        return value if self.state is None else value[self.state]  # type: ignore[no-any-return]

    def set(self, cache: Any, tensor: torch.Tensor) -> None:
        if self.state is None:
            setattr(cache.layers[self.layer], self.field, tensor)
        else:
            getattr(cache.layers[self.layer], self.field)[self.state] = tensor


def keyword_in(keywords: dict[str, Any]) -> str:
    """Returns the name under which the model takes its cache, which differs between releases."""
    return next((name for name in ("past_key_values", "cache_params") if name in keywords), "cache")


def has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None


def window_of(layer: Any) -> int:
    return layer.sliding_window if layer.is_sliding else NO_WINDOW


def places_of(cache: Any) -> Iterator[Place]:
    for index, layer in enumerate(cache.layers):
        if has_keys(layer):
            yield from (Place(index, "keys"), Place(index, "values"))
        for table in STATE_TABLES:
            states = getattr(layer, table, {}).items()
            yield from (Place(index, table, key) for key, state in states if state is not None)


def length_of(cache: Any) -> int:
    """Returns the number of tokens so far. A recurrent layer would have to ask the GPU."""
    return next((layer.get_seq_length() for layer in cache.layers if has_keys(layer)), 0)


def refusal(cache: Any) -> str | None:
    if cache is None:
        return "it runs without a cache"
    if type(cache) is not DynamicCache or cache.offloading:
        return f"its cache is a {type(cache).__name__}, and not a DynamicCache on the GPU"
    for kind in map(type, cache.layers):
        if f"{kind.__module__}.{kind.__name__}" not in _KNOWN:
            return f"its cache has a {kind.__name__}"
    if cache.layers and not any(isinstance(layer, CacheLayerMixin) for layer in cache.layers):
        return "it has no attention layer"
    return None


def content_refusal(cache: Any) -> str | None:
    """Returns a reason that shows only once the prompt is in the cache."""
    with_keys = [*filter(has_keys, cache.layers)]
    if len({layer.get_seq_length() for layer in with_keys}) != 1:
        return "the layers of its cache hold different numbers of tokens"
    if any(layer.keys.ndim != 4 or layer.values.ndim != 4 for layer in with_keys):
        return "its cached keys and values are not [batch, heads, tokens, size]"
    if any(p.state is not None and cache.layers[p.layer].record_past for p in places_of(cache)):
        return "speculation would have to roll back its convolution or recurrent states"
    return None
