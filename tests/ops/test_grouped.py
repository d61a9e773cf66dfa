"""grouped_gemm, element by element, against the float64 reference."""

import pytest
import torch

import nvfp4_cutlass as nv
from nvfp4_cutlass.kernels import BACKENDS
from tests.support.groups import assert_grouped, ends_of, tokens
from tests.support.oracle import DTYPES, filled, poisoned, unit_weights

pytestmark = pytest.mark.filterwarnings("ignore::nvfp4_cutlass.PerformanceWarning")


@pytest.mark.parametrize("out_dtype", DTYPES.values(), ids=DTYPES)
def test_tile_edges(grouped_config_route, activations, out_dtype):
    route, device = grouped_config_route, grouped_config_route.device
    size, rows = (
        BACKENDS[route.backend].configs[route.config].cluster_tile if route.config else (16, 32)
    )
    for counts, n, k in [
        ([1], 1, 64),
        # Every width of a tile, and then groups of several tiles and of several bands.
        ([*range(1, size, 8), size], rows, 512),
        ([0, size + 1, 0, 2 * size - 1, 9 * size + 3, 0], rows + 4, 320),
        ([3, 0, 5], 2 * rows + 3, 2880),
    ]:
        m, (n, k) = sum(counts) + 2, route.nearest(n, k)
        a, b = (
            tokens(activations, m, k, device),
            unit_weights((len(counts), n, k), device, by_row=n > 300),
        )
        bias = torch.randn(len(counts), n, device=device)
        frame = poisoned((m + 2, n + 16), out_dtype, device)
        out = frame[1:-1, 8:-8]
        ends = ends_of(counts, device)
        nv.grouped_gemm(a.given, b.given, ends, bias=bias, alpha=-0.5, out=out, **route.keywords)
        assert_grouped(out, a.values, b.values, counts, -0.5, bias)
        assert frame.isnan().sum() == frame.numel() - out.numel()


@pytest.mark.gpu
def test_more_tiles_than_sms_give_the_same_bits_every_time(gpu_grouped_config_route):
    route, counts = gpu_grouped_config_route, torch.randint(300, (24,)).tolist()
    a = tokens("bf16" if route.takes_16_bits else "nvfp4", sum(counts), 1344, route.device)
    b = unit_weights((len(counts), 2080, 1344), route.device, by_row=True)
    ends = ends_of(counts, route.device)
    first, *others = (nv.grouped_gemm(a.given, b.given, ends, **route.keywords) for _ in range(4))
    assert_grouped(first, a.values, b.values, counts)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(("n", "k"), [(200, 1856), (75, 464), (16, 16)])
def test_any_size_in_either_layout(grouped_route, activations, layout, n, k):
    device, counts = grouped_route.device, [130, 0, 7]
    a, b = tokens(activations, 137, k, device, layout), unit_weights((3, n, k), device, layout)
    alpha = torch.tensor([0.25], device=device)
    result = nv.grouped_gemm(
        a.given, b.given, ends_of(counts, device), alpha=alpha, **grouped_route.keywords
    )
    assert_grouped(result, a.values, b.values, counts, 0.25)


@pytest.mark.parametrize("activations", ["bf16", "nvfp4"])
def test_more_groups_than_a_block_has_threads(grouped_route, activations):
    device, counts = grouped_route.device, [int(i % 97 == 5) * 3 for i in range(2100)]
    a, b = tokens(activations, sum(counts), 64, device), unit_weights((2100, 8, 64), device)
    result = nv.grouped_gemm(a.given, b.given, ends_of(counts, device), **grouped_route.keywords)
    assert_grouped(result, a.values, b.values, counts)


@pytest.mark.parametrize("activations", ["fp16", "nvfp4"])
def test_ends_that_fall_or_run_past_the_rows(grouped_route, activations):
    device = grouped_route.device
    a, b = tokens(activations, 40, 128, device), unit_weights((4, 24, 128), device)
    for ends, counts in [
        ([10, 5, 30, 20], [10, 0, 20, 0]),
        ([-7, 2**31 - 1, 3, 50], [0, 40, 0, 0]),
        ([0, 0, -(2**31), 0], [0, 0, 0, 0]),
    ]:
        offsets = torch.tensor(ends, dtype=torch.int32, device=device)
        out = poisoned((40, 24), torch.float16, device)
        nv.grouped_gemm(a.given, b.given, offsets, out=out, **grouped_route.keywords)
        assert_grouped(out, a.values, b.values, counts)


@pytest.mark.parametrize(
    ("rows", "groups", "n", "k"), [(0, 2, 8, 64), (4, 0, 8, 64), (4, 2, 0, 64), (4, 2, 8, 0)]
)
def test_empty_sizes(layer_device, rows, groups, n, k):
    x, ends = torch.ones(rows, k, device=layer_device).half(), ends_of([2] * groups, layer_device)
    result = nv.grouped_gemm(x, filled((groups, n, k), layer_device), ends)
    assert result.shape == (rows, n) and not result.any()


def test_it_agrees_with_torch_s_grouped_mm():
    if not hasattr(torch.nn.functional, "grouped_mm"):
        pytest.skip("needs a later torch")
    x, b, ends = torch.randn(30, 64), unit_weights((3, 16, 64), "cpu"), ends_of([4, 0, 26], "cpu")
    theirs = torch.nn.functional.grouped_mm(x, b.values.float().mT, offs=ends)
    torch.testing.assert_close(nv.grouped_gemm(x, b.given, ends), theirs)


def test_gradients_under_compile(device):
    b, counts = unit_weights((3, 24, 64), device), [4, 0, 9]
    x, bias = (torch.randn(s, device=device).half().requires_grad_() for s in ((15, 64), (3, 24)))
    product = torch.compile(nv.grouped_gemm, fullgraph=True, backend="aot_eager")
    y = product(x, b.given, ends_of(counts, device), bias=bias, alpha=2.0)
    y.backward(grad := torch.randn_like(y))
    assert_grouped(y.detach(), x.detach().double(), b.values, counts, 2.0, bias.detach())
    parts = grad.double()[:13].split(counts)
    to_x = torch.cat([2 * part @ w for part, w in zip(parts, b.values, strict=True)])
    to_bias = torch.stack([part.sum(0) for part in parts])
    assert not x.grad[13:].any()
    for ours, exact in ((x.grad[:13], to_x), (bias.grad, to_bias)):
        assert (ours - exact).norm() < 2.0**-10 * exact.norm()


ONES, X, ENDS = filled((2, 8, 64), "cpu"), torch.ones(4, 64), ends_of([2, 2], "cpu")


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "message"),
    [
        ((X, ONES, ENDS.long()), {}, TypeError, "offsets must be an int32 tensor"),
        ((X, ONES, ENDS[:1]), {}, ValueError, r"offsets must have shape \[E\] = \[2\]"),
        ((X, ONES[0], ENDS), {}, ValueError, r"b \[E, N, K\]"),
        ((X[:, :32], ONES, ENDS), {}, ValueError, "K"),
        ((X, ONES, ENDS), {"bias": X[0, :8]}, ValueError, r"bias must have shape \[E, N\]"),
        ((X, ONES, ENDS.to("meta")), {}, ValueError, "offsets is on meta"),
    ],
)
def test_refusals(arguments, keywords, error, message):
    with pytest.raises(error, match=message):
        nv.grouped_gemm(*arguments, **keywords)
