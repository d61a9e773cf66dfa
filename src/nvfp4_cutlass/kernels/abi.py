"""A Call as the GemmArgs of cpp/common/abi.h."""

from ctypes import c_float, c_int32, c_int64, c_void_p

import torch

from ..formats.dtypes import FLOAT_TYPES
from ..formats.matrix import Floats, Operand, floats
from ..runtime.kernel import Kernel, Queue, Struct, ints
from ..runtime.memory import strides_of
from ..runtime.placeholders import address_of
from ..runtime.steps import Steps
from .call import Call

CPP_TYPES = {"nvfp4": "Nvfp4"} | {kind.name: kind.cpp for kind in FLOAT_TYPES.values()}


class Output(Struct):
    cpp_name = "Output"
    _fields_ = (
        ("data", c_void_p),
        *ints("batch_stride row_stride column_stride", c_int64),
        ("type", c_int32),
    )


class GemmArgs(Struct):
    cpp_name = "GemmArgs"
    _fields_ = (
        ("a", Operand),
        ("b", Operand),
        ("out", Output),
        ("bias", Floats),
        ("alpha", Floats),
        *ints("m n k batch"),
        ("host_alpha", c_float),
        ("workspace", c_void_p),
        ("workspace_bytes_wanted", c_void_p),
        ("queue", Queue),
    )


def launch(
    steps: Steps, kernel: Kernel, call: Call, *, may_want_workspace: bool = False, **own: int
) -> None:
    """`own` are the fields that the kernel's struct adds to GemmArgs."""
    out, (batch, m, n) = call.out, call.out.shape
    args = kernel.args(
        a=call.a.operand(),
        b=call.b.operand(),
        out=Output(address_of(out), *strides_of(out), FLOAT_TYPES[out.dtype].code),
        bias=floats(call.epilogue.bias),
        alpha=floats(call.epilogue.alpha),
        m=m,
        n=n,
        k=call.b.k,
        batch=batch,
        host_alpha=call.host_alpha,
        **own,
    )
    if may_want_workspace and (size := steps.ask(kernel, args, "workspace_bytes_wanted")):
        args.workspace = address_of(steps.scratch((size,), torch.uint8))
    steps.launch(kernel, args)
