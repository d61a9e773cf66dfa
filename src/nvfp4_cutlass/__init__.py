"""NVFP4 block-scaled GEMM and GEMV for PyTorch."""

from .errors import BuildError, PerformanceWarning
from .formats.quantize import quantize
from .formats.scale_layout import from_blocked, to_blocked
from .formats.tensor import NVFP4Tensor
from .functional import gemm, gemv
from .planning import configs, explain, warmup

__version__ = "0.1.0"

__all__ = [
    "BuildError",
    "NVFP4Tensor",
    "PerformanceWarning",
    "configs",
    "explain",
    "from_blocked",
    "gemm",
    "gemv",
    "quantize",
    "to_blocked",
    "warmup",
]
