"""NVFP4Tensor, the scale layouts and dequantize."""

import copy
import io

import pytest
import torch
import torch.utils._pytree as pytree

import nvfp4_cutlass as nv
from tests.support.oracle import block, filled, random_bytes, random_operand, values_of, wrap

SCALE_SHAPES = [(1, 1), (128, 4), (129, 5), (200, 29), (3, 130, 64), (2, 3, 31, 80), (0, 4), (4, 0)]


@pytest.mark.parametrize("shape", SCALE_SHAPES, ids=str)
def test_blocked_layout_follows_its_formula(device, shape):
    scales = torch.randint(1, 127, shape, dtype=torch.uint8, device=device)
    expected = block(scales)
    torch.full_like(expected, 0x7F)  # freed at once, so the result may get this dirty memory
    assert torch.equal(nv.to_blocked(scales), expected)
    assert torch.equal(nv.from_blocked(block(scales, 0x7F), *shape[-2:]), scales)


def test_blocked_layout_of_strided_scales(device):
    whole = torch.randint(127, (150, 3, 100), dtype=torch.uint8, device=device)
    for scales in (whole.transpose(0, 1), whole.permute(1, 2, 0), whole[1:, 1, 3::2]):
        assert torch.equal(nv.to_blocked(scales), block(scales))
    shifted = torch.cat([whole[0, 0, :1], block(whole[:, 0])])[1:]
    assert torch.equal(nv.from_blocked(shifted, 150, 100), whole[:, 0])


def test_from_blocked_takes_the_shapes_that_producers_store():
    scales = torch.randint(127, (2, 130, 6), dtype=torch.uint8)
    blocked = block(scales).view(torch.float8_e4m3fn)
    assert nv.from_blocked(blocked, 130, 6).dtype == torch.float8_e4m3fn
    for shape in [(-1,), (2, 256, 8), (2, 64, 32)]:
        assert torch.equal(nv.from_blocked(blocked.view(shape), 130, 6).view(torch.uint8), scales)
    with pytest.raises(ValueError, match="130 x 9 scales take 3072 bytes"):
        nv.from_blocked(blocked, 130, 9)


def test_the_even_element_is_in_the_low_nibble(device):
    assert filled((1, 16), device, byte=0x72).dequantize()[0, :2].tolist() == [1, 6]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(48,), (200, 464), (2, 3, 130, 2064)], ids=str)
def test_dequantize(device, layout, shape, dtype):
    data, scales = random_bytes(shape, device)
    exact = values_of(data, scales)
    assert torch.equal(wrap(data, scales, layout).dequantize(dtype).double(), exact)
    working = torch.promote_types(dtype, torch.float32)
    for scale in (0.3, torch.rand(shape[:-1], device=device)):
        multiplier = torch.as_tensor(scale, dtype=working, device=device)[..., None]
        expected = (exact.to(working) * multiplier).to(dtype)
        assert torch.equal(wrap(data, scales, layout, scale).dequantize(dtype), expected)


def test_a_tensor_wraps_without_copying():
    data, scales = random_bytes((2, 5, 64), "cpu")
    scale = torch.ones(2, 1)
    tensor = nv.NVFP4Tensor(data, scales, scale)
    assert tensor.data is data and tensor.scales is scales and tensor.global_scale is scale
    assert (tensor.shape, tensor.layout, tensor.device) == ((2, 5, 64), "linear", data.device)
    blocked = tensor.to_layout("blocked")
    assert blocked.data is data and torch.equal(blocked.scales, block(scales))
    assert torch.equal(blocked.to_layout("linear").scales, scales)


def test_to_device(device):
    operand = random_operand("nvfp4", (5, 64), "cpu", global_scale=torch.full((5,), 0.5))
    moved = operand.given.to(device)
    assert moved.device == moved.global_scale.device == device
    assert torch.equal(moved.dequantize(torch.float64).cpu(), operand.values)


@pytest.mark.parametrize("global_scale", [None, 0.5, torch.tensor(0.5)])
def test_pytree_copy_and_save(layout, global_scale):
    operand = random_operand("nvfp4", (5, 64), "cpu", layout, global_scale)
    file = io.BytesIO()
    torch.save(operand.given, file)
    file.seek(0)
    mapped = pytree.tree_map(torch.clone, operand.given)
    for again in (mapped, copy.deepcopy(operand.given), torch.load(file, weights_only=True)):
        assert again.data.data_ptr() != operand.given.data.data_ptr()
        assert torch.equal(again.dequantize(torch.float64), operand.values)


@pytest.mark.parametrize(("byte", "word"), [(0x7F, "NaN"), (0xFF, "NaN"), (0xB8, "negative")])
def test_validate_finds_a_bad_scale(device, layout, byte, word):
    data, scales = random_bytes((5, 80), device)
    wrap(data, scales, layout).validate()  # NaN in the padding is no fault
    scales[3, 2] = byte
    with pytest.raises(ValueError, match=rf"at \[3, 2\], is {word}"):
        wrap(data, scales, layout).validate()


@pytest.mark.parametrize("scale", [float("nan"), -1.0, torch.tensor([1.0, float("inf")])])
def test_validate_finds_a_bad_global_scale(scale):
    with pytest.raises(ValueError, match="global_scale must be finite"):
        filled((2, 16), "cpu", global_scale=scale).validate()


DATA, SCALES = torch.zeros(4, 32, dtype=torch.uint8), torch.zeros(4, 4, dtype=torch.uint8)
PERMUTED = torch.zeros(32, 4, 4, dtype=torch.uint8).permute(1, 2, 0)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((DATA.int(), SCALES), TypeError, "data must be a uint8 .* got a torch.int32 tensor"),
        ((DATA, SCALES.float()), TypeError, "scales must be a float8_e4m3fn .* a torch.float32"),
        ((DATA[:, :12], SCALES), ValueError, "K a multiple of 16"),
        ((DATA, SCALES[:, :2]), ValueError, r"scales must have shape \[4, 4\]"),
        ((DATA, SCALES.to("meta")), ValueError, "scales are on meta, but data is on cpu"),
        ((DATA, SCALES, None, "blocked"), ValueError, "scales must hold 512 bytes"),
        ((DATA, PERMUTED, None, "blocked"), ValueError, "permuted view"),
        ((DATA, SCALES, None, "swizzled"), ValueError, "layout must be 'linear' or 'blocked'"),
        ((DATA, SCALES, torch.ones(4, 1)), ValueError, r"global_scale must .* shape \[4\]"),
        ((DATA, SCALES, torch.ones(3)), ValueError, r"got shape \[3\]"),
        ((DATA, SCALES, "1"), TypeError, "global_scale must be a float"),
        ((DATA, SCALES, torch.ones(4, device="meta")), ValueError, "global_scale is on meta"),
    ],
)
def test_bad_parts(arguments, error, message):
    with pytest.raises(error, match=message):
        nv.NVFP4Tensor(*arguments)
