"""Packs a Call into the GemmArgs of cpp/common/abi.h."""

import ctypes
import struct
from collections.abc import Callable

import torch

from ..formats.matrix import (
    FLOAT_TYPES,
    FLOATS_FIELDS,
    OPERAND_FIELDS,
    packed_float_strides,
    strides_of,
)
from ..gpu import Kernel, allocator
from .call import Call
from .config import Config

# Repeats a call on other tensors of the same geometry. Takes Call.addresses() and host_alpha.
Relaunch = Callable[[list[int], float], None]

CPP_TYPES = {"nvfp4": "Nvfp4", "fp16": "__half", "bf16": "__nv_bfloat16", "fp32": "float"}
GEMM_FIELDS = OPERAND_FIELDS * 2 + "P32s" + FLOATS_FIELDS * 2 + "16sf12sPP"


def gemm_kernel(name: str, header: str, entry: str, *, uses_cutlass: bool = False) -> Kernel:
    return Kernel(name, header, "GemmArgs", entry, GEMM_FIELDS, uses_cutlass)


def bind(launch: Callable[..., None], call: Call, config: Config) -> Callable[..., None]:
    """A Relaunch that also takes the two workspace addresses of GemmArgs."""
    a0, a1, a2 = call.a.packed_strides()
    b0, b1, b2 = call.b.packed_strides()
    out = struct.pack("3qi4x", *strides_of(call.out), FLOAT_TYPES[call.out.dtype])
    bias, alpha = packed_float_strides(call.bias), packed_float_strides(call.alpha)
    problem = call.problem
    sizes = struct.pack("4i", problem.m, problem.n, problem.k, problem.batch)
    division = struct.pack("3i", config.k_split, *config.cluster)

    def relaunch(
        p: list[int], host_alpha: float, workspace: int = 0, bytes_wanted: int = 0
    ) -> None:
        launch(
            p[0], a0, p[1], a1, p[2], a2,
            p[3], b0, p[4], b1, p[5], b2,
            p[6], out, p[7], bias, p[8], alpha,
            sizes, host_alpha, division, workspace, bytes_wanted,
        )  # fmt: skip

    return relaunch


def bind_with_workspace(launch: Callable[..., None], call: Call, config: Config) -> Relaunch:
    """As bind(), with a fresh workspace for each launch, since streams must not share one."""
    relaunch = bind(launch, call, config)
    wanted = ctypes.c_int64()
    relaunch(call.addresses(), 1.0, 0, ctypes.addressof(wanted))
    if wanted.value == 0:
        return relaunch
    new_workspace = allocator((wanted.value,), torch.uint8, call.out.device)

    def with_workspace(addresses: list[int], host_alpha: float) -> None:
        workspace = new_workspace()
        relaunch(addresses, host_alpha, workspace.data_ptr())

    return with_workspace
