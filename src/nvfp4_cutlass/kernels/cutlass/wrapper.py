"""The CUTLASS GEMMs that are built through cpp/adapter/gemm.cuh and grouped.cuh."""

from dataclasses import dataclass, replace

import torch

from ...formats.dtypes import FLOAT_TYPES
from ...runtime.kernel import Kernel, struct_fields
from ...runtime.steps import Steps
from ..base import abi
from ..base.call import Call
from ..base.config import Tiled

N_MULTIPLE = 8  # TMA stores 16 bytes at a time


@dataclass(frozen=True)
class Config(Tiled):
    depth: int  # values of K in one stage of the pipeline
    swapped: bool = False  # the weights lie along CUTLASS's M
    splits: int = 1  # how many blocks share a tile's K
    cluster: tuple[int, int] = (1, 1)  # along CUTLASS's M and N

    @property
    def tile(self) -> tuple[int, int]:
        """Returns the tile's sizes along CUTLASS's M and N."""
        return (self.rows, self.tokens) if self.swapped else (self.tokens, self.rows)

    @property
    def cluster_tile(self) -> tuple[int, int]:
        return self.tokens * self.cluster[self.swapped], self.rows * self.cluster[not self.swapped]

    @property
    def listed_tokens(self) -> int:
        """Returns 128, since each entry must start a new tile of blocked scales."""
        return 128

    def split_refusal(self, k: int, least: int) -> str | None:
        """Returns a refusal unless each split gets at least `least` values of K."""
        is_too_short = self.splits > 1 and k < self.splits * least
        return f"needs K to be at least {self.splits * least}" if is_too_short else None


class Args(abi.GemmArgs):
    cpp_name = "adapter::Args"
    _fields_ = struct_fields("splits cluster_m cluster_n")


def kernel(
    family: str, config: Config, out_dtype: torch.dtype, *input_kinds: str, gigabytes: int = 6
) -> Kernel:
    kinds, (m, n) = [*input_kinds, FLOAT_TYPES[out_dtype].name], config.tile
    is_grouped = family.endswith("_grouped")
    flags = {"swapped": config.swapped} | ({} if is_grouped else {"split": config.splits > 1})
    parameters = [*map(abi.CPP_TYPES.get, kinds), m, n, config.depth, *map(int, flags.values())]
    return Kernel(
        "-".join([family, *kinds, f"{m}x{n}x{config.depth}", *filter(flags.get, flags)]),
        f"adapter/{family}.cuh",
        f"{family}::Gemm<{', '.join(map(str, parameters))}>::run",
        abi.FusedArgs if is_grouped else Args,
        uses_cutlass=True,
        build_gigabytes=gigabytes,
    )


def launch(steps: Steps, kernel: Kernel, call: Call, config: Config) -> None:
    """Adds the launch. The operands must be aligned, and batches must not share the weights."""
    a = call.a
    if len(a.data) > 1 and a.data.stride(0) == 0:  # CUTLASS cannot share an operand among batches
        a = replace(a, data=steps.copied(a.data))
    with steps.aligned_output(call.out) as out:
        abi.launch(
            steps,
            kernel,
            replace(call, a=a, out=out),
            may_want_workspace=True,
            splits=config.splits,
            cluster_m=config.cluster[0],
            cluster_n=config.cluster[1],
        )
