"""Kernels that quantize a layer's input for themselves give the bits that two launches give."""

import pytest
import torch

import nvfp4_cutlass as nv
from nvfp4_cutlass.runtime.kernel import Kernel
from tests.support.oracle import assert_product, filled, random_operand

SCALE = 2.0**-7 * 1.37


@pytest.fixture(
    params=["pretend", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.hopper])]
)
def hopper(request, pretend):
    if request.param == "cuda":
        return request.getfixturevalue("cuda")
    pretend(90)
    return torch.device("cpu")


def compare(x, weight, planned):
    bias = torch.randn(weight.shape[0], device=x.device)
    layer = nv.NVFP4Linear(weight, bias, activations="nvfp4", input_scale=SCALE)
    planned.clear()
    result, families = layer(x), list(planned)
    a = nv.quantize(x, layer.input_scale)
    expected = nv.gemm(a, layer.weight[:], bias=bias, out_dtype=x.dtype)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    return result, families


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("m", "k"), [(1, 32), (1, 1376), (1, 16384), (301, 416), (301, 1024)])
def test_the_same_bits(hopper, planned, layout, dtype, m, k):
    weight = random_operand(
        "nvfp4", (264 if m == 1 else 2056, k), hopper, layout, 0.01, (0x30, 0x40)
    ).given
    # Blocks that saturate, that underflow, and of zeros; and rows with a gap between them.
    sizes = torch.tensor([1, 300, 1e-4, 0, 5.0])[torch.randint(5, (m, k // 16 + 1, 1))]
    x = (torch.randn(m, k // 16 + 1, 16) * sizes).flatten(1).to(hopper, dtype)[:, :k]
    result, families = compare(x, weight, planned)
    assert families == ["gemv" if m == 1 else "sm90"] and result.isfinite().all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("m", [1, 301])
def test_what_is_not_finite_spoils_its_own_token(hopper, planned, m, bad):
    x = torch.randn(m, 512, device=hopper).bfloat16()
    x[-1, 77] = bad
    result, _ = compare(x, random_operand("nvfp4", (2056, 512), hopper).given, planned)
    assert result[-1].isnan().all() and result[:-1].isfinite().all()


@pytest.mark.parametrize(
    ("k", "dtype"), [(48, torch.bfloat16), (16416, torch.bfloat16), (64, torch.float32)]
)
def test_other_tokens_get_a_launch_of_their_own(hopper, planned, k, dtype):
    weight = random_operand("nvfp4", (24, k), hopper, "linear", 0.01, (0x30, 0x40)).given
    _, families = compare(torch.randn(1, k, device=hopper).to(dtype), weight, planned)
    assert families == ["quantize", "gemv"]


@pytest.mark.parametrize("m", [1, 301])
def test_a_row_shard_s_scale_for_each_row_is_used(hopper, planned, m):
    weight = random_operand("nvfp4", (2056, 64), hopper, "linear", 0.01, (0x30, 0x40))
    x = (torch.randn(m, 64) * torch.logspace(-9, 9, m)[:, None]).to(hopper, torch.bfloat16)
    x[1::7] = 0
    scales = x.abs().amax(1).float() / 2000
    result = nv.NVFP4Linear(weight.given, activations="nvfp4")._multiply(x, None, scales, x.dtype)
    assert planned == ["gemv" if m == 1 else "sm90"]
    assert_product(result, nv.quantize(x, scales).dequantize(torch.float64), weight.values)


@pytest.mark.parametrize("m", [1, 301])
def test_fitting_a_scale_to_each_row_takes_one_launch(hopper, planned, m):
    weight = random_operand("nvfp4", (24, 64), hopper, "linear", 0.01, (0x30, 0x40)).given
    nv.NVFP4Linear(weight, activations="nvfp4")(torch.randn(m, 64, device=hopper).bfloat16())
    assert planned == ["gate_and_quantize", "gemv" if m == 1 else "sm90"]


@pytest.mark.parametrize("arch", [80, 100])
def test_gpus_that_depend_on_the_first_use_check_quantize_apart(pretend, planned, arch):
    pretend(arch)
    weight = random_operand("nvfp4", (24, 64), "cpu", "linear", 0.01, (0x30, 0x40)).given
    assert compare(torch.randn(1, 64).bfloat16(), weight, planned)[1] == ["quantize", "gemv"]


def test_a_prepared_tile_takes_over_unless_it_cannot_be_built(pretend, planned, monkeypatch):
    pretend(90).computes = False
    assert "prepared" not in nv.explain(32, 4096, 4096).config
    layer = nv.NVFP4Linear(filled((4096, 4096), "cpu"), activations="nvfp4", input_scale=SCALE)
    layer(torch.ones(32, 4096).bfloat16())
    monkeypatch.setattr(Kernel, "is_usable", lambda kernel, device: "prepared" not in kernel.name)
    layer(torch.ones(31, 4096).bfloat16())
    assert planned == ["sm90", "quantize", "sm90"]
