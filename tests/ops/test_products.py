"""Every backend and configuration, element by element, against the float64 reference."""

import pytest
import torch

import nvfp4_cutlass as nv
from nvfp4_cutlass.kernels import BACKENDS
from nvfp4_cutlass.kernels.base.call import Problem
from nvfp4_cutlass.kernels.base.config import Tiled
from nvfp4_cutlass.kernels.hopper import sm90
from nvfp4_cutlass.kernels.hopper.sm90_time import assisted_chunks
from nvfp4_cutlass.runtime.device import gpu_of
from tests.support.oracle import (
    DTYPES,
    assert_product,
    filled,
    poisoned,
    random_bytes,
    random_operand,
    values_of,
    wrap,
)

pytestmark = pytest.mark.filterwarnings("ignore::nvfp4_cutlass.PerformanceWarning")

# Scales close together, so that no term of a sum can hide behind a larger one.
NARROW = (0x30, 0x40)


def edge_shapes(route):
    """(M, N, K, L) around the edges of this route's tile and of its pipeline."""
    config = BACKENDS[route.backend].configs[route.config] if route.config else None
    rows, tokens = (config.rows, config.tokens) if isinstance(config, Tiled) else (128, 16)
    return [
        (1, 1, 16, 1),
        (1, 1, 64, 1),
        (tokens, rows, 2048, 1),
        (max(tokens - 1, 1), rows - 1, 192, 2),
        (tokens + 1, rows + 1, 320, 3),
        (2 * tokens - 1, rows, 512, 1),
        (3, 200, 464, 2),
        (5, 72, 96, 1),
        (tokens + 5, rows + 16, 2144, 1),
        (2 * tokens + 3, 2 * rows + 16, 5184, 2),
        (2, rows + 131, 768, 3),
    ]


def test_tile_edges(config_route, activations, layout):
    route = config_route
    for m, n, k, batch in edge_shapes(route):
        n, k = route.nearest(n, k)
        if not route.takes(activations, m, n, k):
            continue
        for scale_bytes in (NARROW, (0, 127)):
            a = random_operand(activations, (batch, m, k), route.device, layout, None, scale_bytes)
            b = random_operand("nvfp4", (batch, n, k), route.device, layout, None, scale_bytes)
            # The margin shows any write past an edge.
            frame = poisoned((batch, m + 2, n + 16), torch.float32, route.device)
            out = frame[:, 1:-1, 8:-8]
            route.gemm(a.given, b.given, out=out)
            assert_product(out, a.values, b.values)
            assert frame.isnan().sum() == frame.numel() - out.numel()


