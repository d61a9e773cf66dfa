"""The FP8 weights that checkpoints hold beside NVFP4 ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from .codes import PIECE_VALUES


@dataclass(frozen=True, eq=False)
class FP8Tensor:
    """Holds e4m3 values, with a scale for the whole matrix, for each row or for each block.

    A block's sides are powers of two, so the number of scales tells them.
    """

    data: torch.Tensor  # the bits, as uint8 [..., N, K]
    scale: torch.Tensor  # float32 [..., blocks down, blocks across]
    dtype: torch.dtype = torch.bfloat16  # of a layer's activations: models cast their input to it
    requires_grad = False

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scale.nbytes

    def _side(self, axis: int) -> int:
        size, count, side = self.data.shape[axis], self.scale.shape[axis], 1
        while count and side * count < size:
            side *= 2
        return side

    @property
    def block(self) -> tuple[int, int]:
        """Returns how many rows and columns share a scale."""
        return self._side(-2), self._side(-1)

    @property
    def has_blocks(self) -> bool:
        """Returns whether scales are for blocks, and not for the whole matrix or for each row."""
        return self.scale.shape[-2:] not in ((1, 1), (self.shape[-2], 1))

    def check_shapes(self) -> None:
        if self.scale.shape[:-2] != self.shape[:-2] or any(
            -(-self.shape[axis] // self._side(axis)) != self.scale.shape[axis] for axis in (-2, -1)
        ):
            raise ValueError(
                f"scales of shape {list(self.scale.shape)} do not divide a weight of shape "
                f"{list(self.shape)} into rows, or into blocks whose sides are powers of two"
            )

    def validate(self) -> None:
        if not (self.scale.isfinite() & (self.scale >= 0)).all():
            raise ValueError("its FP8 scales must be finite and not negative")
        if self.has_blocks and (self.scale >= 255).any():  # see cpp/common/fp8.cuh
            raise ValueError("its FP8 scales for blocks must be less than 255")
        if any((part | 0x80).max() == 0xFF for part in self.data.flatten().split(PIECE_VALUES)):
            raise ValueError("its FP8 weight holds NaN")

    def to(self, device: torch.device) -> "FP8Tensor":
        return replace(self, data=self.data.to(device), scale=self.scale.to(device))

    def __getitem__(self, batch: int) -> "FP8Tensor":
        return replace(self, data=self.data[batch], scale=self.scale[batch])

    def rows(self, wanted: torch.Tensor) -> "FP8Tensor":
        """Returns a copy of the rows with these indices."""
        scale = self.scale.index_select(-2, wanted // self._side(-2))
        return replace(self, data=self.data.index_select(-2, wanted), scale=scale)

    def with_fewest_scales(self) -> "FP8Tensor":
        """Returns a matrix that has scales for each row with one for each block of equal ones."""
        count = self.shape[0]
        for height in (count, 128):  # These are the heights that the kernel and servers take.
            fewer = self.scale[::height]
            if torch.equal(fewer.repeat_interleave(height, 0)[:count], self.scale):
                return replace(self, scale=fewer.clone())
        return self

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Returns the values, computed in float32 and rounded to `dtype`."""
        scale = self.scale
        for axis in (-2, -1):
            if scale.shape[axis] not in (1, self.shape[axis]):
                wide = scale.repeat_interleave(self._side(axis), axis)
                scale = wide.narrow(axis, 0, self.shape[axis])
        return (self.data.view(torch.float8_e4m3fn).float() * scale).to(dtype)


def cat(weights: Sequence[FP8Tensor]) -> FP8Tensor:
    """Joins matrices along their rows. Each keeps its values, whatever its blocks."""
    width, k = min(weight.block[1] for weight in weights), weights[0].shape[1]
    columns = torch.arange(0, k, width, device=weights[0].device)
    scales = []
    for weight in weights:
        rows = torch.arange(weight.shape[0], device=weight.device)
        scales.append(weight.scale[rows[:, None] // weight.block[0], columns // weight.block[1]])
    data = torch.cat([weight.data for weight in weights])
    return FP8Tensor(data, torch.cat(scales)).with_fewest_scales()
