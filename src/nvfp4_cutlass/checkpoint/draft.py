"""Recognizes draft (MTP) heads, which servers use to speculate and transformers does not load."""

import re
from collections.abc import Iterable
from typing import Any

from .towers import tower_of

_LAYER_COUNTS = ("num_nextn_predict_layers", "num_mtp_modules", "mtp_num_hidden_layers")


class DraftNames:
    """A draft head is a module named mtp, or layers that are numbered after the model's own."""

    def __init__(self, text_config: Any) -> None:
        first = getattr(text_config, "num_hidden_layers", 0)
        count = max(getattr(text_config, name, None) or 0 for name in _LAYER_COUNTS)
        layers = "".join(rf"|layers\.{first + n}" for n in range(count))
        self._pattern = re.compile(rf"(?:^|\.)(mtp\w*{layers})\.")

    def head_of(self, key: str) -> str | None:
        """Returns the part of `key` that names its draft head, if it is in one."""
        match = self._pattern.search(key)
        return match[1] if match and not tower_of(key[: match.start()]) else None

    def float_heads(self, floats: Iterable[str], quantized: Iterable[str]) -> list[str]:
        """Returns the names, in checkpoints and in servers, of the heads that are wholly float."""
        if any(map(self.head_of, quantized)):
            return []
        heads = list(dict.fromkeys(filter(None, map(self.head_of, floats))))
        is_a_layer = any(head.startswith("layers.") for head in heads)
        return [*heads, "model.decoder"] if is_a_layer else heads  # That is SGLang's name for it.
