"""QuantizedEmbedding: an embedding table that stays in NVFP4 or FP8."""

import torch

from ..formats.fp8 import FP8Tensor
from ..formats.tensor import NVFP4Tensor
from ..kernels.base.call import Problem
from .holder import Weight, WeightHolder


class QuantizedEmbedding(torch.nn.Embedding, WeightHolder):  # type: ignore[misc]
    """A frozen NVFP4 or FP8 table, of which a call decodes only the rows that it looks up.

    `multiplier` scales the result, as Gemma's and BART's embeddings do.
    """

    max_norm, norm_type, scale_grad_by_freq, sparse = None, 2.0, False, False

    def __init__(
        self, weight: Weight, padding_idx: int | None = None, multiplier: float = 1.0
    ) -> None:
        WeightHolder.__init__(self, weight)  # Embedding's would allocate a dense weight
        self.num_embeddings, self.embedding_dim = weight.shape
        self.padding_idx, self.multiplier = padding_idx, multiplier

    reset_parameters = WeightHolder.reset_parameters

    def _problems(self, dtype: torch.dtype) -> list[Problem]:
        return []

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = _rows(self.weight, input.flatten()).dequantize(self._dtype)  # type: ignore[arg-type]
        values = rows.view(*input.shape, self.embedding_dim)
        return values if self.multiplier == 1 else values * self.multiplier


def _rows(weight: Weight, ids: torch.Tensor) -> Weight:
    if isinstance(weight, FP8Tensor):
        return weight.rows(ids)
    scale = weight.global_scale
    if isinstance(scale, torch.Tensor) and scale.numel() != 1:
        scale = scale.index_select(0, ids)
    return NVFP4Tensor(weight.data.index_select(0, ids), weight.scales.index_select(0, ids), scale)
