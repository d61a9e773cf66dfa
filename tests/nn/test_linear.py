import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
import torch.utils._pytree as pytree

import nvfp4_cutlass as nv
from nvfp4_cutlass.nn import linear
from nvfp4_cutlass.runtime.device import Gpu
from tests.support.oracle import DTYPES, assert_product, filled, random_operand, values_of

N, K = 200, 464
MODERATE = (0x28, 0x40)  # scale bytes whose sums fit in fp16


@pytest.fixture(params=["16bit", "nvfp4"])
def mode(request):
    return request.param


@pytest.fixture
def blackwell(monkeypatch):
    """Layers take the CPU for a Blackwell GPU, and the meta device for an older one."""
    monkeypatch.setattr(linear, "gpu_of", lambda d: Gpu(100 if d.type == "cpu" else 90, 148))


def random_layer(device, n=N, layout="linear", global_scale=0.3, **keywords):
    """A layer with a bias, and its weight's exact values."""
    scale = torch.tensor([global_scale], device=device)
    weight = random_operand("nvfp4", (n, K), device, layout, scale, MODERATE)
    return nv.NVFP4Linear(weight.given, torch.randn(n, device=device), **keywords), weight.values


def random_input(device, *lead, dtype=torch.bfloat16):
    return torch.randn(*lead, K, device=device).to(dtype)


def quantized_values(x, scale):
    """Without a scale, the largest value of each row becomes 6 x 448."""
    scale = x.abs().amax(-1).float() * (1 / 2688) if scale is None else torch.tensor(scale)
    t = nv.quantize(x, scale := scale.to(x.device))
    return values_of(t.data, t.scales.view(torch.uint8)) * scale[..., None]


@pytest.mark.parametrize("lead", [(), (1,), (2, 3), (130,), (0,)])
@pytest.mark.parametrize("kind", ["fp16", "bf16"])
def test_16bit_activations(device, layout, kind, lead):
    layer, values = random_layer(device, layout=layout)
    x = random_input(device, *lead, dtype=DTYPES[kind])
    y = layer(x)
    assert y.dtype == x.dtype
    assert_product(y, x.double(), values, bias=layer.bias)


@pytest.mark.parametrize("lead", [(), (2, 3), (130,), (0,)])
@pytest.mark.parametrize("input_scale", [None, 2.0**-9])
def test_nvfp4_activations(device, input_scale, lead):
    layer, values = random_layer(device, activations="nvfp4", input_scale=input_scale)
    x = random_input(device, *lead, dtype=torch.float16)
    y = layer(x)
    assert y.dtype == x.dtype
    assert_product(y, quantized_values(x, input_scale), values, bias=layer.bias)


@pytest.mark.parametrize("m", [2, 9, 130])
@pytest.mark.parametrize("input_scale", [None, 2.0**-9])
def test_one_row_never_changes_another(layer_device, input_scale, m):
    weight = random_operand("nvfp4", (48, 96), layer_device, "linear", 0.3, MODERATE)
    layer = nv.NVFP4Linear(weight.given, activations="nvfp4", input_scale=input_scale)
    x = torch.randn(m, 96, device=layer_device).bfloat16()
    before = layer(x)
    assert_product(before, quantized_values(x, input_scale), weight.values)
    for value in (1e7, torch.inf, torch.nan):
        x[1, 0] = value
        after = layer(x)
        assert torch.equal(after[0], before[0]) and torch.equal(after[2:], before[2:])
        assert after[1].isfinite().all() if value == 1e7 else after[1].isnan().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("m", "k"), [(1, 16), (5, 464), (5, 8240), (131, 64)])
def test_rows_of_any_size_get_their_own_scale(layer_device, m, k, dtype):
    weight = random_operand("nvfp4", (24, k), layer_device, "linear", 0.3, MODERATE)
    bias = torch.randn(24, device=layer_device)
    sizes = torch.tensor([1e20, 0, 1, 1e-20, 300])[torch.arange(m) % 5, None]
    x = (torch.randn(m, k + 16) * sizes).to(layer_device, dtype)[:, :k]
    seen = quantized_values(x, None)
    assert ((seen - x).norm(dim=1) <= 0.2 * x.double().norm(dim=1)).all()
    layer = nv.NVFP4Linear(weight.given, activations="nvfp4")
    assert_product(layer(x), seen, weight.values)
    assert torch.equal(
        nv.NVFP4Linear(weight.given, bias, activations="nvfp4")(x * 0)[0], bias.to(x)
    )


