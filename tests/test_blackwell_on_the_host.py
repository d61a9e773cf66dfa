"""What can be shown about the CUTLASS kernels for Blackwell without the GPU.

By default one kernel of each family is compiled; --all-kernels compiles them all.
"""

import ctypes
import functools
import itertools
import re

import pytest
import torch
from host_gemm import HostGemm, broken_tma_rules, spec_for
from machine_code import disassemble, spilled_bytes
from oracle import assert_product, block, poisoned, random_operand

import nvfp4_cutlass as nv
from nvfp4_cutlass import arguments, jit, overlap
from nvfp4_cutlass.canonical import Folding
from nvfp4_cutlass.formats import scale_layout
from nvfp4_cutlass.formats.matrix import Matrix
from nvfp4_cutlass.formats.scale_layout import blocked_size
from nvfp4_cutlass.gpu import named_gpu
from nvfp4_cutlass.kernels import BACKENDS, abi, adapter
from nvfp4_cutlass.kernels.call import Call

pytestmark = [
    pytest.mark.nvcc,
    pytest.mark.filterwarnings("ignore::nvfp4_cutlass.PerformanceWarning"),
]

GPUS = {"sm100": named_gpu("sm_100"), "sm120": named_gpu("sm_120")}
SHARED_LIMIT = {"sm100": 227 * 1024, "sm120": 99 * 1024}


def builds(everything):
    """(family, config, output type): each config in bf16, and each family in the other types."""
    for family in GPUS:
        configs = list(BACKENDS[family].configs.values())
        split = next(config for config in configs if config.k_split > 1)
        for config in configs if everything else [split]:
            yield family, config, torch.bfloat16
        if everything:
            yield family, split, torch.float16
            yield family, configs[-1] if family == "sm100" else configs[1], torch.float32


def pytest_generate_tests(metafunc):
    if "build" in metafunc.fixturenames:
        chosen = list(builds(metafunc.config.getoption("all_kernels")))
        metafunc.parametrize("build", chosen, ids=lambda b: f"{b[0]}-{b[1].name}-{str(b[2])[6:]}")


@pytest.fixture(scope="module")
def compiled(request):
    chosen = builds(request.config.getoption("all_kernels"))
    jit.ensure_built([spec_for(adapter.cutlass_kernel(*b), GPUS[b[0]]) for b in chosen])


load = functools.cache(HostGemm)


def bind_to_blocked_on_the_host(like):
    span = overlap.span(like)

    def reformat(address):
        memory = torch.frombuffer((ctypes.c_uint8 * span).from_address(address), dtype=torch.uint8)
        return nv.to_blocked(memory.as_strided(like.shape, like.stride()))

    return reformat


@pytest.fixture
def host(compiled, build, monkeypatch):
    monkeypatch.setattr(scale_layout, "bind_to_blocked", bind_to_blocked_on_the_host)
    return load(adapter.cutlass_kernel(*build), GPUS[build[0]])


def test_machine_code(host, build):
    family, config, _ = build
    assert spilled_bytes(host.path) == 0
    assert 0 < host.library.host_shared_bytes() <= SHARED_LIMIT[family]
    code = disassemble(host.path)
    assert "UTMALDG" in code and "UTMASTG" in code
    if family == "sm120":
        assert re.search(r"OMMA\.SF\S*E2M1\.E2M1\.UE4M3", code)
    else:
        assert "UTCOMMA" in code
        assert bool(re.search(r"UTCOMMA\S*\.2CTA", code)) == config.name.startswith("2sm")


def test_our_scale_layout_is_cutlass_s(host):
    for shape in itertools.product((1, 3), (1, 127, 128, 129, 300), (1, 2, 4, 5, 30)):
        scales = torch.randint(1, 127, shape, dtype=torch.uint8)
        ours = nv.to_blocked(scales).flatten()
        for offsets in host.scale_offsets(*shape):
            assert torch.equal(ours[offsets], scales)


def call_of(a, b, out, bias=None, alpha=None):
    geometry = arguments.check(False, a, b, bias, 1.0, out, None)
    return Folding(geometry).call(a, b, bias, alpha, 2.0, out)


