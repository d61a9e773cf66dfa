"""Holds what the backends on Blackwell's FP4 tensor cores share."""

import itertools
from collections.abc import Callable
from dataclasses import replace

from ...formats import scale_layout
from ...formats.codes import BLOCK
from ...formats.matrix import ALL, Matrix
from ...runtime.device import Gpu
from ...runtime.kernel import Kernel
from ...runtime.memory import ceil_div
from ...runtime.steps import Steps
from ..base.call import Call, Problem
from ..elementwise.finish_fusion import Unfused
from . import wrapper
from .wrapper import Config

# CUTLASS's grid has a block for each tile and split, and CUDA limits its second and third sides.
_GRID_SIDE = 65535
_MOST_ROWS = 2**21  # of either operand, in one launch
_MOST_SPLITS = 8


def check_rule(name: str, is_kept: bool, rule: str) -> None:
    if not is_kept:
        raise ValueError(f"config {name!r} is not legal: {rule}")


def splits_in(name: str, digits: str | None) -> int:
    """Returns the number of splits from the digits, if any, that follow "_split" in a name."""
    is_legal = digits is None or 2 <= int(digits) <= _MOST_SPLITS
    check_rule(name, is_legal, f"K can be split from 2 to {_MOST_SPLITS} ways")
    return int(digits or 1)


def with_blocked_scales(steps: Steps, matrix: Matrix) -> Matrix:
    """Returns the matrix with scales as CUTLASS and cuBLAS read them: blocked, and contiguous."""
    assert matrix.scales is not None
    scales, extent = matrix.scales, (matrix.data.shape[1], matrix.blocks)
    if matrix.layout == "blocked":
        if matrix.blocks % 4 == 0:
            return replace(matrix, scales=scale_layout.packed(steps, scales))
        # The last MMA reads the padding, and NaN x 0 is NaN. Only our own is sure to be zero.
        scales = scale_layout.converted(steps, scales, *extent, "linear")
    scales = scale_layout.converted(steps, scales, *extent, "blocked")
    return replace(matrix, scales=scales, layout="blocked")


class BlockScaled(Unfused[Config]):
    """Multiplies NVFP4 by NVFP4 with CUTLASS. The C++ header has the backend's name."""

    activations = ("nvfp4",)
    k_multiple = 32
    n_multiple = wrapper.N_MULTIPLE
    scale_layout = "blocked"

    def __init__(
        self, arch: int, outputs_per_clock: int, parse: Callable[[str], Config | None], names: str
    ) -> None:
        """`outputs_per_clock` is an SM's rate for 256 values of K. Selection ranks only `names`."""
        super().__init__(f"sm{arch}", filter(None, map(parse, names.split())))
        self.parse = parse
        self.archs = [each for each in range(arch, arch + 10) if Gpu(each, 1).has_cutlass_fp4]
        self.hardware = f"a GPU of the sm_{arch} family"
        self._outputs_per_clock = outputs_per_clock

    def refusal(self, problem: Problem, gpu: Gpu | None) -> str | None:
        if refusal := super().refusal(problem, gpu):
            return refusal
        rows = max(problem.m, problem.n)
        if problem.batch * scale_layout.blocked_size(rows, problem.k // BLOCK) >= 2**31:
            return "needs each operand's scales to take less than 2 GiB"
        return None

    def config_named(self, name: str) -> Config | None:
        return None if name.endswith("_grouped") else self.configs.get(name) or self.parse(name)

    def config_refusal(self, config: Config, problem: Problem, gpu: Gpu | None) -> str | None:
        return config.split_refusal(problem.k, 256)

    def cost(self, config: Config, problem: Problem, gpu: Gpu) -> float:
        """Estimates clock cycles on the busiest SM, from the sizes of the MMA and its loads."""
        p, (m, n), (across_m, across_n) = problem, config.tile, config.cluster
        size_m, size_n = (p.n, p.m) if config.swapped else (p.m, p.n)
        block_m = 128  # two SMs share a tile of 256
        clusters = p.batch * ceil_div(size_m, block_m * across_m) * ceil_div(size_n, n * across_n)
        # Clusters of more than two blocks cannot cover every SM.
        sms = gpu.sm_count if across_m * across_n <= 2 else gpu.sm_count * 9 // 10
        waves = ceil_div(clusters * config.splits, max(1, sms // (across_m * across_n)))
        # For 256 values of K, which is 144 bytes a row. A cluster reads a shared tile from L2 once.
        mma = block_m * n / self._outputs_per_clock
        into_sm = (block_m + n * block_m / m) * 144 / 64
        from_l2 = (block_m / across_n + n / across_m) * 144 / 48
        steps = ceil_div(ceil_div(p.k, 256), config.splits)
        finish = 8 * n + (config.splits - 1) * 3000  # the parts of a split are added in turn
        return waves * (steps * max(mma, into_sm, from_l2) + finish + 100 * across_m * across_n)

    def plain_kernels(self, config: Config, problem: Problem, gpu: Gpu) -> list[Kernel]:
        return [wrapper.kernel(self.name, config, problem.out_dtype), scale_layout.KERNEL]

    def add_plain_steps(self, steps: Steps, call: Call, config: Config) -> None:
        kernel = wrapper.kernel(self.name, config, call.out.dtype)
        shares_weights = call.b.data.stride(0) == 0  # see wrapper.launch
        most = (1 if shares_weights else _GRID_SIDE // config.splits, _MOST_ROWS, _MOST_ROWS)
        sides = [
            [ALL] if size <= step else [slice(at, at + step) for at in range(0, size, step)]
            for size, step in zip(call.out.shape, most, strict=True)
        ]
        for piece in itertools.product(*sides):
            part = call.part(*piece).aligned(steps, code_bytes=16, scale_bytes=1)
            a, b = with_blocked_scales(steps, part.a), with_blocked_scales(steps, part.b)
            wrapper.launch(steps, kernel, replace(part, a=a, b=b), config)
