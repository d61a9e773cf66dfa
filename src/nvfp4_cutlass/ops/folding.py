"""Turns checked arguments of any rank into the three-dimensional Call that backends take."""

import contextlib
import math
from collections.abc import Iterator

import torch

from ..formats import scale_layout
from ..formats.codes import BLOCK
from ..formats.matrix import Matrix, in_kernel_dtype, per_row, scale_shape
from ..formats.tensor import NVFP4Tensor
from ..kernels.base.call import Epilogue
from ..runtime.steps import Steps, view_as
from .arguments import Activations, Geometry, padded


class Folding:
    """Sorts the output's leading axes into batches and tokens.

    An axis along which the weights or the bias vary is a batch axis. The others fold into M, so
    that shared weights are read once. Operands become views where strides allow, else copies.
    Global scales that are numbers are left out: they belong in the Call's host_alpha.
    """

    def __init__(self, steps: Steps, geometry: Geometry) -> None:
        self._steps, self._geometry = steps, geometry
        lead = geometry.lead
        varies = [
            w != 1 or b != 1 for w, b in zip(geometry.weight_lead, geometry.bias_lead, strict=True)
        ]
        self._order = sorted(range(len(lead)), key=lambda axis: not varies[axis])
        self._batch_shape = tuple(s if v else 1 for s, v in zip(lead, varies, strict=True))
        self.batch = math.prod(self._batch_shape)
        self.m = math.prod(s for s, v in zip(lead, varies, strict=True) if not v)

    @contextlib.contextmanager
    def output(self, out: torch.Tensor) -> Iterator[torch.Tensor]:
        ordered, shape = out.permute(*self._order, -1), (self.batch, self.m, out.shape[-1])
        if (folded := view_as(ordered, shape)) is not None:
            yield folded
        else:
            with self._steps.writing_through_a_copy(ordered) as stand_in:
                yield stand_in.view(shape)

    def epilogue(
        self,
        bias: torch.Tensor | None,
        alpha: torch.Tensor | None,
        residual: torch.Tensor | None = None,
    ) -> Epilogue:
        if bias is not None:
            bias = in_kernel_dtype(self._steps, bias)
            bias = self._per_batch(bias, self._geometry.bias_lead, bias.shape[-1:])
        alpha = None if alpha is None else in_kernel_dtype(self._steps, alpha).view(1, 1)
        return Epilogue(
            bias, alpha, residual=None if residual is None else self._per_token(residual)
        )

    def weights(self, b: NVFP4Tensor) -> Matrix:
        lead, (n, k) = self._geometry.weight_lead, b.shape[-2:]
        global_scale = self._by_row(b)
        return Matrix(
            "nvfp4",
            self._per_batch(b.data.view(torch.uint8), lead, (n, k // 2)),
            self._per_batch(b.scales.view(torch.uint8), lead, scale_shape(n, k, b.layout)),
            b.layout,
            None if global_scale is None else self._per_batch(global_scale, lead, (n,)),
        )

    def tokens(self, a: Activations) -> Matrix:
        if isinstance(a, torch.Tensor):
            return Matrix.of_floats(self._per_token(a))
        global_scale = self._by_row(a)
        if global_scale is not None:
            global_scale = self._per_token(global_scale[..., None])[..., 0]
        codes = self._per_token(a.data.view(torch.uint8))
        return Matrix("nvfp4", codes, *self._scales(a), global_scale)

    def _by_row(self, operand: NVFP4Tensor) -> torch.Tensor | None:
        if not isinstance(operand.global_scale, torch.Tensor):
            return None
        return per_row(in_kernel_dtype(self._steps, operand.global_scale), operand.shape[:-1])

    def _per_token(self, view: torch.Tensor) -> torch.Tensor:
        ordered = view.expand(*self._geometry.lead, -1).permute(*self._order, -1)
        return self._steps.reshaped(ordered, (self.batch, self.m, view.shape[-1]))

    def _per_batch(
        self, view: torch.Tensor, lead: tuple[int, ...], each: tuple[int, ...]
    ) -> torch.Tensor:
        full = self._steps.reshaped(view, lead + each).expand(self._batch_shape + each)
        return self._steps.reshaped(full, (self.batch, *each))

    def _scales(self, a: NVFP4Tensor) -> tuple[torch.Tensor, str]:
        """Returns the scales and their layout. Blocked ones stay so if each matrix is one batch."""
        scales = a.scales.view(torch.uint8)
        if a.layout == "blocked":
            (*matrices, rows), k = a.shape[:-1] or (1,), a.shape[-1]
            each = scale_shape(rows, k, "blocked")
            if rows == self.m and (rows == 1 or self._batch_shape[-1] == 1):
                lead = padded([*matrices, 1] if a.data.ndim > 1 else [], self._batch_shape)
                return self._per_batch(scales, lead, each), "blocked"
            scales = self._steps.reshaped(scales, (math.prod(matrices), *each))
            scales = scale_layout.converted(self._steps, scales, rows, k // BLOCK, "linear")
            scales = scales.view(*a.shape[:-1], k // BLOCK)
        return self._per_token(scales), "linear"
