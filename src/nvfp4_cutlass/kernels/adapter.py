"""Launches the CUTLASS GEMMs that are built through cpp/adapter/gemm.cuh."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import torch

from ..errors import PerformanceWarning
from ..formats import scale_layout
from ..formats.matrix import Matrix, strides_of
from ..gpu import Gpu, Kernel
from . import abi
from .backend import Backend
from .call import Call, Problem
from .config import Config

_OUT_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
_SCALE_SLOTS = (1, 4)  # in Call.addresses()


def cutlass_kernel(
    family: str, config: Config, out_dtype: torch.dtype, input_kind: str | None = None
) -> Kernel:
    kinds = [*filter(None, [input_kind]), _OUT_NAMES[out_dtype]]
    m, n = (config.rows, config.tokens) if config.swapped else (config.tokens, config.rows)
    flags = {"swapped": config.swapped, "split": config.k_split > 1}
    parameters = [*map(abi.CPP_TYPES.get, kinds), m, n, config.depth, *map(int, flags.values())]
    return Kernel(
        "-".join([family, *kinds, f"{m}x{n}x{config.depth}", *filter(flags.get, flags)]),
        f"{family}.cuh",
        "GemmArgs",
        f"{family}::Gemm<{', '.join(map(str, parameters))}>::run",
        abi.GEMM_FIELDS,
        uses_cutlass=True,
        build_gigabytes=2 if family == "dense" else 6,
    )


def output_refusal(problem: Problem) -> str | None:
    return f"needs N to be a multiple of 8, got {problem.n}" if problem.n % 8 else None


def with_storable_out(call: Call) -> Call:
    """`call`, or if TMA cannot write its output, the same with a contiguous stand-in."""
    out = call.out
    *outer, inner = strides_of(out)
    offsets = [out.data_ptr(), *(step * out.element_size() for step in outer)]
    if inner == 1 and all(offset % 16 == 0 for offset in offsets):
        return call
    warnings.warn(
        "out is filled through a copy, because its rows are not contiguous and aligned to 16 bytes",
        PerformanceWarning,
        stacklevel=2,
    )
    return replace(call, out=torch.empty(out.shape, dtype=out.dtype, device=out.device))


def without_sharing(matrix: Matrix) -> Matrix:
    """A copy of the data for each batch, if they share one."""
    shared = len(matrix.data) > 1 and matrix.data.stride(0) == 0
    return replace(matrix, data=matrix.data.contiguous()) if shared else matrix


def with_blocked_scales(matrix: Matrix) -> Matrix:
    """The scales as CUTLASS and cuBLAS read them: blocked, and each batch after the last."""
    assert matrix.scales is not None
    scales = matrix.scales
    if matrix.is_blocked and matrix.k % 64:
        # The last MMA reads the padding, and NaN x 0 is NaN. Only our own is sure to be zero.
        scales = matrix.linear_scales()
    if scales.ndim == 3:
        scales = scale_layout.to_blocked(scales)
    elif not scales.is_contiguous() or scales.data_ptr() % 16:
        scales = scales.clone(memory_format=torch.contiguous_format)
    return replace(matrix, scales=scales)


class BlockScaledBackend(Backend):
    """NVFP4 x NVFP4 on Blackwell's FP4 tensor cores. The header has the backend's name."""

    def __init__(self, name: str, family: int, configs: list[Config]) -> None:
        super().__init__(name, configs)
        self.family = family  # the architecture's number, less its last digit

    def refusal(self, problem: Problem, gpu: Gpu | None) -> str | None:
        if gpu is None or gpu.arch // 10 != self.family:
            return f"needs tensors on a GPU of the sm_{self.family}0 family"
        if problem.activations != "nvfp4":
            return "needs NVFP4 activations"
        if problem.k % 32:
            return f"needs K to be a multiple of 32, got {problem.k}"
        rows = max(problem.m, problem.n)
        if problem.batch * scale_layout.blocked_size(rows, problem.k // 16) >= 2**31:
            return "needs each operand's scales to take less than 2 GiB"
        return output_refusal(problem)

    def configs_for(self, problem: Problem, gpu: Gpu | None) -> list[Config]:
        return [c for c in self.configs.values() if c.k_split == 1 or c.k_split * 256 <= problem.k]

    def kernels(self, config: Config, problem: Problem, gpu: Gpu) -> list[Kernel]:
        return [cutlass_kernel(self.name, config, problem.out_dtype), scale_layout.KERNEL]

    def run(self, call: Call, config: Config) -> abi.Relaunch | None:
        kernel = cutlass_kernel(self.name, config, call.out.dtype)
        return run_block_scaled(kernel.on(call.out.device), call, config)


def run_block_scaled(
    launch: Callable[..., None], call: Call, config: Config
) -> abi.Relaunch | None:
    batch = call.problem.batch
    if batch > 1 and call.b.data.stride(0) == 0:  # CUTLASS cannot share an operand among batches
        for index in range(batch):
            run_block_scaled(launch, call.part(slice(index, index + 1)), config)
        return None
    given = with_storable_out(call.aligned(code_bytes=16, scale_bytes=1))
    given = replace(given, a=without_sharing(given.a))
    ready = replace(given, a=with_blocked_scales(given.a), b=with_blocked_scales(given.b))
    relaunch = abi.bind_with_workspace(launch, ready, config)
    relaunch(ready.addresses(), call.host_alpha)
    if ready.out is not call.out:
        call.out.copy_(ready.out)

    if given.addresses() != call.addresses():
        return None
    for slot, before, after in zip(_SCALE_SLOTS, (call.a, call.b), (ready.a, ready.b), strict=True):
        if before.is_blocked and after.scales is not before.scales:
            return None
        if not before.is_blocked:
            relaunch = _reformatting(relaunch, slot, before)
    return relaunch


def _reformatting(relaunch: abi.Relaunch, slot: int, matrix: Matrix) -> abi.Relaunch:
    """Puts a blocked copy of the linear scales in `slot` first."""
    assert matrix.scales is not None
    reformat = scale_layout.bind_to_blocked(matrix.scales)

    def reformat_then_launch(addresses: list[int], host_alpha: float) -> None:
        blocked = reformat(addresses[slot])
        addresses[slot] = blocked.data_ptr()
        relaunch(addresses, host_alpha)

    return reformat_then_launch
