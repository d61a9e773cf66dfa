"""Several layers' tensors as one, for a fused product."""

from collections.abc import Sequence

import torch

Key = tuple[int, ...]


class Joints:
    def __init__(self) -> None:
        self._weights: dict[Key, torch.Tensor] = {}
        self._vectors: dict[Key, torch.Tensor] = {}
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def of_weights(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """Moves the parts next to each other, so that there is still one copy of them."""
        key = tuple(map(id, parts))
        if key not in self._weights:
            joint = self._weights[key] = torch.cat([*parts])
            storage, start = joint.untyped_storage(), 0
            for part in parts:
                # A storage of its own, because savers refuse or inflate a view of a larger one.
                with torch.inference_mode(part.is_inference()):
                    own = storage[start : start + part.nbytes]
                    part.set_(own, 0, part.shape, joint.stride())
                start += part.nbytes
        return self._weights[key]

    def of_vectors(
        self, parts: Sequence[torch.Tensor | None], sizes: Sequence[int]
    ) -> torch.Tensor | None:
        """A float32 value for each row, from scales or biases. `refresh` fills it."""
        given = [part for part in parts if part is not None]
        if not given:
            return None
        key = tuple(map(id, given))
        if key not in self._vectors:
            joint = self._vectors[key] = given[0].new_zeros(sum(sizes), dtype=torch.float32)
            pairs = zip(joint.split([*sizes]), parts, strict=True)
            self._copies += [(piece, part) for piece, part in pairs if part is not None]
        return self._vectors[key]

    def refresh(self) -> None:
        """The model's tensors may have been overwritten in place."""
        for piece, part in self._copies:
            piece.copy_(part.flatten())
