"""NVFP4 block-scaled GEMM and GEMV for PyTorch."""

from typing import TYPE_CHECKING

from .autotune import tune
from .checkpoint.layers import load_layers
from .checkpoint.pretrained import from_pretrained
from .checkpoint.save import save_pretrained
from .errors import BuildError, PerformanceWarning
from .formats.quantize import quantize
from .formats.scale_layout import from_blocked, to_blocked
from .formats.tensor import NVFP4Tensor
from .functional import gemm, gemv
from .nn.convert import quantize_model
from .nn.linear import NVFP4Linear
from .planning import configs, explain, warmup

if TYPE_CHECKING:
    from .nn.parallel import ColwiseParallel, RowwiseParallel

__version__ = "0.1.0"

__all__ = [
    "BuildError",
    "ColwiseParallel",
    "NVFP4Linear",
    "NVFP4Tensor",
    "PerformanceWarning",
    "RowwiseParallel",
    "configs",
    "explain",
    "from_blocked",
    "from_pretrained",
    "gemm",
    "gemv",
    "load_layers",
    "quantize",
    "quantize_model",
    "save_pretrained",
    "to_blocked",
    "tune",
    "warmup",
]


def __getattr__(name: str) -> object:
    # These two need torch.distributed.tensor, which is slow to import.
    if name in ("ColwiseParallel", "RowwiseParallel"):
        from .nn import parallel

        return getattr(parallel, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