@pytest.mark.parametrize(
    "where", ["pretend", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.hopper])]
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("m", "k"), [(40, 4128), (77, 1056), (700, 288)])
def test_hopper_fits_each_row_s_scale_as_it_prepares(request, planned, where, m, k, dtype):
    pretend = request.getfixturevalue("pretend")
    device = request.getfixturevalue("cuda") if where == "cuda" else pretend(90).device
    weight = random_operand("nvfp4", (4096, k), device, "linear", 0.01, MODERATE)
    x = (torch.randn(m, k + 16) * torch.randint(40, (m, 1))).to(device, dtype)[:, :k]
    seen = quantized_values(x, None)
    planned.clear()
    assert_product(nv.NVFP4Linear(weight.given, activations="nvfp4")(x), seen, weight.values)
    assert planned == ["sm90"]


def test_pre_quant_scale_multiplies_the_input_first(device, mode):
    factors = torch.rand(K, device=device).bfloat16() + 0.5
    layer, values = random_layer(device, activations=mode, pre_quant_scale=factors)
    x = random_input(device, 5)
    seen = (x * factors).double() if mode == "16bit" else quantized_values(x * factors, None)
    assert_product(layer(x), seen, values, bias=layer.bias)


def test_gradients_reach_the_input_and_the_bias(device, mode):
    layer, values = random_layer(device, activations=mode)
    x = random_input(device, 2, 3).requires_grad_()
    y = layer(x)
    assert torch.equal(y, layer(x.detach()))
    grad = torch.randn_like(y)
    y.backward(grad)
    exact = grad.double() @ values
    assert (x.grad - exact).norm() < 2.0**-7 * exact.norm()
    torch.testing.assert_close(layer.bias.grad, grad.float().sum((0, 1)))
    assert [name for name, _ in layer.named_parameters()] == ["bias"]