def run_on_host(host, config, *operands):
    return adapter.run_block_scaled(host.launcher(computes=True), call_of(*operands), config)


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
    _, config, dtype = build
    a = random_operand("nvfp4", (*a_lead, k), "cpu", layout, torch.rand(a_lead), (0x20, 0x40))
    b = random_operand("nvfp4", (*b_lead, k), "cpu", layout, torch.rand(b_lead), (0x20, 0x40))
    *lead, m, n = (a.values @ b.values.mT).shape
    bias = torch.randn(*lead, n).bfloat16()
    for margin in (8, 3):  # the second is misaligned
        frame = poisoned((*lead, m + 1, n + 2 * margin), dtype, "cpu")
        out = frame[..., 1:, margin:-margin]
        run_on_host(host, config, a.given, b.given, out, bias, torch.tensor(0.25))
        assert_product(out, a.values, b.values, 0.5, bias[..., None, :])
        assert frame.isnan().sum() == frame.numel() - out.numel()


def test_a_repeated_call_uses_its_own_operands(host, build, layout):
    _, config, dtype = build
    first_a, first_b, a, b = (
        random_operand("nvfp4", (2, rows, 512), "cpu", layout, None, (0x20, 0x40))
        for rows in (5, 136, 5, 136)
    )
    first_out, out = (poisoned((2, 5, 136), dtype, "cpu") for _ in range(2))
    relaunch = run_on_host(host, config, first_a.given, first_b.given, first_out)
    call = call_of(a.given, b.given, out)
    relaunch(call.addresses(), call.host_alpha)
    assert_product(out, a.values, b.values, 2.0)


def test_the_host_reference_notices_reversed_nibbles(host, build):
    a, b = (random_operand("nvfp4", (16, 64), "cpu") for _ in range(2))
    a.given.data.copy_((a.given.data << 4) | (a.given.data >> 4))
    out = poisoned((16, 16), torch.float32, "cpu").to(build[2])
    run_on_host(host, build[1], a.given, b.given, out)
    with pytest.raises(AssertionError, match="elements are wrong"):
        assert_product(out, a.values, b.values, 2.0)


def test_padding_that_the_mma_reads_is_zeroed():
    scales = torch.randint(1, 127, (2, 5, 6), dtype=torch.uint8)
    matrix = Matrix(torch.zeros(2, 5, 48, dtype=torch.uint8), block(scales, padding=0x7F))
    assert torch.equal(adapter.with_blocked_scales(matrix).scales, block(scales))


def untouched(*shape, dtype=torch.uint8):
    """Virtual memory only: nothing reads or writes it."""
    return torch.empty(shape, dtype=dtype)


SWEEP = list(
    itertools.product(
        (2, 9, 17, 64, 65, 128, 200, 513, 1024, 4099),
        (8, 200, 1024, 4096, 7168, 28672),
        (32, 256, 1056, 7168, 16384),
        (1, 3),
    )
)


def test_cutlass_accepts_what_selection_returns_and_its_descriptors_are_legal(host, build):
    family, config, dtype = build
    gpu, before, tried = GPUS[family], host.descriptors, 0
    for m, n, k, batch in SWEEP:
        a, b = (
            Matrix(untouched(batch, rows, k // 2), untouched(batch, blocked_size(rows, k // 16)))
            for rows in (m, n)
        )
        call = Call(a, b, untouched(batch, m, n, dtype=dtype), None, None, 1.0)
        # A tuning table may name any of these, and the rules choose among them.
        fitting = BACKENDS[family].configs_for(call.problem, gpu)
        choice = nv.explain(m, n, k, batch=batch, arch=f"sm_{gpu.arch}")
        assert choice.backend != family or BACKENDS[family].configs[choice.config] in fitting
        if config in fitting:
            abi.bind_with_workspace(host.launcher(computes=False), call, config)(
                call.addresses(), 1.0
            )
            assert not host.broken_rules
            tried += 1
    assert tried > 100 and host.descriptors - before >= 5 * tried


def test_a_refused_descriptor_stops_the_launch(host, build, capfd):
    data = untouched(1, 128, 1024 + 8)[..., 8:]  # rows of 8 bytes more than a multiple of 16
    matrix = Matrix(data, untouched(1, blocked_size(128, 128)))
    call = Call(matrix, matrix, untouched(1, 128, 128, dtype=build[2]), None, None, 1.0)
    with pytest.raises(RuntimeError, match="could not encode a TMA descriptor"):
        abi.bind_with_workspace(host.launcher(computes=False), call, build[1])(
            call.addresses(), 1.0
        )


def test_the_tma_rules_can_be_broken():
    good = dict(where=64, kind=0, address=16, sizes=[128, 4], strides=[128], box=[128, 4])
    good.update(steps=[1, 1], interleave=0, swizzle=3)
    assert not broken_tma_rules(**good)
    for change in ({"address": 8}, {"strides": [72]}, {"box": [128, 512]}, {"swizzle": 2}):
        assert len(broken_tma_rules(**{**good, **change})) == 1
