"""The backward pass of grouped products and expert layers, with and without low-rank updates."""

import pytest
import torch

import nvfp4_cutlass as nv
from nvfp4_cutlass.formats.fp8 import FP8Tensor
from nvfp4_cutlass.ops import float_groups, grouped_backward
from nvfp4_cutlass.ops.expert_steps import LowRank
from tests.support.expert_layer import Case
from tests.support.groups import ends_of
from tests.support.no_waiting import no_waiting
from tests.support.oracle import activated, unit_weights

BF16, FP16 = torch.bfloat16, torch.float16
SIZES = [[5, 0, 37, 1, 0, 9], [0, 0, 0, 1], [70], [0, 0], [1, 1, 1, 40]]


@pytest.fixture(
    params=[
        ("cpu", FP16),
        (90, BF16),
        *(pytest.param(("cuda", dtype), marks=pytest.mark.gpu) for dtype in (BF16, FP16)),
    ],
    ids=["tiles", "grouped_mm-pretend90", "cuda-bf16", "cuda-fp16"],
)
def place(request):
    """A device and a type for each way in which groups of floats are multiplied."""
    kind, dtype = request.param
    if kind == 90:
        request.getfixturevalue("pretend")(90)
    return request.getfixturevalue("cuda") if kind == "cuda" else torch.device("cpu"), dtype


def assert_close(ours, exact, dtype, roundings=1, terms=None):
    """A rounding to `dtype` leaves less than 0.3 of its epsilon, and several add as squares."""
    assert ours.shape == exact.shape
    allowed = (
        0.3 * torch.finfo(dtype).eps * roundings**0.5 * (exact if terms is None else terms).norm()
    )
    assert (ours.double() - exact).norm() <= allowed


def by_group(rows, matrices, counts):
    return torch.cat([part @ w for part, w in zip(rows.split(counts), matrices, strict=True)])


def test_torch_s_kernel_is_used_only_where_it_does_not_wait(pretend):
    for arch, dtype, groups, expected in [
        (90, BF16, 256, True),
        (100, BF16, 1023, True),
        (90, BF16, 1024, False),
        (90, FP16, 8, False),
        (80, BF16, 8, False),
        (120, BF16, 8, False),
    ]:
        pretend(arch)
        is_public = hasattr(torch.nn.functional, "grouped_mm")
        assert float_groups.has_kernel(torch.ones(1, dtype=dtype), groups) == (expected & is_public)


@pytest.mark.parametrize(("k", "n"), [(64, 3), (3, 64), (72, 16)])
def test_groups_of_floats(place, k, n):
    device, dtype = place
    for counts in SIZES:
        shapes = ((sum(counts), k), (len(counts), k, n), (sum(counts), n))
        rows, matrices, grad = (torch.randn(s, device=device).to(dtype) for s in shapes)
        ours, ends = [t.requires_grad_() for t in (rows, matrices)], ends_of(counts, device)
        exact = [t.detach().double().requires_grad_() for t in ours]
        with no_waiting(device):
            result = float_groups.grouped_mm(*ours, ends)
            result.backward(grad)
        expected = by_group(*exact, counts)
        expected.backward(grad.double())
        assert_close(result, expected, dtype, 3)
        for mine, theirs in zip(ours, exact, strict=True):
            assert_close(mine.grad, theirs.grad, dtype, 3)


def test_a_nan_stays_in_its_row_and_its_group(place):
    device, dtype = place
    rows = torch.ones(40, 16, device=device, dtype=dtype)
    matrices = torch.ones(3, 16, 8, device=device, dtype=dtype, requires_grad=True)
    rows[7] = torch.nan  # This is the first row of the second group.
    result = float_groups.grouped_mm(rows, matrices, ends_of([7, 13, 20], device))
    result.sum().backward()
    assert result.isnan().any(1).nonzero().flatten().tolist() == [7]
    assert matrices.grad[0].unique().tolist() == [7] and matrices.grad[2].unique().tolist() == [20]


