"""The search over block scales, and error feedback."""

import pytest
import torch

import nvfp4_cutlass as nv
from nvfp4_cutlass.formats import codes, scaling
from nvfp4_cutlass.formats.gptq import Moments, quantize_gptq
from tests.support.oracle import MAGNITUDES


def block_errors(tensor, x, importance=1):
    squares = (tensor.dequantize(torch.float64) - x.double()).square() * importance
    return squares.unflatten(-1, (-1, 16)).sum(-1)


def test_nearest_agrees_with_the_codes(device):
    ties = torch.arange(-32, 32) / 4
    x = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), torch.randn(4096) * 3])
    ones = torch.full((len(x) // 16,), 0x38, dtype=torch.uint8)
    assert torch.equal(scaling.nearest(x.to(device)).cpu(), codes.decode(codes.encode(x), ones))


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("size", [1e-25, 1, 1e25])
def test_the_search_finds_the_best_of_nine_scales(device, size, is_weighted):
    x = torch.randn(24, 64) * torch.rand(24, 1) ** 4 * size
    importance = torch.rand(64) ** 3 if is_weighted else torch.ones(64)
    given = importance.to(device) if is_weighted else None
    result = nv.quantize(x.to(device), method="search", importance=given).to("cpu")
    first = nv.quantize(x, result.global_scale).scales.view(torch.uint8).int()
    bits = (first + torch.arange(-2, 7)[:, None, None]).clamp(1, 0x7E).byte()
    steps = bits.view(torch.float8_e4m3fn).double() * result.global_scale.double()
    grid = steps.repeat_interleave(16, -1)[..., None] * torch.tensor(MAGNITUDES)
    squares = (grid - x.double().abs()[..., None]).square().amin(-1) * importance
    least = squares.unflatten(-1, (-1, 16)).sum(-1).amin(0)
    torch.testing.assert_close(block_errors(result, x, importance), least, rtol=1e-4, atol=0)


def test_the_search_takes_22_percent_off_the_squared_error(device):
    x = torch.randn(256, 512, device=device, dtype=torch.bfloat16)
    plain, searched = (block_errors(nv.quantize(x, method=m), x).sum() for m in ("max", "search"))
    assert searched < 0.78 * plain


@pytest.mark.parametrize("shape", [(32,), (130, 80), (2, 3, 5, 64), (0, 32), (3, 0)], ids=str)
def test_any_shape_layout_and_piece_size(device, monkeypatch, shape):
    x = torch.randn(shape, device=device)
    whole = nv.quantize(x, method="search")
    monkeypatch.setattr(scaling, "piece_values", lambda device: 100)
    pieces = nv.quantize(x, method="search", layout="blocked")
    assert (pieces.shape, pieces.layout) == (shape, "blocked")
    assert torch.equal(pieces.dequantize(), whole.dequantize())


def test_zeros_and_nan(device):
    x = torch.randn(3, 32, device=device)
    x[0], x[1, 0] = 0, torch.nan
    values = nv.quantize(x, 0.01, method="search").dequantize()
    assert not values[0].any() and values[1, :16].isnan().all() and values.isnan().sum() == 16


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"method": "mse"}, ValueError, "method must be"),
        ({"method": "max", "importance": torch.ones(32)}, ValueError, "needs method='search'"),
        ({"importance": [1.0] * 32}, TypeError, "importance must be a float tensor"),
        ({"importance": torch.ones(16)}, ValueError, r"shape \[32\]"),
        ({"importance": -torch.ones(32)}, ValueError, "not negative"),
    ],
)
def test_bad_arguments(keywords, error, message):
    with pytest.raises(error, match=message):
        nv.quantize(torch.ones(2, 32), **{"method": "search"} | keywords)


@pytest.mark.parametrize(("k", "span"), [(64, 64), (80, 32), (208, 128)])
def test_feedback_lessens_the_error_on_inputs_it_never_saw(device, k, span):
    weight = torch.randn(2, 48, k).to(device)
    seen, unseen = (torch.randn(2, 2000, 4) @ torch.randn(4, k)).to(device)
    moments = Moments(2, k, span, device)
    moments.add(seen + torch.randn_like(seen) * 0.1)  # the second weight gets no input
    scale = scaling.global_scale_for(weight.abs().amax((1, 2))[:, None], "search")
    fed = quantize_gptq(weight, scale, moments)
    fed.validate()
    plain = nv.quantize(weight, scale, method="search", importance=seen.square().mean(0))
    ours, theirs = ((unseen @ (t.dequantize() - weight)[0].T).norm() for t in (fed, plain))
    assert ours < 0.6 * theirs
    unweighted = nv.quantize(weight[1], scale[1], method="search")
    torch.testing.assert_close(block_errors(fed[1], weight[1]), block_errors(unweighted, weight[1]))
