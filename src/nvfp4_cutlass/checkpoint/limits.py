"""Refuses counts that no real model has, before anything is built once for each."""

import re
from collections.abc import Mapping
from typing import Any

MOST_SHARDS = 99_999
MOST_LAYERS = 1024
MOST_EXPERTS = 16_384

_LIMITS = {
    re.compile(
        r"(^|_)(n|num)_(\w+_)?(layers?|blocks|modules|stages|levels|codebooks|quantizers)(_per_\w+)?$"
        r"|(^|_)((en|de)coder_layers|depths?)$|^layers$"
    ): MOST_LAYERS,
    re.compile(r"(^|_)(n|num)_(\w+_)?experts$"): MOST_EXPERTS,
}
_HEAD_COUNTS = ("num_attention_heads", "num_key_value_heads", "n_head", "n_heads")


def check_counts(source: object, config: Mapping[str, Any]) -> None:
    """Raises ValueError for an absurd count in a model's config, or in a config within it."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            if not str(key).endswith(("2id", "_to_id")):  # The keys of these tables are labels.
                check_counts(source, value)
            continue
        limit = next((most for name, most in _LIMITS.items() if name.search(str(key))), None)
        counts = value if isinstance(value, list | tuple) else [value]
        total = sum(count for count in counts if isinstance(count, int | float) and count > 0)
        if limit is not None and total > limit:
            raise ValueError(f"{source}: {key} is {value}, but the limit is {limit:,}")
        if key in _HEAD_COUNTS and isinstance(value, int) and value < 1:
            raise ValueError(f"{source}: {key} must be at least 1, got {value}")
