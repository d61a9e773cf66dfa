"""Sorts an expert layer's (token, slot) pairs by expert, in PyTorch and on the device alone."""

from typing import Any

import torch


class SortedPairs:
    """Moves values between the order of the tokens and that of the experts.

    `experts` has each sorted pair's expert, and `ends` each expert's end. Pairs whose id is outside
    0..E-1 sort last, past every end, with E for their expert.
    """

    def __init__(self, ids: torch.Tensor, count: int) -> None:
        self.is_known = (ids >= 0) & (ids < count)
        self.experts, self._pairs = (
            torch.where(self.is_known, ids, count).flatten().sort(stable=True)
        )
        each = torch.arange(count, dtype=ids.dtype, device=ids.device)
        self.ends = torch.searchsorted(self.experts, each, right=True, out_int32=True)
        indices = torch.arange(ids.numel(), device=ids.device)
        self._places = torch.empty_like(indices).scatter(0, self._pairs, indices).view(ids.shape)
        self._tokens = self._pairs // max(ids.shape[1], 1)

    def of_tokens(self, values: torch.Tensor) -> torch.Tensor:
        """Returns [T, ...] as [pairs, ...], with a copy for each of a token's slots."""
        return _taken(values, self._tokens, self._places)

    def of_slots(self, values: torch.Tensor) -> torch.Tensor:
        """Returns [T, k] as [pairs]. A pair without an expert gets zero, whatever its value."""
        return torch.where(self.is_known, values, 0).flatten()[self._pairs]

    def unsorted(self, values: torch.Tensor) -> torch.Tensor:
        """Returns [pairs, ...] as [T, k, ...]."""
        rows = _taken(values, self._places.flatten(), self._pairs[:, None])
        return rows.view(*self._places.shape, *values.shape[1:])


def _taken(values: torch.Tensor, indices: torch.Tensor, uses: torch.Tensor) -> torch.Tensor:
    """Returns values[indices], given for each of the values the places where it is used."""
    if torch.is_grad_enabled() and values.requires_grad:
        return _Take.apply(values, indices, uses)  # type: ignore[no-any-return]
    return values.index_select(0, indices)


class _Take(torch.autograd.Function):
    """Gathers its gradient too. torch would scatter it, with atomics or after another sort."""

    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, indices: torch.Tensor, uses: torch.Tensor
    ) -> torch.Tensor:
        ctx.save_for_backward(uses)
        return values.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (uses,) = ctx.saved_tensors
        parts = grad.index_select(0, uses.flatten())
        if uses.shape[1] != 1:
            parts = parts.view(*uses.shape, *grad.shape[1:]).sum(1)
        return parts, None, None
