"""Holds a step's keywords at fixed addresses, padded to the sizes of a captured graph."""

from collections.abc import Hashable
from typing import Any

import torch

from .capture import Run
from .trace import UNKNOWN, Sized


def _is_per_token(name: str, tensor: torch.Tensor, batch: int, count: int) -> bool:
    if tensor.shape[-1:] != (count,) or tensor.shape[-2:-1] not in ((), (1,), (batch,)):
        return False
    return count == 1 or name.endswith(("_ids", "_position"))  # An image's sizes could match too.


def kind_of(keywords: dict[str, Any]) -> tuple[Any, ...]:
    """Returns all that a program assumes of these keywords, apart from their sizes."""
    batch, count = keywords["input_ids"].shape
    kind: list[Any] = []
    for name, x in keywords.items():
        if not isinstance(x, torch.Tensor):
            kind.append((name, x))
        else:
            is_held = _is_per_token(name, x, batch, count)
            kind.append((name, x.dtype, x.ndim, x.shape[:-2] if is_held else None))
    return tuple(kind)


class DecodeGraph:
    """Replays a step for up to `batch` texts and `count` tokens. Its builder sets `replay`."""

    replay: Run

    def __init__(self, keywords: dict[str, Any], batch: int, count: int) -> None:
        self._own: dict[str, torch.Tensor] = {}
        self._filled = batch, count
        for name, x in keywords.items():
            if isinstance(x, torch.Tensor) and _is_per_token(name, x, *keywords["input_ids"].shape):
                self._own[name] = x.new_zeros((*x.shape[:-2], batch, count)[-x.ndim :])
        self._views = self._own

    def inputs(self, keywords: dict[str, Any]) -> dict[Hashable, Sized]:
        inputs: dict[Hashable, Sized] = {}
        for name, x in keywords.items():
            if name in self._own:
                axes = (*[None] * x.ndim, "batch", "tokens")[-x.ndim :]
                inputs["keyword", name] = Sized(self._own[name], axes)
            elif isinstance(x, torch.Tensor):  # generate() passes on what only the prompt needed.
                inputs["keyword", name] = Sized(x, (UNKNOWN,) * max(1, x.ndim))
        return inputs

    def fill(self, keywords: dict[str, Any]) -> None:
        batch, count = filled = keywords["input_ids"].shape
        if filled != self._filled:
            # The padding gets position 0, as rotary scaling goes by the largest position.
            self._filled, self._views = filled, {}
            for name, own in self._own.items():
                rows = own.zero_()[..., :batch, :] if own.ndim > 1 else own.zero_()
                self._views[name] = rows[..., :count]
        for name, view in self._views.items():
            view.copy_(keywords[name])

    def logits(self) -> torch.Tensor:
        batch, count = self._filled
        return self.replay()[:batch, :count].clone()
