"""Makes the CPU pass for a GPU, so that planning, packing and repeat calls run without one.

In place of each library is a function that reads the packed arguments, holds them to what the
kernel's header demands, and computes through the raw addresses in them.
"""

import ctypes
import math

import pretend_fusion
import torch
from oracle import block, values_of
from pretend_memory import (
    BY_NAME,
    FLOAT_TYPES,
    assert_aligned,
    floats,
    memory,
    output,
    rows_of,
    scale_places,
    values,
)

from nvfp4_cutlass import jit
from nvfp4_cutlass.formats import scaling
from nvfp4_cutlass.kernels import dense, scaled_mm
from nvfp4_cutlass.runtime import device, planner
from nvfp4_cutlass.runtime.kernel import Kernel
from nvfp4_cutlass.tuning import first_use

WORKSPACE_BYTES = 4096


def finish(args, sums):
    batch, m, n = sums.shape
    sums = sums * floats(args.a.global_scale, batch, m, 1)[..., None]
    sums *= floats(args.b.global_scale, batch, n, 1)[:, None] * floats(args.alpha, 1, 1, 1)
    sums = sums * args.host_alpha + floats(args.bias, batch, n, 0)[:, None]
    output(args.out, sums.shape).copy_(sums.float())


def check_for_cutlass(args, family):
    out, size = args.out, FLOAT_TYPES[args.out.type].itemsize
    assert out.column_stride == 1 and args.n % 8 == 0
    assert (out.data | out.row_stride * size | out.batch_stride * size) % 16 == 0
    assert args.splits == 1 or args.splits * (64 if family == "dense" else 256) <= args.k
    assert family == "dense" or args.batch * args.splits <= 65535
    for operand, rows in ((args.a, args.m), (args.b, args.n)):
        assert_aligned(operand, 16)
        assert args.batch == 1 or operand.batch_stride
        if family != "dense":
            scales, size = operand.scales, math.ceil(rows / 128) * math.ceil(args.k / 64) * 512
            assert args.k % 32 == 0 and scales.group_stride == 512 and scales.data % 16 == 0
            assert args.batch == 1 or scales.batch_stride == size


def check_product(name, args):
    """Gives whether the kernel wants a workspace."""
    family = name.partition("-")[0]
    if family in ("dense", "sm100", "sm120"):
        check_for_cutlass(args, family)
        return args.splits > 1
    if family == "sm90_grouped":
        pretend_fusion.check_for_sm90_grouped(args)
        return False
    if family.endswith("_grouped"):
        pretend_fusion.check_for_cutlass_groups(args)
        return True
    if family == "expert_gemv":
        pretend_fusion.check_for_expert_gemv(args)
        return False
    for operand in (args.a, args.b, getattr(args, "up", args.b)):
        assert_aligned(operand, *((16, 2) if family.startswith("sm90") else (8, 1)))
    if family.startswith("sm90"):
        assert args.k % (16 if family == "sm90_fp8" else 32) == 0
        assert 1 <= args.split <= math.ceil(args.k / 256) - args.assisted_chunks
        assert args.a.scales.data or "nvfp4" not in name or name.endswith("prepared")
        return args.streamed or args.assisted_chunks or name.endswith("prepared")
    if name == "gemv-nvfp4" and not args.a.scales.data:
        assert args.k % 32 == 0 and args.k <= 16384 and not (args.up.data or args.residual.data)
        assert_aligned(args.b, 16, 2 if args.b.scales.group_stride == 4 else 16)
    if family == "gemv":
        pretend_fusion.assert_one_set_of_strides(args)
    assert args.warps in (4, 8, 16, 32)
    return False


def fp8_weights(args, kind):
    decoded, scales = rows_of(args.b, 1, args.n, args.k, torch.float8_e4m3fn), args.b.scales
    if not scales.data:
        return decoded.double()
    # Each four places are those of one float, for 64 values.
    _, index = scale_places(scales, 1, args.n, math.ceil(args.k / 64) * 4)
    index = index[..., ::4].repeat_interleave(64, -1)[..., : args.k] // 4
    each = memory(scales.data, (int(index.max()) + 1,), dtype=torch.float32)[index]
    return (decoded.float() * each).to(BY_NAME[kind]).double()


