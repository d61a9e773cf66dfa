"""FP8 weights in plain PyTorch: decodes them to the input's type, a piece at a time."""

from collections.abc import Iterator

import torch

from ...formats.fp8 import FP8Tensor
from ...runtime.steps import Steps
from ..base.backend import Backend
from ..base.call import Call
from ..base.config import Config

_PIECE_VALUES = 1 << 23


def decoded_pieces(weight: FP8Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, torch.Tensor]]:
    """Yields each range of rows of an [N, K] weight with its values."""
    n, k = weight.shape
    step = max(1, _PIECE_VALUES // max(1, k))
    for start in range(0, n, step):
        stop = min(n, start + step)
        part = weight if n <= step else weight.rows(torch.arange(start, stop, device=weight.device))
        yield slice(start, stop), part.dequantize(dtype)


def _compute(
    x: torch.Tensor, weight: FP8Tensor, bias: torch.Tensor | None, out: torch.Tensor
) -> None:
    for rows, values in decoded_pieces(weight, x.dtype):
        own_bias = None if bias is None else bias[0, rows].to(x.dtype)
        out[:, rows] = torch.nn.functional.linear(x, values, own_bias)


class TorchFp8(Backend[Config]):
    archs = None
    weights = ("fp8",)
    activations = ("fp16", "bf16", "fp32", "float64")
    features = ("bias",)
    k_multiple = 1

    def add_steps(self, steps: Steps, call: Call, config: Config) -> None:
        assert len(call.out) == 1 and call.host_alpha == 1
        steps.in_torch(
            _compute, call.a.data[0], call.b.as_fp8()[0], call.epilogue.bias, call.out[0]
        )


TORCH_FP8 = TorchFp8("torch_fp8", [Config("decode_and_linear")])
