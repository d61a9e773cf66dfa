"""Turns checked arguments of any rank into the three-dimensional Call that backends take."""

import math

import torch

from .arguments import Activations, Geometry, padded
from .formats.matrix import Matrix, narrowed
from .formats.scale_layout import blocked_size
from .formats.tensor import NVFP4Tensor, per_row
from .kernels.call import Call


class Folding:
    """Sorts the output's leading axes into batches and tokens.

    An axis along which the weights or the bias vary is a batch axis. The others fold into M, so
    that shared weights are read once.
    """

    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        lead = geometry.lead
        varies = [
            w != 1 or b != 1 for w, b in zip(geometry.weight_lead, geometry.bias_lead, strict=True)
        ]
        self._order = sorted(range(len(lead)), key=lambda axis: not varies[axis])
        self._batch_shape = tuple(s if v else 1 for s, v in zip(lead, varies, strict=True))
        self.batch = math.prod(self._batch_shape)
        self.m = math.prod(s for s, v in zip(lead, varies, strict=True) if not v)

    def call(
        self,
        a: Activations,
        b: NVFP4Tensor,
        bias: torch.Tensor | None,
        alpha: torch.Tensor | None,
        host_alpha: float,
        out: torch.Tensor,
    ) -> Call:
        """Views where strides allow, else copies; a copy of `out` must go through write_back.

        Global scales that are numbers must already be part of `host_alpha`.
        """
        if bias is not None:
            bias = self._per_batch(narrowed(bias), self._geometry.bias_lead, bias.shape[-1:])
        alpha = None if alpha is None else narrowed(alpha).reshape(1, 1)
        return Call(
            self._tokens(a), self._weights(b), self._per_token(out), bias, alpha, host_alpha
        )

    def write_back(self, call: Call, out: torch.Tensor) -> None:
        if call.out.data_ptr() != out.data_ptr():
            ordered = out.permute(*self._order, -1)
            ordered.copy_(call.out.view(ordered.shape))

    def _per_token(self, tensor: torch.Tensor) -> torch.Tensor:
        ordered = tensor.expand(*self._geometry.lead, -1).permute(*self._order, -1)
        return ordered.reshape(self.batch, self.m, tensor.shape[-1])

    def _per_batch(
        self, tensor: torch.Tensor, lead: tuple[int, ...], each: tuple[int, ...]
    ) -> torch.Tensor:
        full = tensor.reshape(lead + each).expand(self._batch_shape + each)
        return full.reshape(self.batch, *each)

    def _weights(self, b: NVFP4Tensor) -> Matrix:
        lead, (n, k) = self._geometry.weight_lead, b.shape[-2:]
        scale_shape = (blocked_size(n, k // 16),) if b.layout == "blocked" else (n, k // 16)
        global_scale = None
        if isinstance(b.global_scale, torch.Tensor):
            global_scale = self._per_batch(
                per_row(narrowed(b.global_scale), b.shape[:-1]), lead, (n,)
            )
        return Matrix(
            self._per_batch(b.data.view(torch.uint8), lead, (n, k // 2)),
            self._per_batch(b.scales.view(torch.uint8), lead, scale_shape),
            global_scale,
        )

    def _tokens(self, a: Activations) -> Matrix:
        if isinstance(a, torch.Tensor):
            return Matrix(self._per_token(a))
        global_scale = None
        if isinstance(a.global_scale, torch.Tensor):
            by_row = per_row(narrowed(a.global_scale), a.shape[:-1])
            global_scale = self._per_token(by_row[..., None])[..., 0]
        return Matrix(self._per_token(a.data.view(torch.uint8)), self._scales(a), global_scale)

    def _scales(self, a: NVFP4Tensor) -> torch.Tensor:
        """Blocked scales stay blocked if each of their matrices is exactly one batch's tokens."""
        if a.layout == "blocked":
            *matrices, rows = a.shape[:-1] or (1,)
            if rows == self.m and (rows == 1 or self._batch_shape[-1] == 1):
                lead = padded([*matrices, 1] if a.data.ndim > 1 else [], self._batch_shape)
                size = blocked_size(rows, a.shape[-1] // 16)
                return self._per_batch(a.scales.view(torch.uint8), lead, (size,))
        return self._per_token(a.to_layout("linear").scales.view(torch.uint8))
