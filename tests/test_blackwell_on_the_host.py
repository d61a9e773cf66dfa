"""What can be shown about the CUTLASS kernels for Blackwell without the GPU.

kernel_builds.py says which are compiled.
"""

import itertools
import re

import pytest
import torch
from host_gemm import broken_tma_rules, on_the_host
from machine_code import disassemble, spilled_bytes
from oracle import assert_product, poisoned, random_operand

import nvfp4_cutlass as nv
from nvfp4_cutlass.formats.matrix import Matrix
from nvfp4_cutlass.formats.scale_layout import blocked_size
from nvfp4_cutlass.kernels import BACKENDS, adapter, block_scaled
from nvfp4_cutlass.kernels.call import Call, Epilogue, Problem
from nvfp4_cutlass.runtime import planner
from nvfp4_cutlass.runtime.steps import Steps

pytestmark = pytest.mark.filterwarnings("ignore::nvfp4_cutlass.PerformanceWarning")
each_build = pytest.mark.builds("sm100", "sm120")

SHARED_LIMIT = {"sm100": 227 * 1024, "sm120": 99 * 1024}


@pytest.fixture
def host(build, pretend, monkeypatch):
    host = on_the_host(build, pretend)
    # A split of a short K is slow but right, and the host's reference is slow at a long one.
    host.divides = adapter.Config.divides
    monkeypatch.setattr(adapter.Config, "divides", lambda *_: True)
    return host


@each_build
def test_machine_code(host, build):
    family, (config, _) = build.family, build.uses[0]
    assert spilled_bytes(host.path) == 0
    assert 0 < host.library.host_shared_bytes() <= SHARED_LIMIT[family]
    code = disassemble(host.path)
    assert "UTMALDG" in code and "UTMASTG" in code
    if family == "sm120":
        assert re.search(r"OMMA\.SF\S*E2M1\.E2M1\.UE4M3", code)
    else:
        assert "UTCOMMA" in code
        assert bool(re.search(r"UTCOMMA\S*\.2CTA", code)) == config.name.startswith("2sm")


@each_build
def test_our_scale_layout_is_cutlass_s(host, build):
    for shape in itertools.product((1, 3), (1, 127, 128, 129, 300), (1, 2, 4, 5, 30)):
        scales = torch.randint(1, 127, shape, dtype=torch.uint8)
        ours = nv.to_blocked(scales).flatten()
        for offsets in host.scale_offsets(*shape):
            assert torch.equal(ours[offsets], scales)


@each_build
@pytest.mark.parametrize(
    ("a_lead", "b_lead", "k"),
    [
        ((1,), (8,), 32),
        ((131,), (136,), 96),
        ((3, 5), (3, 264), 160),
        ((2, 1), (2, 40), 1056),
        ((7,), (2, 24), 64),
        ((2, 7), (24,), 64),
    ],
)
def test_the_arguments_give_the_right_product(host, build, layout, a_lead, b_lead, k):
    a = random_operand("nvfp4", (*a_lead, k), "cpu", layout, torch.rand(a_lead), (0x20, 0x40))
    b = random_operand("nvfp4", (*b_lead, k), "cpu", layout, torch.rand(b_lead), (0x20, 0x40))
    *lead, m, n = (a.values @ b.values.mT).shape
    bias = torch.randn(*lead, n).bfloat16()
    # A margin of 3 is misaligned.
    for (config, dtype), margin in itertools.product(build.uses, (8, 3)):
        frame = poisoned((*lead, m + 1, n + 2 * margin), dtype, "cpu")
        out = frame[..., 1:, margin:-margin]
        nv.gemm(a.given, b.given, bias=bias, alpha=torch.tensor([0.5]), out=out, config=config.name)
        assert_product(out, a.values, b.values, 0.5, bias[..., None, :])
        assert frame.isnan().sum() == frame.numel() - out.numel()


@each_build
def test_a_repeated_call_uses_its_own_operands(host, build, layout):
    config, dtype = build.uses[0]
    for alpha in (2.0, 3.0):
        a, b = (
            random_operand("nvfp4", (2, rows, 512), "cpu", layout, None, (0x20, 0x40))
            for rows in (5, 136)
        )
        result = nv.gemm(a.given, b.given, alpha=alpha, out_dtype=dtype, config=config.name)
        assert_product(result, a.values, b.values, alpha)


