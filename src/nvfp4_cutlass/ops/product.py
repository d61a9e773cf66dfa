"""The operands of one product, their checks and their steps. gemm, gemv and layers end here."""

from typing import NamedTuple

import torch

from ..formats.tensor import NVFP4Tensor
from ..kernels import BACKENDS
from ..kernels.call import Call
from ..runtime.plan import Result
from ..runtime.planner import Bytes
from ..runtime.steps import Steps
from ..tuning import selection
from . import arguments
from .folding import Folding

_LARGEST_COUNT = 2**31 - 1024  # of M, of N and of batches; leaves room to round up to a tile


class Product(NamedTuple):
    """The table of the gemm operator; see Planner."""

    a: Bytes  # or floats
    a_scales: Bytes | None
    a_global_scale: torch.Tensor | None
    b: Bytes
    b_scales: Bytes
    b_global_scale: torch.Tensor | None
    bias: torch.Tensor | None = None
    alpha: torch.Tensor | None = None
    out: torch.Tensor | None = None
    host_alpha: float = 1.0  # the product of every multiplier that was given as a number
    is_gemv: bool = False
    a_layout: str = "linear"
    b_layout: str = "linear"
    out_dtype: torch.dtype | None = None
    backend: str = "auto"
    config: str | None = None

    @property
    def aliases(self) -> dict[str, str]:
        """What the caller knows each tensor as."""
        return {
            operand + part: name
            for operand, name in zip("ab", arguments.names(self.is_gemv), strict=True)
            for part in ("", "_scales", "_global_scale")
        }


def _operands(p: Product) -> tuple[arguments.Activations, NVFP4Tensor]:
    a = p.a if p.a_scales is None else NVFP4Tensor(p.a, p.a_scales, p.a_global_scale, p.a_layout)
    return a, NVFP4Tensor(p.b, p.b_scales, p.b_global_scale, p.b_layout)


def describe(p: Product) -> list[Result]:
    a, b = _operands(p)
    arguments.check_activations(arguments.names(p.is_gemv)[0], a)
    geometry = arguments.check(a, b, p.bias, p.alpha, p.is_gemv)
    shape = (*geometry.lead, b.shape[-2])
    return [Result(shape, arguments.check_out(p.out, p.out_dtype, a, shape))]


def add_steps(steps: Steps, p: Product, out: torch.Tensor) -> None:
    a, b = _operands(p)
    selection.requested_backend(p.backend, p.config)
    folding = Folding(steps, arguments.check(a, b, p.bias, p.alpha, p.is_gemv))
    if max(folding.m, out.shape[-1], folding.batch) > _LARGEST_COUNT:
        raise ValueError(
            f"M, N and the batch must each be at most {_LARGEST_COUNT}, got {folding.m}, "
            f"{out.shape[-1]} and {folding.batch}"
        )
    if out.numel() == 0:
        return
    # With no K, only the epilogue is left.
    wanted = (p.backend, p.config) if b.shape[-1] else ("reference", None)
    with folding.output(out) as folded:
        epilogue = folding.epilogue(p.bias, p.alpha)
        call = Call(folding.tokens(a), folding.weights(b), folded, epilogue, p.host_alpha)
        choice = selection.usable(call.problem, steps.device, *wanted)
        backend = BACKENDS[choice.backend]
        backend.add_steps(steps, call, backend.configs[choice.config])
