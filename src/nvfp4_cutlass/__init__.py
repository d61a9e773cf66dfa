"""NVFP4 block-scaled GEMM and GEMV for PyTorch."""

__version__ = "0.3.0"

from typing import TYPE_CHECKING

from . import old_pickles as old_pickles
from .checkpoint.layers import load_layers
from .dispatch.explain import configs, explain
from .errors import BuildError, PerformanceWarning
from .formats.joining import cat, stack
from .formats.mxfp4 import from_mxfp4
from .formats.quantize import quantize
from .formats.scale_layout import from_blocked, to_blocked
from .formats.tensor import NVFP4Tensor
from .generation import optimize
from .integrations import from_pretrained, register_diffusers, register_transformers
from .jit.toolchain import get_include
from .kernels.activation import ClampedSwiGLU
from .models.dequantize import dequantize_model
from .models.merge import merge_adapters
from .models.quantize import quantize_model
from .models.save import save_pretrained
from .nn.experts import NVFP4Experts
from .nn.linear import NVFP4Linear
from .nn.warmup import warmup
from .ops.gated import gated_gemm
from .ops.gemm import gemm, gemv
from .ops.grouped import grouped_gemm
from .ops.moe import moe
from .tuning.autotune import tune

if TYPE_CHECKING:
    from .nn.parallel import ColwiseParallel, RowwiseParallel

__all__ = [
    "BuildError",
    "ClampedSwiGLU",
    "ColwiseParallel",
    "NVFP4Experts",
    "NVFP4Linear",
    "NVFP4Tensor",
    "PerformanceWarning",
    "RowwiseParallel",
    "cat",
    "configs",
    "dequantize_model",
    "explain",
    "from_blocked",
    "from_mxfp4",
    "from_pretrained",
    "gated_gemm",
    "gemm",
    "gemv",
    "get_include",
    "grouped_gemm",
    "load_layers",
    "merge_adapters",
    "moe",
    "optimize",
    "quantize",
    "quantize_model",
    "register_diffusers",
    "register_transformers",
    "save_pretrained",
    "stack",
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