@each_build
def test_the_host_reference_notices_reversed_nibbles(host, build):
    config, dtype = build.uses[0]
    a, b = (random_operand("nvfp4", (16, 64), "cpu") for _ in range(2))
    a.given.data.copy_((a.given.data << 4) | (a.given.data >> 4))
    result = nv.gemm(a.given, b.given, out_dtype=dtype, config=config.name)
    with pytest.raises(AssertionError, match="elements are wrong"):
        assert_product(result, a.values, b.values)


def untouched(*shape, dtype=torch.uint8):
    """Virtual memory only: nothing reads or writes it."""
    return torch.empty(shape, dtype=dtype)


def untouched_operand(batch, rows, k):
    scales = untouched(batch, blocked_size(rows, k // 16))
    return nv.NVFP4Tensor(untouched(batch, rows, k // 2), scales, layout="blocked")


SWEEP = list(
    itertools.product(
        (2, 9, 17, 64, 65, 128, 200, 513, 1024, 4099),
        (8, 200, 1024, 4096, 7168, 28672),
        (32, 256, 1056, 7168, 16384),
        (1, 3),
    )
)


@each_build
def test_cutlass_accepts_what_selection_may_return_and_its_descriptors_are_legal(
    host, build, monkeypatch
):
    monkeypatch.setattr(adapter.Config, "divides", host.divides)
    backend, host.gpu.computes, tried = BACKENDS[build.family], False, 0
    for (config, dtype), (m, n, k, batch) in itertools.product(build.uses, SWEEP):
        # A tuning table may name any of these, and the rules choose among them.
        if config in backend.configs_for(Problem(m, n, k, batch, "nvfp4"), build.gpu):
            a, b = (untouched_operand(batch, rows, k) for rows in (m, n))
            nv.gemm(a, b, out_dtype=dtype, config=config.name)
            assert not host.broken_rules
            tried += 1
    assert tried > 100 and host.descriptors >= 5 * tried


@each_build
@pytest.mark.parametrize(("m", "n", "batch"), [(16, 16, 70000), (2**24, 16, 1), (16, 2**24, 1)])
def test_no_grid_is_too_large_to_launch(host, build, monkeypatch, m, n, batch):
    host.gpu.computes = False
    a, b = (untouched_operand(batch, rows, 1024) for rows in (m, n))
    for config, dtype in build.uses:
        nv.gemm(a, b, out_dtype=dtype, config=config.name)
    assert host.descriptors >= 2 * 5 * len(build.uses)
    if batch > 1:
        monkeypatch.setattr(block_scaled, "_GRID_SIDE", 2**31)
        planner.forget_plans()
        with pytest.raises(RuntimeError, match="the grid is too large"):
            nv.gemm(a, b, out_dtype=dtype, config=config.name)


@each_build
def test_a_refused_descriptor_stops_the_launch(host, build, capfd):
    (config, dtype), host.gpu.computes = build.uses[0], False
    data = untouched(1, 128, 1024 + 8)[..., 8:]  # rows of 8 bytes more than a multiple of 16
    tensors = (data, untouched(1, blocked_size(128, 128)), untouched(1, 128, 128, dtype=dtype))
    steps = Steps(host.gpu.device, tensors)
    matrix, out = Matrix(*steps.inputs[:2], "blocked"), steps.inputs[2]
    adapter.launch(steps, build.kernel, Call(matrix, matrix, out, Epilogue(), 1.0), config)
    with pytest.raises(RuntimeError, match="could not encode a TMA descriptor"):
        steps.plan(out).run_on(tensors)


def test_the_tma_rules_can_be_broken():
    good = dict(where=64, kind=0, address=16, sizes=[128, 4], strides=[128], box=[128, 4])
    good.update(steps=[1, 1], interleave=0, swizzle=3)
    assert not broken_tma_rules(**good)
    for change in ({"address": 8}, {"strides": [72]}, {"box": [128, 512]}, {"swizzle": 2}):
        assert len(broken_tma_rules(**{**good, **change})) == 1