@pytest.mark.parametrize("by_row", [False, True])
def test_weights_are_decoded_in_pieces(place, layout, by_row, monkeypatch):
    device, dtype = place
    monkeypatch.setattr(grouped_backward, "PIECE_VALUES", 1)
    weights, counts = unit_weights((6, 24, 272), device, layout, by_row), SIZES[0]
    grad, ends = torch.randn(60, 24, device=device).to(dtype), ends_of(counts, device)
    grad[sum(counts) :] = torch.nan
    result = grouped_backward.to_rows(grad, weights.given, ends, 0.5)
    assert not result[sum(counts) :].any()
    expected = by_group(grad[: sum(counts)].double(), weights.values / 2, counts)
    assert_close(result[: sum(counts)], expected, dtype, 3)


@pytest.mark.parametrize("block", [(24, 272), (1, 272), (8, 256)])
def test_fp8_weights_are_decoded_in_pieces(place, block, monkeypatch):
    device, dtype = place
    monkeypatch.setattr(grouped_backward, "PIECE_VALUES", 1)
    codes, counts = torch.randn(6, 24, 272, device=device).to(torch.float8_e4m3fn), SIZES[0]
    scale = torch.rand(6, -(-24 // block[0]), -(-272 // block[1]), device=device) + 0.5
    wide = scale.repeat_interleave(block[0], 1).repeat_interleave(block[1], 2)[..., :272]
    grad, ends = torch.randn(sum(counts), 24, device=device).to(dtype), ends_of(counts, device)
    with no_waiting(device):
        result = grouped_backward.to_rows(grad, FP8Tensor(codes.view(torch.uint8), scale), ends)
    assert_close(result, by_group(grad.double(), codes.float().double() * wide, counts), dtype, 3)


def test_gradients_read_the_offsets_as_the_product_does(place):
    device, dtype = place
    b, counts = unit_weights((4, 32, 64), device), [0, 6, 0, 4]
    offsets = torch.tensor([-3, 6, 2, 99], dtype=torch.int32, device=device)
    x, bias, grad = (torch.randn(s, device=device).to(dtype) for s in ((10, 64), (4, 32), (10, 32)))
    y = nv.grouped_gemm(x.requires_grad_(), b.given, offsets, bias=bias.requires_grad_())
    torch.autograd.grad(y, x, grad, retain_graph=True)  # The first call checks its kernels.
    with no_waiting(device):
        y.backward(grad)
    assert_close(x.grad, by_group(grad.double(), b.values, counts), dtype, 3)
    assert_close(bias.grad, torch.stack([p.sum(0) for p in grad.double().split(counts)]), dtype)


def random_factors(case, dtype, rank=3):
    """Returns the factors of "gate", "up" and "down". The first two share their input's."""

    def made(*shape):
        values = torch.randn(case.experts, *shape, device=case.device) / shape[0] ** 0.5
        return values.to(dtype).requires_grad_()

    sizes = {name: side.values.shape[1:] for name, side in case.sides.items() if side}
    first = made(case.hidden, rank)
    return {
        name: (made(k, rank) if name == "down" else first, made(rank, n))
        for name, (n, k) in sizes.items()
    }


def as_updates(factors):
    sets = ([name for name in factors if name != "down"], ["down"]) if factors else ()
    return [LowRank(factors[s[0]][0], {name: factors[name][1] for name in s}, 0.5) for s in sets]


def exact_layer(case, x, ids, shares, factors):
    """Computes in float64, expert by expert. Gradients pass a quantized input's rounding."""

    def product(name, expert, rows):
        rounded = rows + (case.rounded(rows.detach()) - rows.detach())
        result = rounded @ case.sides[name].values[expert].T
        if name in factors:
            a, b = (factor[expert].double() for factor in factors[name])
            result = result + 0.5 * rows @ a @ b
        return result + case.biases[f"{name}_bias"][expert] if case.biases else result

    total = torch.zeros_like(x, dtype=torch.float64)
    for expert in set(ids.flatten().tolist()) & set(range(case.experts)):
        tokens, slots = (ids == expert).nonzero().T
        first = [product(n, expert, x[tokens].double()) for n in ("gate", "up") if case.sides[n]]
        rows = product("down", expert, activated(case.options.get("activation", "silu"), *first))
        total = total.index_add(0, tokens, rows * shares[tokens, slots, None].double())
    return total


def awkward_inputs(case, tokens, dtype):
    """Expert 1 gets no token, some slots have no expert, and one token has the same one twice."""
    x, ids, shares = case.inputs(tokens, dtype=dtype)
    ids[ids == 1] = case.experts
    ids[0, 0], ids[-1, 1] = -1, ids[-1, 2]
    shares[0, 0] = torch.nan
    return x.requires_grad_(), ids, shares.requires_grad_()


def leaves_of(x, shares, factors):
    return [x, shares, *dict.fromkeys(factor for pair in factors.values() for factor in pair)]


@pytest.mark.parametrize("is_adapted", [False, True])
@pytest.mark.parametrize(
    ("activation", "gated", "tokens"),
    [
        ("silu", True, 45),
        ("gelu", False, 3),
        ("gelu_tanh", True, 7),
        ("relu2", False, 7),
        (nv.ClampedSwiGLU(limit=30), True, 7),  # Rounding would tip values across a lower limit.
    ],
)
def test_a_layer_s_gradients_are_right_and_never_wait(place, is_adapted, activation, gated, tokens):
    device, dtype = place
    case = Case(device, hidden=128, inner=64, biases=tokens == 7, activation=activation)
    layer = (case if gated else case.without_gate()).layer()
    x, ids, shares = awkward_inputs(case, tokens, dtype)
    factors, grad = random_factors(case, dtype) if is_adapted else {}, torch.randn_like(x)

    def step():
        y = layer(x, ids, shares, updates=as_updates(factors))
        return y, *torch.autograd.grad(y, leaves_of(x, shares, factors), grad)

    first = step()
    with no_waiting(device):
        second = step()
    y = exact_layer(case, x, ids, shares, factors)
    expected = (y, *torch.autograd.grad(y, leaves_of(x, shares, factors), grad.double()))
    # A routing weight's gradient is one sum, whose error follows its terms even if they cancel.
    slots = torch.eye(ids.shape[1], device=device)[:, None].expand(-1, *ids.shape)
    terms = torch.stack([exact_layer(case, x, ids, slot, factors) * grad for slot in slots])
    for ours, again, exact in zip(first, second, expected, strict=True):
        assert torch.equal(ours, again)
        assert_close(ours, exact.double(), dtype, 25, terms if ours.shape == shares.shape else None)


def test_adapters_beside_quantized_inputs(device):
    dtype = FP16 if device.type == "cuda" else torch.float32
    case = Case(device, hidden=128, inner=64, activations="nvfp4")
    x, ids, shares = awkward_inputs(case, 20, dtype)
    factors, grad = random_factors(case, dtype), torch.randn_like(x)
    results = []
    for y in (
        case.layer()(x, ids, shares, updates=as_updates(factors)),
        exact_layer(case, x, ids, shares, factors),
    ):
        results.append((y, *torch.autograd.grad(y, leaves_of(x, shares, factors), grad.to(y))))
    # fp16's rounding tips a few codes. Leaving the inputs unquantized would be off by over 10%.
    bound = 0.03 if dtype == FP16 else 1e-5
    for ours, exact in zip(*results, strict=True):
        assert (ours.double() - exact).norm() < bound * exact.double().norm()


@pytest.mark.parametrize("is_adapted", [False, True])
def test_no_tokens(device, is_adapted):
    case = Case(device, hidden=64, inner=64)
    x, ids, shares = case.inputs(0)
    factors = random_factors(case, BF16) if is_adapted else {}
    leaves = leaves_of(x.requires_grad_(), shares.requires_grad_(), factors)
    y = case.layer()(x, ids, shares, updates=as_updates(factors))
    for leaf, grad in zip(leaves, torch.autograd.grad(y.sum(), leaves), strict=True):
        assert grad.shape == leaf.shape and not grad.any()


def test_an_adapted_layer_compiles_once_for_any_token_count():
    case = Case(torch.device("cpu"), hidden=64, inner=32)
    layer, factors = case.layer(), random_factors(case, torch.float32)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((5, "default"), (11, "fail_on_recompile")):
        x, ids, shares = awkward_inputs(case, tokens, torch.float32)
        results = []
        for run in (compiled, layer):
            with torch.compiler.set_stance(stance):
                y = run(x, ids, shares, updates=as_updates(factors))
            results.append((y, *torch.autograd.grad(y.sum(), leaves_of(x, shares, factors))))
        torch.testing.assert_close(*results)
