"""What can be shown about Blackwell's grouped kernels without a GPU; see host_grouped.cuh."""

import copy
import itertools
import re

import pytest
import torch
from host_gemm import on_the_host
from machine_code import disassemble, spilled_bytes
from oracle import poisoned, unit_weights
from test_experts import Case
from test_grouped import assert_grouped, ends_of, tokens

import nvfp4_cutlass as nv
from nvfp4_cutlass.formats.scale_layout import blocked_size
from nvfp4_cutlass.kernels import BACKENDS, block_scaled_grouped
from nvfp4_cutlass.kernels.call import Problem
from nvfp4_cutlass.tuning import first_use, selection

pytestmark = pytest.mark.filterwarnings("ignore::nvfp4_cutlass.PerformanceWarning")
each_build = pytest.mark.builds("sm100_grouped", "sm120_grouped")


@pytest.fixture
def host(build, pretend):
    return on_the_host(build, pretend)


@each_build
def test_machine_code(host, build):
    code, config = disassemble(host.path), build.uses[0][0]
    # CUTLASS rewrites its descriptors for each group.
    assert "UTMALDG" in code and "UTMASTG" in code and "UTMACCTL" in code
    if build.family == "sm120_grouped":
        assert 0 < host.library.host_shared_bytes() <= 99 * 1024
        first, *_, last = re.finditer(r"OMMA\.SF\S*E2M1\.E2M1\.UE4M3", code)
        # CUTLASS leaves its loading warp 40 registers, so a tile's coordinates wait in memory.
        assert spilled_bytes(host.path) <= 48
        assert not re.search("LDL|STL", code[first.start() : last.end()])
    else:
        assert 0 < host.library.host_shared_bytes() <= 227 * 1024
        assert spilled_bytes(host.path) == 0 and "UTCOMMA" in code
        assert bool(re.search(r"UTCOMMA\S*\.2CTA", code)) == config.name.startswith("2sm")


def check_product(build, counts, n, k, layout="blocked", margin=8):
    (config, dtype), m = build.uses[0], sum(counts) + 2
    a, bias = tokens("nvfp4", m, k, "cpu", layout), torch.randn(len(counts), n).half()
    b = unit_weights((len(counts), n, k), "cpu", layout, by_row=True)
    frame = poisoned((m + 1, n + 2 * margin), dtype, "cpu")
    out, ends = frame[1:, margin:-margin], ends_of(counts, "cpu")
    alpha = torch.tensor([0.5])
    nv.grouped_gemm(a.given, b.given, ends, bias=bias, alpha=alpha, out=out, config=config.name)
    assert_grouped(out, a.values, b.values, counts, 0.5, bias)
    assert frame.isnan().sum() == frame.numel() - out.numel()


@each_build
@pytest.mark.parametrize(
    ("counts", "n", "k", "margin"),
    [([1], 8, 32, 8), ([0, 131, 1, 0, 40], 136, 96, 3), ([3, 1100], 8, 576, 8), ([0, 0], 8, 64, 8)],
)
def test_the_set_up_gives_the_right_products(host, build, layout, counts, n, k, margin):
    check_product(build, counts, n, k, layout, margin)


@each_build
def test_a_layer_gathers_its_tokens(host, build, monkeypatch):
    """This build serves gate and up if it writes float32, and otherwise down."""
    (config, dtype), case = (
        build.uses[0],
        Case("cpu", 3, 96, 64, "blocked", True, activations="nvfp4"),
    )
    monkeypatch.setattr(selection, "usable", lambda *_: selection.Choice(build.family, config.name))
    x, ids, shares = case.inputs(150, 2, torch.bfloat16 if dtype == torch.float32 else dtype)
    ids[:, 0], ids[3, 1] = 1, -1
    case.check(x, ids, shares)
    assert host.descriptors >= 5


@each_build
def test_the_host_notices_a_table_of_other_tiles(host, build, monkeypatch):
    monkeypatch.setattr(block_scaled_grouped.Config, "listed_tokens", 256)
    with pytest.raises(AssertionError, match="elements are wrong"):
        check_product(build, [200, 200], 8, 64)


@each_build
@pytest.mark.parametrize(
    ("layout", "k", "error", "message"),
    [
        ("linear", 128, AssertionError, "elements are wrong"),
        ("blocked", 96, RuntimeError, "padding that is not zero"),
    ],
)
def test_the_host_notices_unprepared_scales(host, build, monkeypatch, layout, k, error, message):
    monkeypatch.setattr(block_scaled_grouped, "_readable", lambda steps, weights: weights)
    with pytest.raises(error, match=message):
        check_product(build, [5, 5], 128, k, layout)


