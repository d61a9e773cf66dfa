import pytest
import torch
from safetensors.torch import load_file

import nvfp4_cutlass as nv
from tests.support.oracle import DTYPES, MAGNITUDES, block, random_operand
from tests.support.paths import DATA


def bits(tensor):
    return tensor.view(torch.uint8).cpu()


def test_matches_modelopt_bit_for_bit(device):
    sample = load_file(DATA / "layers" / "modelopt.safetensors")
    result = nv.quantize(sample["source"].to(device))
    assert torch.equal(result.global_scale.cpu(), sample["layer.weight_scale_2"].reshape(()))
    assert torch.equal(bits(result.scales), bits(sample["layer.weight_scale"]))
    assert torch.equal(bits(result.data), sample["layer.weight"])


def test_rounds_to_nearest_and_ties_to_even(device):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0])
    rows = torch.stack([ties.nextafter(ties * 0), ties, ties.nextafter(ties * 2)])
    x = torch.cat([rows, -rows], dim=1).to(device)
    even = [0, 1, 1, 2, 2, 4, 4, 6]
    expected = torch.tensor([MAGNITUDES, even, [*MAGNITUDES[1:], 6]])
    assert torch.equal(nv.quantize(x, 1.0).dequantize().cpu(), torch.cat([expected, -expected], 1))


def test_a_given_global_scale_saturates_and_is_kept(device):
    x = torch.full((2, 16), 1e6, device=device)
    scale = torch.tensor([1.0, 2.0], device=device)
    result = nv.quantize(x, scale)
    assert result.global_scale is scale
    assert result.dequantize()[:, 0].tolist() == [2688, 5376]


@pytest.mark.parametrize("shape", [(32,), (130, 80), (2, 3, 5, 64), (0, 32), (3, 0)], ids=str)
def test_blocked_scales_have_zero_padding(device, shape):
    x = torch.randn(shape, device=device)
    linear = nv.quantize(x)
    expected = block(torch.atleast_2d(linear.scales.view(torch.uint8)))
    torch.full_like(expected, 0x7F)  # freed at once, so the result may get this dirty memory
    blocked = nv.quantize(x, layout="blocked")
    assert torch.equal(blocked.data, linear.data)
    assert torch.equal(blocked.scales.view(torch.uint8), expected)


def test_zeros_stay_zeros(device):
    result = nv.quantize(torch.zeros(3, 32, device=device))
    result.validate()
    assert not result.dequantize().any()


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_a_row_whose_scale_is_zero_gives_zeros(device, layout, dtype):
    x = torch.randn(4, 32, device=device).to(dtype)
    x[2], x[3] = (
        0,
        torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps,
    )  # its scale underflows
    result = nv.quantize(x, x.abs().amax(-1) / 2688, layout=layout)
    result.validate()
    for values in (result.dequantize(), nv.gemm(result, result)):
        assert values[:2].any() and values.isfinite().all() and not values[2:].any()
    expected = nv.quantize(x.cpu(), result.global_scale.cpu(), layout=layout)
    assert torch.equal(bits(result.scales), bits(expected.scales))
    assert torch.equal(bits(result.data), expected.data)


@pytest.mark.parametrize("global_scale", [None, 0.01])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_infinity_never_become_finite(route, activations, value, global_scale):
    x = torch.randn(16, 64, device=route.device)
    x[1, 20] = value
    result = nv.quantize(x, global_scale)
    assert result.dequantize()[1, 16:32].isnan().all()
    other = random_operand(activations, (16, 64), route.device).given
    assert route.gemm(other, result)[:, 1].isnan().all()
    if activations == "nvfp4":
        assert route.gemm(result, other)[1].isnan().all()
    with pytest.raises(ValueError, match="NaN"):
        result.validate()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::nvfp4_cutlass.PerformanceWarning")
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("exponent", [-135, -100, -12, 0, 6, 100])
def test_the_kernel_matches_the_cpu_bit_for_bit(cuda, layout, dtype, exponent):
    sizes = 2.0 ** (torch.randint(-24, 1, (2, 150, 131, 1)) + float(exponent)).double()
    x = (torch.randn(2, 150, 131, 16) * sizes).flatten(-2).to(dtype)
    typical = 2.0 ** max(exponent - 9, -140)
    for global_scale in (None, typical, torch.rand(2, 150) * typical):
        for view in (lambda t: t, lambda t: t[..., 16:-32], lambda t: t[..., 1:-15]):
            on_gpu = global_scale.to(cuda) if torch.is_tensor(global_scale) else global_scale
            result = nv.quantize(view(x.to(cuda)), on_gpu, layout=layout).to("cpu")
            expected = nv.quantize(view(x), global_scale, layout=layout)
            torch.testing.assert_close(
                result.global_scale, expected.global_scale, rtol=0, atol=0, equal_nan=True
            )
            assert torch.equal(bits(result.scales), bits(expected.scales))
            assert torch.equal(result.data, expected.data)


@pytest.mark.gpu
def test_a_large_tensor_matches_the_cpu(cuda, layout):
    x = torch.randn(4100, 4112).bfloat16()
    result, expected = nv.quantize(x.to(cuda), layout=layout), nv.quantize(x, layout=layout)
    assert torch.equal(bits(result.scales), bits(expected.scales))
    assert torch.equal(bits(result.data), expected.data)


@pytest.mark.gpu
def test_does_not_wait_for_the_gpu(cuda):
    x = torch.randn(64, 256, device=cuda)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [nv.quantize(x), nv.quantize(x, 0.01, layout="blocked")]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all((result.dequantize() - x).norm() < 0.12 * x.norm() for result in results)


@pytest.mark.parametrize(
    ("x", "global_scale", "error", "message"),
    [
        (torch.ones(2, 24), None, ValueError, "K a multiple of 16"),
        (torch.ones(2, 16).double(), None, TypeError, "got a torch.float64 tensor"),
        (torch.ones(2, 16), 0.0, ValueError, "global_scale must be positive"),
        (torch.ones(2, 16), torch.ones(16), ValueError, "global_scale must have one element"),
    ],
)
def test_bad_input(x, global_scale, error, message):
    with pytest.raises(error, match=message):
        nv.quantize(x, global_scale)