def test_every_code_with_every_scale_is_exact(config_route, activations, layout):
    device, k = config_route.device, 2048
    codes = (torch.arange(k)[None, :] + torch.arange(16)[:, None]) % 16
    data = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8).repeat(127, 1).to(device)
    scales = (torch.arange(127).repeat_interleave(16)[:, None] + torch.arange(k // 16)) % 127
    scales = scales.to(device, torch.uint8)
    table, expected = wrap(data, scales, layout), values_of(data, scales)

    eye = torch.eye(k, dtype=torch.uint8, device=device)
    # Any one column of the table has every code with every scale, so the CPU multiplies by a few.
    columns = slice(None, None, 1 if device.type == "cuda" else 129)
    eye, expected = eye[columns], expected[:, columns]
    ones = scales.new_full((len(eye), k // 16), 0x38)
    identity = wrap(eye[:, 0::2] * 2 + eye[:, 1::2] * 32, ones, layout)
    a = identity if activations == "nvfp4" else eye.to(DTYPES[activations])
    assert torch.equal(config_route.gemm(a, table, out_dtype=torch.float32).double(), expected.T)
    if activations == "nvfp4":
        result = config_route.gemm(table, identity, out_dtype=torch.float32)
        assert torch.equal(result.double(), expected)


@pytest.mark.parametrize("out_dtype", DTYPES.values(), ids=DTYPES)
def test_epilogue(config_route, activations, out_dtype):
    device, (batch, m, n, k) = config_route.device, (2, 37, 208, 2048)
    for a_shape, b_shape, bias_shape, bias_dtype in [
        ((batch, m), (batch, n), (batch, n), torch.float32),
        ((batch, 1), (1, 1), (n,), torch.bfloat16),
        ((), (1, n), (n,), torch.float16),
    ]:
        a_scale, b_scale = (torch.rand(shape, device=device) + 0.5 for shape in (a_shape, b_shape))
        a = random_operand(activations, (batch, m, k), device, "linear", a_scale, NARROW)
        b = random_operand("nvfp4", (batch, n, k), device, "linear", b_scale, NARROW)
        bias = (torch.randn(bias_shape, device=device) * 50).to(bias_dtype)
        out = poisoned((batch, m, n), out_dtype, device)
        alpha = torch.tensor([-0.375], device=device)
        assert config_route.gemm(a.given, b.given, bias=bias, alpha=alpha, out=out) is out
        assert_product(out, a.values, b.values, -0.375, bias[..., None, :])


@pytest.mark.gpu
def test_more_tiles_than_sms_give_the_same_bits_every_time(gpu_config_route, activations):
    route = gpu_config_route
    m, n, k = (1100 if route.backend != "gemv" else 9), 5008, 2112
    a = random_operand(activations, (m, k), route.device, scale_bytes=NARROW)
    b = random_operand("nvfp4", (n, k), route.device, scale_bytes=NARROW)
    first, *others = (route.gemm(a.given, b.given, out_dtype=torch.float32) for _ in range(4))
    assert_product(first, a.values, b.values)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("name", [name for name in nv.configs("sm90") if name.endswith("assisted")])
def test_assistants_that_take_several_tiles_each(cuda, name):
    config, gpu = sm90.SM90.configs[name], gpu_of(cuda)
    # Each tile is built for NVFP4 activations, or for 16-bit ones, or for both.
    kinds = ("nvfp4", "bf16") if config.prepared else ("bf16",)
    problems = (Problem(1, 1, 4096, 1, kind) for kind in kinds)
    kind = next(p.activations for p in problems if not sm90.SM90.config_refusal(config, p, gpu))
    # Some take two tiles and some three.
    tiles = gpu.sm_count * 5 // (5 * config.split + 2)
    m, n, k = config.tokens - 3, tiles * config.rows - 8, 12352
    assert assisted_chunks(config, Problem(m, n, k, 1, kind), gpu) > 0
    a = random_operand(kind, (m, k), cuda, scale_bytes=NARROW)
    b = random_operand("nvfp4", (n, k), cuda, scale_bytes=NARROW)
    first, *others = (
        nv.gemm(a.given, b.given, out_dtype=torch.float32, config=name) for _ in range(4)
    )
    assert_product(first, a.values, b.values)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("k", [17408, 33024])
def test_a_long_k(route, activations, layout, k):
    a = random_operand(activations, (2, k), route.device, layout, scale_bytes=NARROW)
    b = random_operand("nvfp4", (136, k), route.device, layout, scale_bytes=NARROW)
    assert_product(route.gemm(a.given, b.given, out_dtype=torch.float32), a.values, b.values)


def test_sums_of_small_integers_are_exact(route, activations):
    data, _ = random_bytes((2, 144, 4096), route.device)
    scales = torch.full((2, 144, 256), 0x40, dtype=torch.uint8, device=route.device)
    values = values_of(data, scales)
    a = wrap(data[0], scales[0]) if activations == "nvfp4" else values[0].to(DTYPES[activations])
    result = route.gemm(a, wrap(data[1], scales[1]), out_dtype=torch.float32)
    assert torch.equal(result.double(), values[0] @ values[1].T)


def test_multipliers_given_as_numbers(route, activations):
    a = random_operand(activations, (5, 128), route.device, global_scale=0.3)
    b = random_operand("nvfp4", (48, 128), route.device, global_scale=0.01)
    bias = torch.randn(48, dtype=torch.float64, device=route.device)
    for alpha in (2, -0.7, torch.tensor(1.5)):  # the same geometry, so later calls reuse a plan
        result = route.gemm(a.given, b.given, alpha=alpha, bias=bias, out_dtype=torch.float32)
        assert_product(result, a.values, b.values, float(alpha), bias)


@pytest.mark.parametrize(
    ("a_lead", "b_lead"),
    [((2, 3, 5), ()), ((3, 1), ()), ((5,), (3,)), ((1, 5), (3,)), ((3, 5), (1,)), ((3, 1), (3,))],
)
def test_gemm_shapes(route, activations, layout, a_lead, b_lead):
    scale = torch.rand(a_lead, device=route.device)
    a = random_operand(activations, (*a_lead, 128), route.device, layout, scale)
    b = random_operand("nvfp4", (*b_lead, 48, 128), route.device, layout)
    assert_product(route.gemm(a.given, b.given, out_dtype=torch.float32), a.values, b.values)


def test_a_bias_per_batch_with_shared_weights(route, layout):
    a = random_operand("nvfp4", (3, 5, 64), route.device, layout, scale_bytes=NARROW)
    b = random_operand("nvfp4", (48, 64), route.device, layout, scale_bytes=NARROW)
    bias = torch.randn(3, 48, device=route.device) * 100
    assert_product(route.gemm(a.given, b.given, bias=bias), a.values, b.values, 1.0, bias[:, None])


@pytest.mark.parametrize(
    ("matrix_lead", "vector_lead"),
    [
        ((), ()),
        ((), (3,)),
        ((3,), ()),
        ((3,), (3,)),
        ((3,), (1,)),
        ((3,), (2, 3)),
        ((2, 1), (3,)),
        ((2, 1), (2, 3)),
        ((2, 3), (2, 1)),
        ((2, 1, 3), (4, 1)),
    ],
)
def test_gemv_broadcasts(route, activations, layout, matrix_lead, vector_lead):
    device = route.device
    row_scale = torch.rand(*matrix_lead, 48, device=device)
    matrix = random_operand("nvfp4", (*matrix_lead, 48, 128), device, layout, row_scale, NARROW)
    vector_scale = torch.rand(vector_lead, device=device)
    vector = random_operand(activations, (*vector_lead, 128), device, layout, vector_scale, NARROW)
    bias = torch.randn(*matrix_lead, 48, device=device)
    for _ in range(2):  # the second call may reuse the first one's plan
        result = route.gemv(matrix.given, vector.given, bias=bias, out_dtype=torch.float32)
        assert_product(
            result[..., None, :],
            vector.values[..., None, :],
            matrix.values,
            1.0,
            bias[..., None, :],
        )


def relocated(tensor, how):
    """The same values, laid out awkwardly."""
    if how == "transposed":
        return tensor.mT.contiguous().mT
    if how == "batch_inside":
        return tensor.transpose(0, 1).contiguous().transpose(0, 1)
    *lead, cols = tensor.shape
    if how == "offset":
        view = tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape)
    elif how == "every_other":
        view = tensor.new_zeros(*lead, cols * 2)[..., ::2]
    else:
        view = tensor.new_zeros(*lead, cols + how)[..., :cols]
    return view.copy_(tensor)


@pytest.mark.parametrize("how", ["offset", "transposed", "every_other", "batch_inside", 1, 8, 32])
def test_strided_and_misaligned_tensors(route, activations, how):
    device, (batch, m, n, k) = route.device, (2, 19, 80, 384)

    def operand(kind, rows):
        if kind != "nvfp4":
            floats = random_operand(kind, (batch, rows, k), device)
            return relocated(floats.given, how), floats.values
        data, scales = random_bytes((batch, rows, k), device, NARROW)
        return wrap(relocated(data, how), relocated(scales, how)), values_of(data, scales)

    for _ in range(2):
        (a, a_values), (b, b_values) = operand(activations, m), operand("nvfp4", n)
        bias = relocated(torch.randn(batch, n, device=device), how)
        out = relocated(poisoned((batch, m, n), torch.float16, device), how)
        route.gemm(a, b, bias=bias, out=out)
        assert_product(out, a_values, b_values, 1.0, bias[:, None])


@pytest.mark.parametrize("activations", ["fp16"])
def test_expanded_operands_and_an_out_that_cannot_be_folded(route, activations):
    x = torch.randn(1, 1, 128, device=route.device).half().expand(3, 4, 128)
    b = random_operand("nvfp4", (48, 128), route.device)
    out = poisoned((4, 3, 48), torch.float32, route.device).transpose(0, 1)
    assert_product(route.gemm(x, b.given, out=out), x.double(), b.values)


def test_a_plan_sees_new_tensors_and_new_contents(route, activations):
    data, scales = random_bytes((48, 128), route.device)
    weights = wrap(data, scales)
    route.gemm(random_operand(activations, (3, 128), route.device).given, weights)
    for part, fresh in zip((data, scales), random_bytes((48, 128), route.device), strict=True):
        part.copy_(fresh)
    a = random_operand(activations, (3, 128), route.device)
    assert_product(route.gemm(a.given, weights), a.values, values_of(data, scales))


@pytest.mark.parametrize(("batch", "m", "n"), [(1, 0, 16), (1, 4, 0), (0, 4, 16)])
def test_empty_results(route, activations, layout, batch, m, n):
    a = random_operand(activations, (batch, m, 64), route.device, layout)
    b = random_operand("nvfp4", (batch, n, 64), route.device, layout)
    assert route.gemm(a.given, b.given).shape == (batch, m, n)


def test_an_empty_sum_leaves_the_bias(route):
    bias = torch.arange(8.0, device=route.device)
    result = route.gemm(filled((3, 0), route.device), filled((8, 0), route.device), bias=bias)
    assert torch.equal(result.float(), bias.expand(3, 8))


@pytest.mark.parametrize("activations", ["fp16", "bf16"])
def test_nan_and_infinity_stay_in_their_token(route, activations):
    x = torch.ones(3, 192, dtype=DTYPES[activations], device=route.device)
    x[0, 5], x[1, 191] = torch.nan, torch.inf
    result = route.gemm(x, filled((48, 192), route.device))
    assert result[0].isnan().all()
    assert (result[1] == torch.inf).all()
    assert (result[2] == 192).all()


def test_default_output_types(device):
    weights = filled((8, 64), device)
    assert nv.gemm(weights, weights).dtype == torch.bfloat16
    assert nv.gemm(torch.ones(2, 64, device=device).half(), weights).dtype == torch.float16


def test_float32_activations_on_the_cpu_ignore_autocast():
    a, b = random_operand("fp32", (5, 256), "cpu"), random_operand("nvfp4", (9, 256), "cpu")
    with torch.autocast("cpu"):
        result = nv.gemm(a.given, b.given)
    assert result.dtype == torch.float32
    assert_product(result, a.values, b.values)


def test_float4_data(route):
    data, scales = random_bytes((48, 128), route.device)
    weights = wrap(data.view(torch.float4_e2m1fn_x2), scales)
    values = values_of(data, scales)
    assert_product(route.gemm(weights, weights), values, values)


def test_the_reference_check_can_fail():
    a, b = (random_operand("nvfp4", (8, 64), "cpu", scale_bytes=NARROW) for _ in range(2))
    result = nv.gemm(a.given, b.given, out_dtype=torch.float32)
    for damage in (0.01, torch.nan):
        damaged = result.clone()
        damaged[3, 4] += damage
        with pytest.raises(AssertionError, match=r"1 of 64 elements are wrong; at \(3, 4\)"):
            assert_product(damaged, a.values, b.values)