def test_autocast_casts_the_input(device, mode):
    layer, _ = random_layer(device, activations=mode)
    x = random_input(device, 3, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(x)
    assert y.dtype == torch.bfloat16
    assert torch.equal(y, layer(x.bfloat16()))


def test_from_linear(device):
    dense = torch.nn.Linear(K, N, device=device, dtype=torch.float16)
    layer = nv.NVFP4Linear.from_linear(dense)
    assert torch.equal(layer.weight.dequantize(), nv.quantize(dense.weight).dequantize())
    assert torch.equal(layer.bias, dense.bias)
    assert layer.bias.data_ptr() != dense.bias.data_ptr()
    assert isinstance(layer.weight, nv.NVFP4Tensor)
    assert (layer.weight.shape, layer.weight.dtype) == ((N, K), torch.float16)
    clone = pytree.tree_map(torch.clone, layer.weight)
    assert torch.equal(clone.dequantize(), layer.weight.dequantize())


@pytest.mark.parametrize(
    "cast",
    [lambda m: m.half(), lambda m: m.to(torch.half), lambda m: m.type(torch.half)],
    ids=["half", "to", "type"],
)
def test_casting_changes_only_the_bias(device, cast):
    factors = torch.rand(K, device=device)
    layer, _ = random_layer(device, global_scale=1e-9, input_scale=1e-9, pre_quant_scale=factors)
    before = {name: buffer.clone() for name, buffer in layer.named_buffers()}
    cast(torch.nn.Sequential(layer))
    torch.testing.assert_close(dict(layer.named_buffers()), before, rtol=0, atol=0)
    assert layer.bias.dtype == layer.weight.dtype == torch.float16


@pytest.mark.gpu
def test_moving_between_devices(cuda):
    layer, values = random_layer("cpu")
    x = random_input("cpu", 3)
    for device in (cuda, "cpu"):
        layer.to(device, torch.bfloat16)
        assert_product(layer(x.to(device)), x.to(device).double(), values.to(device), 1, layer.bias)


def test_copies_are_independent(device):
    layer, _ = random_layer(device)
    x = random_input(device, 3)
    expected = layer(x)
    stream = io.BytesIO()
    torch.save(layer, stream)
    copies = [copy.deepcopy(layer), torch.load(io.BytesIO(stream.getvalue()), weights_only=False)]
    layer.weight.data.zero_()
    assert all(torch.equal(each(x), expected) for each in copies)
    assert torch.equal(layer(x), layer.bias.bfloat16().expand(3, N))


def test_state_dict_keys():
    layer, _ = random_layer("cpu", layout="blocked", input_scale=0.5, pre_quant_scale=torch.ones(K))
    assert {key: (value.dtype, *value.shape) for key, value in layer.state_dict().items()} == {
        "weight_data": (torch.uint8, N, K // 2),
        "weight_scales": (torch.uint8, N, K // 16),
        "weight_global_scale": (torch.float32, 1),
        "input_scale": (torch.float32, 1),
        "pre_quant_scale": (torch.float32, K),
        "bias": (torch.float32, N),
        "format_version": (torch.int32,),
    }


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict(device, assign):
    source = nv.NVFP4Linear.fuse(
        [random_layer(device, N // 2, global_scale=g)[0] for g in (1.0, 2.0)]
    )
    layer, _ = random_layer(device)
    x = random_input(device, 3)
    assert not torch.equal(layer(x), source(x))
    layer.load_state_dict(source.state_dict(), assign=assign)
    assert torch.equal(layer(x), source(x))


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_brings_its_scales_to_a_layer_without_them(device, assign):
    factors = torch.rand(K, device=device)
    source, _ = random_layer(device, activations="nvfp4", input_scale=1e-4, pre_quant_scale=factors)
    (layer, _), x = random_layer(device, activations="nvfp4"), random_input(device, 3)
    with pytest.raises(RuntimeError, match="input_scale must be positive"):
        layer.load_state_dict(source.state_dict() | {"input_scale": torch.zeros(1)})
    assert layer.input_scale is None and layer.pre_quant_scale is None
    layer.load_state_dict(source.state_dict(), assign=assign)
    assert torch.equal(layer(x), source(x))
    torch.testing.assert_close(layer.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_a_layer_made_on_the_meta_device_loads():
    source, _ = random_layer("cpu")
    layer = nv.NVFP4Linear.from_linear(torch.nn.Linear(K, N, device="meta"))
    layer.load_state_dict(source.state_dict(), assign=True)
    x = random_input("cpu", 3)
    assert torch.equal(layer(x), source(x))


def test_swapped_buffers_are_used():
    (layer, _), (other, _) = random_layer("cpu"), random_layer("cpu")
    x = random_input("cpu", 3)
    tensors = {**dict(other.named_buffers()), "bias": other.bias}
    assert torch.equal(torch.func.functional_call(layer, tensors, x), other(x))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("format_version", torch.tensor(2), "format_version is 2"),
        ("weight_scales", torch.full((N, K // 16), 0x7F, dtype=torch.uint8), "NaN"),
        ("weight_scales", torch.ones(N, K // 16), "weight_scales must be torch.uint8"),
        ("weight_global_scale", torch.ones(1).half(), "must be torch.float32"),
        ("weight_global_scale", None, "weight_global_scale is missing"),
        *(
            ("input_scale", torch.tensor([bad]), "input_scale must be positive and finite")
            for bad in (0.0, -1.0, torch.nan, torch.inf)
        ),
        ("input_scale", torch.ones(2), r"input_scale must have shape \[1\]"),
        ("input_scale", 1.0, "input_scale must be a tensor"),
        ("pre_quant_scale", torch.full((K,), torch.nan), "pre_quant_scale holds NaN"),
        ("bias", torch.ones(N + 1), "bias must have shape"),
    ],
)
def test_a_bad_state_dict_changes_nothing(key, value, message):
    model, source = (
        torch.nn.Sequential(random_layer("cpu", input_scale=s, pre_quant_scale=torch.rand(K))[0])
        for s in (1.0, 2.0)
    )
    before = copy.deepcopy(model.state_dict())
    state = {k: v for k, v in {**source.state_dict(), f"0.{key}": value}.items() if v is not None}
    with pytest.raises(RuntimeError, match=f"layer '0'.*{message}"):
        model.load_state_dict(state)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_bad_scale_is_refused_without_its_weight():
    layer, _ = random_layer("cpu", input_scale=0.5)
    with pytest.raises(RuntimeError, match="input_scale must be positive"):
        layer.load_state_dict({"input_scale": torch.zeros(1)}, strict=False)
    layer.load_state_dict({"input_scale": torch.ones(1)}, strict=False)
    assert layer.input_scale == 1


SHARERS = {
    "one tensor": lambda q, bias: (nv.NVFP4Linear(q, bias), nv.NVFP4Linear(q, bias)),
    "a layer's weight": lambda q, bias: (
        first := nv.NVFP4Linear.fuse([nv.NVFP4Linear(q, bias)]),
        nv.NVFP4Linear(first.weight, bias),
    ),
    "copied together": lambda q, bias: copy.deepcopy(SHARERS["one tensor"](q, bias)),
}


@pytest.mark.parametrize("make", SHARERS.values(), ids=SHARERS)
def test_loading_leaves_alone_what_a_layer_shares(device, make):
    weight, bias = random_operand("nvfp4", (N, K), device), torch.randn(N, device=device)
    (other, _), x, old_bias = random_layer(device), random_input(device, 3), bias.clone()
    a, b = make(weight.given, bias)
    assert a.weight.data.data_ptr() == b.weight.data.data_ptr()
    parameter = a.bias
    a.load_state_dict(other.state_dict())
    assert torch.equal(a(x), other(x)) and a.bias is parameter
    assert_product(b(x), x.double(), weight.values, bias=old_bias)
    assert torch.equal(weight.given.dequantize(torch.float64), weight.values)
    assert torch.equal(bias, old_bias)


def test_loading_writes_in_place_where_nothing_is_shared():
    """A CUDA graph keeps the addresses."""
    owner, (borrower, _) = nv.NVFP4Linear.from_linear(torch.nn.Linear(K, N)), random_layer("cpu")
    held, source = owner.state_dict(), random_layer("cpu")[0].state_dict()
    for layer in (owner, borrower):
        addresses = [t.data_ptr() for t in (*layer.buffers(), layer.bias)]
        layer.load_state_dict(source)
        assert [t.data_ptr() for t in (*layer.buffers(), layer.bias)] == addresses
    assert torch.equal(held["weight_data"], source["weight_data"])


@pytest.mark.parametrize("protocol", [0, 2, pickle.HIGHEST_PROTOCOL, "torch.save"])
def test_weights_round_trip(layout, protocol):
    t = random_operand("nvfp4", (N, K), "cpu", layout, torch.rand(N)).given
    float4 = nv.NVFP4Tensor(t.data.view(torch.float4_e2m1fn_x2), t.scales, 0.5, layout)
    for weight in (t, float4, nv.NVFP4Linear(t).half().weight):
        if protocol == "torch.save":
            torch.save(weight, stream := io.BytesIO())
            loaded = torch.load(io.BytesIO(stream.getvalue()))
        else:
            loaded = pickle.loads(pickle.dumps(weight, protocol))
        assert (loaded.data.dtype, loaded.scales.dtype) == (weight.data.dtype, weight.scales.dtype)
        assert torch.equal(loaded.dequantize(), weight.dequantize())
    assert loaded.dtype == torch.float16


def test_a_pickle_from_a_later_release_is_refused():
    with pytest.raises(ValueError, match=r"pickled in format 3.*upgrade"):
        copy.copy(WEIGHT).__setstate__({"version": 3})


def test_blackwell_keeps_only_blocked_scales(blackwell, mode):
    weight = random_operand("nvfp4", (N, K), "cpu", scale_bytes=MODERATE)
    layer = nv.NVFP4Linear(weight.given, activations=mode)
    assert layer.weight.layout == "blocked"
    assert sum(buffer.nbytes for buffer in layer.buffers()) == N * K // 2 + 256 * 32 + 4
    x = random_input("cpu", 2, 3)
    seen = x.double() if mode == "16bit" else quantized_values(x, None)
    assert_product(layer(x), seen, weight.values)
    assert torch.equal(layer.state_dict()["weight_scales"], weight.given.scales.view(torch.uint8))

    other = nv.NVFP4Linear(filled((N, K), "cpu"), activations=mode).to("meta")
    assert other.weight.layout == "linear"
    other.to_empty(device="cpu").load_state_dict(layer.state_dict())
    assert other.weight.layout == "blocked"
    assert torch.equal(other(x), layer(x))
    assert "weight_scales" in other.load_state_dict({}, strict=False).missing_keys
    blank = nv.NVFP4Linear(filled((N, K), "cpu"), activations=mode)
    assert torch.equal(torch.func.functional_call(blank, layer.state_dict(), x), layer(x))
    assert_product(nv.NVFP4Linear.fuse([layer, other])(x), seen, weight.values.repeat(2, 1))


def test_fusing_keeps_each_global_scale(device, mode):
    parts = [
        nv.NVFP4Linear(filled((n, 64), device, global_scale=scale), activations=mode)
        for n, scale in ((48, 1.0), (8, 0.5), (24, 0.25))
    ]
    fused = nv.NVFP4Linear.fuse(parts)
    outputs = fused(torch.ones(2, 64, device=device).bfloat16()).split(fused.split_sizes, -1)
    assert [(y.shape[1], y.unique().tolist()) for y in outputs] == [
        (48, [64]),
        (8, [32]),
        (24, [16]),
    ]


def test_fusing_biases_and_input_scales():
    weight = filled((2, 16), "cpu")
    parts = [
        nv.NVFP4Linear(weight, input_scale=2.0),
        nv.NVFP4Linear(weight, torch.ones(2), input_scale=3.0),
    ]
    fused = nv.NVFP4Linear.fuse(parts)
    assert (fused.bias.tolist(), fused.input_scale.item()) == ([0, 0, 1, 1], 3.0)


WEIGHT = filled((4, 32), "cpu")


@pytest.mark.parametrize("training", [False, True])
def test_fusing_keeps_the_mode_and_the_inner_parts(training):
    q, k, v = (nv.NVFP4Linear(filled((n, 16), "cpu")).train(training) for n in (4, 2, 3))
    fused = nv.NVFP4Linear.fuse([q, nv.NVFP4Linear.fuse([k, v])])
    assert (fused.training, fused.split_sizes) == (training, (4, 2, 3))


def fuse_with(**keywords):
    first = nv.NVFP4Linear(WEIGHT, pre_quant_scale=torch.ones(32))
    return nv.NVFP4Linear.fuse([first, nv.NVFP4Linear(WEIGHT, **keywords)])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nv.NVFP4Linear(torch.ones(4, 32)), TypeError, "weight must be an NVFP4Tensor"),
        (lambda: nv.NVFP4Linear(filled((2, 4, 32), "cpu")), ValueError, r"\[N, K\]"),
        (lambda: nv.NVFP4Linear(WEIGHT, True), TypeError, "bias must be a float tensor"),
        (lambda: nv.NVFP4Linear(WEIGHT, torch.ones(5)), ValueError, r"bias .* \[4\]"),
        (lambda: nv.NVFP4Linear(WEIGHT, activations="fp8"), ValueError, "activations"),
        (lambda: nv.NVFP4Linear(WEIGHT, input_scale=0.0), ValueError, "input_scale .* positive"),
        (lambda: nv.NVFP4Linear(WEIGHT, input_scale=torch.ones(2)), ValueError, "one element"),
        (lambda: nv.NVFP4Linear(WEIGHT, pre_quant_scale=torch.ones(4)), ValueError, r"\[32\]"),
        (lambda: fuse_with(pre_quant_scale=torch.ones(32) / 0), ValueError, "NaN or infinity"),
        (lambda: nv.NVFP4Linear(WEIGHT)(torch.ones(32).int()), TypeError, "input must be a float"),
        (
            lambda: nv.NVFP4Linear(WEIGHT)(torch.ones(32, device="meta").half()),
            ValueError,
            "is on meta",
        ),
        (lambda: nv.NVFP4Linear(WEIGHT)(torch.ones(1, 16)), ValueError, r"input .* 32\]"),
        (lambda: nv.NVFP4Linear.from_linear(torch.nn.Linear(24, 4)), ValueError, "multiple of 16"),
        (lambda: nv.NVFP4Linear.fuse([]), ValueError, "empty"),
        (lambda: fuse_with(activations="nvfp4"), ValueError, "agree in activations"),
        (lambda: fuse_with(pre_quant_scale=torch.zeros(32)), ValueError, "in pre_quant_scale"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_importing_leaves_out_the_slow_packages():
    slow = "{'transformers', 'huggingface_hub', 'torch.distributed.tensor'}"
    code = f"import sys, nvfp4_cutlass; print(sorted({slow} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


class QuantizedElsewhere(torch.Tensor):
    """Poses as floats and computes next to nothing, as torchao's weights do."""

    @classmethod
    def __torch_dispatch__(cls, function, types, args, keywords=None):
        raise NotImplementedError(function)


def test_a_layer_that_another_library_quantized_is_refused_with_a_remedy():
    linear = torch.nn.Linear(16, 16)
    linear._parameters["weight"] = torch.Tensor._make_wrapper_subclass(QuantizedElsewhere, (16, 16))
    for quantize in (
        nv.NVFP4Linear.from_linear,
        lambda m: nv.quantize_model(torch.nn.Sequential(m)),
    ):
        with pytest.raises(TypeError, match=r"QuantizedElsewhere of tests.*load_layers"):
            quantize(linear)