@each_build
def test_cutlass_accepts_every_size_and_its_descriptors_are_legal(host, build):
    (config, dtype), host.gpu.computes = build.uses[0], False

    def untouched(*lead, rows, k):
        data = torch.empty(*lead, rows, k // 2, dtype=torch.uint8)
        return nv.NVFP4Tensor(
            data, data.new_empty(*lead, blocked_size(rows, k // 16)), layout="blocked"
        )

    sweep = list(itertools.product((1, 200, 70000), (1, 256), (8, 2880), (64, 7168)))
    for m, groups, n, k in sweep:
        a, b = untouched(rows=m, k=k), untouched(groups, rows=n, k=k)
        nv.grouped_gemm(a, b, ends_of([0] * groups, "cpu"), out_dtype=dtype, config=config.name)
        assert not host.broken_rules
    assert host.descriptors >= 5 * len(sweep)


@pytest.mark.parametrize(
    ("arch", "rows", "config"),
    [
        ("sm_100", 8, "1sm_128x64_swapped_grouped"),
        ("sm_103", 128 * 100, "1sm_128x128_grouped"),
        ("sm_100", 128 * 1000, "2sm_256x256_grouped"),
        ("sm_120", 8, "mma_128x128x128_grouped"),
    ],
)
def test_explain_chooses_them_for_nvfp4_activations(arch, rows, config):
    choice = nv.explain(rows, 1536, 2048, groups=128, arch=arch)
    assert choice.config == config and config in BACKENDS[choice.backend].configs
    assert (
        nv.explain(rows, 1536, 2048, groups=128, arch=arch, activations="bf16").backend
        == "small_batch"
    )


@pytest.mark.parametrize("arch", [100, 120])
@pytest.mark.filterwarnings("error")
def test_a_layer_holds_the_scales_that_its_kernels_read(pretend, arch):
    case, other = (Case("cpu", activations="nvfp4") for _ in range(2))
    stored, gpu, inputs = other.layer().state_dict(), pretend(arch), case.inputs(5)
    layer = case.layer()
    gpu.launches.clear()
    case.check(*inputs, layer(*inputs))
    quantizing, product = "gate_and_quantize", f"sm{arch}_grouped"
    families = [name.partition("-")[0] for name in gpu.launches]
    assert families[:6] == [quantizing, "routing", product, quantizing, product, "combine"]

    layer.load_state_dict(stored)
    other.check(*inputs, copy.deepcopy(layer)(*inputs))
    assert layer.up.layout == "blocked"
    assert all(torch.equal(stored[name], each) for name, each in layer.state_dict().items())
    layer.activations = "16bit"
    assert torch.equal(layer.up.scales.view(torch.uint8), stored["up_scales"])


def test_linear_scales_cost_a_warning(pretend):
    case, _ = Case("cpu", activations="nvfp4"), pretend(100)
    with pytest.warns(nv.PerformanceWarning, match=r"to_layout\('blocked'\)"):
        case.check(*case.inputs(5))


def test_running_out_of_memory_for_blocked_scales_loses_nothing(pretend, monkeypatch):
    case = Case("cpu", 2, 128, 128, activations="nvfp4")
    layers = torch.nn.ModuleList([case.layer(), nv.NVFP4Linear(case.weights[0][0])])
    stored, _ = layers.state_dict(), pretend(100)
    for layer in layers:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(nv.NVFP4Tensor, "to_layout", lambda *_: 1 / 0)
            layer.cpu()
    layers.cpu()
    assert layers[0].up.layout == layers[1].weight.layout == "blocked"
    assert all(torch.equal(stored[name], each) for name, each in layers.state_dict().items())


@pytest.mark.filterwarnings("error:every group's scales .* reads blocked")
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_first_use_check_passes_right_groups(pretend, fresh, monkeypatch, out_dtype):
    gpu, problem = pretend(100, sm_count=2), Problem(8, 128, 256, 1, "nvfp4", out_dtype)
    monkeypatch.setattr(first_use, "TESTED_ARCHS", set())
    names = ("sm100_grouped", "1sm_128x64_swapped_grouped")
    assert first_use.fault(*names, problem.in_groups(2), gpu.device) is None
    assert sum(name.startswith("sm100_grouped") for name in gpu.launches) == 3
