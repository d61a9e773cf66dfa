"""Concatenates the tensors of layers that read one input, so that one product serves them all."""

from collections.abc import Sequence

import torch

Key = tuple[int, ...]


class JoinedWeights:
    def __init__(self) -> None:
        self._weights: dict[Key, torch.Tensor] = {}
        self._vectors: dict[Key, torch.Tensor] = {}
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def matrix(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """Concatenates the parts and points each at its rows, so that there is still one copy."""
        key = tuple(map(id, parts))
        if key not in self._weights:
            joined = self._weights[key] = torch.cat([*parts])
            storage, start = joined.untyped_storage(), 0
            for part in parts:
                # Each gets its own storage object, because savers refuse or inflate a view.
                with torch.inference_mode(part.is_inference()):
                    own = storage[start : start + part.nbytes]
                    part.set_(own, 0, part.shape, joined.stride())
                start += part.nbytes
        return self._weights[key]

    def vector(
        self, parts: Sequence[torch.Tensor | None], sizes: Sequence[int]
    ) -> torch.Tensor | None:
        """Returns a float32 scale or bias for each joined row, which `refresh` fills in."""
        given = [part for part in parts if part is not None]
        if not given:
            return None
        key = tuple(map(id, given))
        if key not in self._vectors:
            joined = self._vectors[key] = given[0].new_zeros(sum(sizes), dtype=torch.float32)
            pairs = zip(joined.split([*sizes]), parts, strict=True)
            self._copies += [(piece, part) for piece, part in pairs if part is not None]
        return self._vectors[key]

    def refresh(self) -> None:
        """Copies the scales and biases again, since the model's may have been overwritten."""
        for piece, part in self._copies:
            piece.copy_(part.flatten())