def multiply(name, args):
    family, kind, *_ = name.split("-")
    if family == "sm90_fp8":
        finish(args, values(args.a, kind, 1, args.m, args.k) @ fp8_weights(args, kind).mT)
        return
    if hasattr(args, "groups"):
        pretend_fusion.multiply(name, args)
        return
    kind = "nvfp4" if family in ("sm100", "sm120") else kind
    if family in ("sm100", "sm120") and args.k % 64:  # the last MMA reads the padding
        for operand, rows in ((args.a, args.m), (args.b, args.n)):
            raw, index = scale_places(operand.scales, args.batch, rows, args.k // 16 + 2)
            assert not raw[index[..., -2:]].any()
    a = values(args.a, kind, args.batch, args.m, args.k)
    b = values(args.b, kind if family == "dense" else "nvfp4", args.batch, args.n, args.k)
    finish(args, a @ b.mT)


def unblock(blocked, shape):
    places = block(torch.arange(math.prod(shape)).view(shape), padding=-1)
    return blocked[places >= 0][places[places >= 0].argsort()].view(shape)


def run_finish_sums(args):
    shape = (args.batch, args.m, args.n)
    finish(args, memory(args.workspace, shape, dtype=torch.float32).double())


def run_dequantize(args):
    assert_aligned(args.x, 4)
    decoded = values(args.x, "nvfp4", args.batch, args.rows, args.words * 8).float()
    scale = floats(args.x.global_scale, args.batch, args.rows, args.host_scale).float()
    memory(args.out, decoded.shape, dtype=FLOAT_TYPES[args.type]).copy_(decoded * scale[..., None])


def run_quantize(args):
    assert (args.x.data | args.x.row_stride | args.x.batch_stride) % 16 == 0
    batch, rows, blocks = args.batch, args.rows, args.blocks
    x = rows_of(args.x, batch, rows, blocks * 16, FLOAT_TYPES[args.type]).flatten(0, 1)
    scale = floats(args.x.global_scale, batch, rows, args.host_scale).float().reshape(-1, 1)
    if args.fitted:
        memory(args.maxima, (128 * 4,)).fill_(0xFF)
        scale = memory(args.fitted, (), dtype=torch.float32).copy_(
            scaling.global_scale_for(scaling.largest_of(x))
        )
    values = x.float().unflatten(-1, (-1, 16))
    bits = scaling.max_scales(values, scale)
    data = scaling.encode_blocks(values, bits, scale)
    memory(args.codes, data.shape).copy_(data)
    raw, index = scale_places(args.x.scales, batch, args.padded_rows, args.padded_blocks)
    raw[index] = 0
    raw[index[:, :rows, :blocks]] = bits.view(batch, rows, blocks)


def run_gate_and_quantize(args):
    given, size = args.values, FLOAT_TYPES[args.values.type].itemsize
    assert (given.data | given.row_stride * size | given.batch_stride * size) % 16 == 0
    assert given.column_stride == 1 and args.to.data % 8 == 0
    assert size == 4 or not (args.is_gated or args.activation.curve)
    products = output(given, (1 + args.is_gated, args.rows, args.blocks * 16)).float()
    x = pretend_fusion.activated(args, *products).clone()
    if args.used_rows:
        x[int(pretend_fusion.integers(args.used_rows, 1)) :] = 0
    scale = floats(args.to.global_scale, 1, 1, args.host_scale).float()
    if args.fitted:
        scale = memory(args.fitted, (args.rows, 1), dtype=torch.float32)
        scale.copy_(x.abs().amax(1, keepdim=True) * (1 / 2688))
    bits = scaling.max_scales(x.unflatten(-1, (-1, 16)), scale)
    data = scaling.encode_blocks(x.unflatten(-1, (-1, 16)), bits, scale)
    rows_of(args.to, 1, *data.shape).copy_(data)
    raw, index = scale_places(args.to.scales, 1, args.padded_rows, args.padded_blocks)
    raw[index] = 0
    raw[index[0, : args.rows, : args.blocks]] = bits


def run_scale_layout(args):
    assert args.blocked % 16 == 0
    shape = (args.batch, args.rows, args.columns)
    linear = memory(args.linear, shape, (args.batch_stride, args.row_stride, args.column_stride))
    blocked = memory(args.blocked, block(linear).shape)
    if args.to_blocked:
        blocked.copy_(block(linear))
    else:
        linear.copy_(unblock(blocked, shape))


HELPERS = {
    "finish_sums": run_finish_sums,
    "finish_fusion": pretend_fusion.run_finish_fusion,
    "routing": pretend_fusion.run_routing,
    "combine": pretend_fusion.run_combine,
    "dequantize": run_dequantize,
    "quantize": run_quantize,
    "gate_and_quantize": run_gate_and_quantize,
    "scale_layout": run_scale_layout,
}


class PretendGpu:
    """`launches` names each kernel launched; `built` each that was loaded or built."""

    def __init__(self, monkeypatch, arch, sm_count=None):
        self.device, self.gpu = torch.device("cpu"), device.named_gpu(f"sm_{arch}", sm_count)
        self.launches, self.built, self.computes = [], set(), True
        monkeypatch.setattr(device, "_describe", lambda d: self.gpu if d.type == "cpu" else None)
        monkeypatch.setattr(first_use, "TESTED_ARCHS", {arch})
        monkeypatch.setattr(planner, "_plans", type(planner._plans)())
        monkeypatch.setattr(Kernel, "load", lambda kernel, on: self.load(kernel))
        monkeypatch.setattr(Kernel, "is_usable", lambda kernel, on: bool(self.load(kernel)))
        monkeypatch.setattr(jit, "ensure_built", lambda s: self.built.update(x.name for x in s))
        # The CPU has neither of these libraries' products.
        monkeypatch.setattr(dense, "_multiply_with_cublas", self.cublas)
        monkeypatch.setattr(scaled_mm, "nvfp4_scaled_mm", self.cublaslt)

    def load(self, kernel):
        self.built.add(kernel.name)
        return lambda packed: self.enter(kernel, packed)

    def enter(self, kernel, packed):
        assert len(packed) == ctypes.sizeof(kernel.args)
        name, args = kernel.name, kernel.args.from_buffer_copy(packed)
        assert args.queue.sm_count == self.gpu.sm_count
        wants_workspace = name not in HELPERS and check_product(name, args)
        if getattr(args, "workspace_bytes_wanted", None):
            answer = ctypes.c_int64.from_address(args.workspace_bytes_wanted)
            answer.value = WORKSPACE_BYTES * wants_workspace
            return
        self.launches.append(name)
        if wants_workspace:  # first, so that any operand that it overlaps is spoilt
            memory(args.workspace, (WORKSPACE_BYTES,)).fill_(0xFF)
        if self.computes:
            HELPERS.get(name, lambda args: multiply(name, args))(args)

    def cublas(self, a, b, sums):
        if self.computes:
            sums.copy_(a.double() @ b.double().mT)

    def cublaslt(self, a, b, a_scales, b_scales, out):
        # torch's own checks of shapes, strides and types, then the product by its definition.
        torch._scaled_mm(*(t.to("meta") for t in (a, b, a_scales, b_scales)), out_dtype=out.dtype)
        assert a.is_contiguous() and b.T.is_contiguous()

        def decoded(data, scales):
            rows, blocks = len(data), data.shape[1] // 8
            linear = unblock(scales.view(torch.uint8), (rows, blocks + -blocks % 4))
            assert not linear[:, blocks:].any()  # the last MMA reads the padding
            return values_of(data.view(torch.uint8), linear[:, :blocks])

        self.launches.append("cublaslt")
        out.copy_(decoded(a, a_scales) @ decoded(b.T, b_scales).T)
