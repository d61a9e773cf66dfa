import pytest
import torch
from safetensors.torch import save_file

import nvfp4_cutlass as nv
from tests.support.producers import encode, mxfp4_values

pytestmark = pytest.mark.filterwarnings("error:some MXFP4 rows")


def codes(*shape, byte=None):
    return torch.randint(*((256,) if byte is None else (byte, byte + 1)), shape, dtype=torch.uint8)


@pytest.mark.parametrize("lowest", [0, 3, 110, 230])
@pytest.mark.parametrize("lead", [(), (5,), (3, 7), (0,), (2, 0)])
def test_a_span_of_18_is_exact(device, monkeypatch, lead, lowest):
    monkeypatch.setattr("nvfp4_cutlass.formats.codes.PIECE_VALUES", 2000)
    data = codes(*lead, 18 * 16).to(device)
    scales = (torch.rand(*lead, 18).argsort(-1) + lowest).byte().to(device)
    tensor = nv.from_mxfp4(data, scales)
    assert tensor.data is data
    assert torch.equal(
        tensor.dequantize(torch.float64).cpu(), mxfp4_values(data.cpu(), scales.cpu())
    )
    assert (tensor.global_scale >= torch.finfo(torch.float32).smallest_normal).all()


def test_torchs_own_types_and_strides():
    data, scales = codes(6, 64)[::2, 32:], codes(2, 3).T % 8 + 120
    tensor = nv.from_mxfp4(data.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu))
    assert torch.equal(tensor.dequantize(torch.float64), mxfp4_values(data, scales))


@pytest.mark.parametrize("zero", [0x00, 0x88])
def test_blocks_of_zeros_do_not_count(zero):
    data = codes(2, 48, byte=zero)
    data[0, :16] = 0x35
    scales = torch.tensor([[100, 0, 254], [0, 254, 7]], dtype=torch.uint8)
    tensor = nv.from_mxfp4(data, scales)
    tensor.validate()
    assert torch.equal(tensor.dequantize(torch.float64), mxfp4_values(data, scales))


def test_a_wider_span_is_rounded_in_a_copy_with_one_warning(device):
    data = codes(2, 48, byte=0x37).to(device)  # 6 and 1.5
    scales = torch.tensor([[145, 127, 20], [127, 127, 127]], dtype=torch.uint8, device=device)
    with pytest.warns(UserWarning, match="rounded, by at most 0.5$") as caught:
        values = nv.from_mxfp4(data, scales).dequantize()
    assert len(caught) == 1
    assert (data == 0x37).all()
    # The second block's unit is 2, and 1.5 / 2 ties to the even code.
    assert values[0, ::32].tolist() == [6 * 2**18, 6, 0]
    assert values[0, 1::32].tolist() == [1.5 * 2**18, 2, 0]
    assert values[1].tolist() == [6, 1.5] * 48


def test_rounding_is_far_below_a_rows_largest_value():
    data = torch.randint(256, (200, 64), dtype=torch.uint8)
    data[:100, :16] = 0x11  # The block with the largest scale has the smallest codes.
    scales = torch.randint(100, 128, (200, 4), dtype=torch.uint8)
    scales[:, 0] = 140
    with pytest.warns(UserWarning, match="rounded"):
        values = nv.from_mxfp4(data, scales).dequantize(torch.float64)
    exact = mxfp4_values(data, scales)
    assert ((values - exact).abs().amax(1) / exact.abs().amax(1)).max() == 2**-18


@pytest.mark.parametrize(
    ("data", "scales", "error", "message"),
    [
        (codes(2, 16), codes(2, 1, byte=255), ValueError, "NaN"),
        (codes(2, 16), codes(2, 2), ValueError, r"scales must have shape \[2, 1\]"),
        (codes(2, 8), codes(2, 1), ValueError, "multiple of 32"),
        (codes(2, 16), torch.ones(2, 1), TypeError, "scales must be"),
        (None, codes(2, 1), TypeError, "data must be"),
        (codes(2, 16), codes(2, 1).to("meta"), ValueError, "scales are on meta"),
    ],
)
def test_bad_arguments(data, scales, error, message):
    with pytest.raises(error, match=message):
        nv.from_mxfp4(data, scales)


def test_load_layers_converts_it(tmp_path):
    parts, meant = encode(torch.randn(24, 96), "mxfp4")
    save_file({f"a.{part}": value for part, value in parts.items()}, tmp_path / "a.safetensors")
    assert torch.equal(nv.load_layers(tmp_path)["a"].weight.dequantize(), meant)
