"""The operators under autograd, opcheck, torch.compile and CUDA graphs."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

import nvfp4_cutlass as nv
from tests.support.oracle import filled, random_operand

N, K = 200, 464
MODERATE = (0x28, 0x40)  # scale bytes whose sums fit in fp16


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()  # Otherwise its CUDA graphs would keep later tests' models from fusing.


def weights(shape, device, layout="linear"):
    scale = torch.rand(shape[:-1], device=device) + 0.5
    return random_operand("nvfp4", shape, device, layout, scale, MODERATE)


def floats(*shape, device):
    return torch.randn(shape, device=device).bfloat16()


def as_bytes(t):
    return t.data, t.scales.view(torch.uint8), t.global_scale


def layer_on(device, **keywords):
    return nv.NVFP4Linear(weights((N, K), device).given, floats(N, device=device), **keywords)


def assert_near(result, exact):
    """Within two roundings to bf16: of the decoded weights, and of the result."""
    assert result.shape == exact.shape
    assert (result - exact).norm() < 2.0**-7 * exact.norm()


@pytest.mark.parametrize(
    ("is_gemv", "x_shape", "weight_shape", "bias_shape"),
    [
        (False, (2, 3, K), (N, K), (N,)),
        (False, (K,), (N, K), (N,)),
        (False, (2, 3, K), (2, N, K), (2, N)),
        (False, (3, K), (2, N, K), (N,)),
        (True, (K,), (N, K), (N,)),
        (True, (2, K), (2, N, K), (2, N)),
        (True, (K,), (2, N, K), (N,)),
        (True, (3, 1, K), (2, N, K), (2, N)),
    ],
)
def test_gradients(device, layout, is_gemv, x_shape, weight_shape, bias_shape):
    w = weights(weight_shape, device, layout)
    x, bias = (floats(*shape, device=device).requires_grad_() for shape in (x_shape, bias_shape))
    exact_x, exact_bias = (t.detach().double().requires_grad_() for t in (x, bias))
    alpha = torch.tensor([0.75], device=device)
    if is_gemv:
        y = nv.gemv(w.given, x, bias=bias, alpha=alpha)
        exact = 0.75 * (w.values @ exact_x[..., None])[..., 0] + exact_bias
    else:
        y = nv.gemm(x, w.given, bias=bias, alpha=alpha)
        exact = 0.75 * exact_x @ w.values.mT + (
            exact_bias[:, None] if bias.ndim > 1 else exact_bias
        )
    grad = torch.randn_like(y)
    y.backward(grad)
    exact.backward(grad.double())
    assert_near(y, exact)
    assert_near(x.grad, exact_x.grad)
    assert_near(bias.grad, exact_bias.grad)


def test_a_gradient_that_we_cannot_give_is_an_error():
    alpha = torch.ones(1, requires_grad=True)
    with pytest.raises(RuntimeError, match="detach alpha"):
        nv.gemm(torch.ones(1, 16), filled((4, 16), "cpu"), alpha=alpha).sum().backward()


def with_a_tangent(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, torch.ones_like(x)))


TRANSFORMS = {
    "forward mode": with_a_tangent,
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "vmap": lambda f, x: torch.vmap(f)(x),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("name", ["gemm", "gemv", "layer", "calibrated layer"])
def test_transforms_that_we_lack_are_refused(device, name, transform):
    function, x = products(device)[name], floats(3, K, device=device)
    expected = function(x)
    with pytest.raises(NotImplementedError, match=r"backward\(\) or torch.autograd.grad"):
        transform(function, x)

    def beside(y):
        """A call that the transform does not reach still works within it."""
        assert torch.equal(function(x), expected)
        return y * 2

    if name in ("gemm", "gemv"):
        transform(beside, x)


def assert_passes_opcheck(operator, *args):
    assert set(torch.library.opcheck(operator.default, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("kind", "is_gemv"), [("bf16", False), ("bf16", True), ("nvfp4", False)])
def test_opcheck_gemm(device, kind, is_gemv):
    x = floats(3, K, device=device)
    a = as_bytes(nv.quantize(x)) if kind == "nvfp4" else (x.requires_grad_(), None, None)
    b = as_bytes(weights((N, K), device, "blocked").given)
    bias = floats(N, device=device).requires_grad_()
    options = (is_gemv, "linear", "blocked", torch.bfloat16, "auto", None)
    assert_passes_opcheck(torch.ops.nvfp4_cutlass.gemm, *a, *b, bias, None, 0.5, *options)


@pytest.mark.parametrize("quantizes", [False, True])
def test_opcheck_linear(device, quantizes):
    x, bias = (floats(*shape, device=device).requires_grad_() for shape in ((2, 3, K), (N,)))
    tensors = (x, *as_bytes(weights((N, K), device).given), bias, None)
    assert_passes_opcheck(torch.ops.nvfp4_cutlass.linear, *tensors, "linear", quantizes, None)


@pytest.mark.parametrize("scale", [None, 0.01])
def test_opcheck_quantize(device, layout, scale):
    x = floats(2, 5, K, device=device)
    assert_passes_opcheck(torch.ops.nvfp4_cutlass.quantize, x, None, scale, layout)


def test_opcheck_dequantize(device, layout):
    parts = as_bytes(weights((N, K), device, layout).given)
    assert_passes_opcheck(torch.ops.nvfp4_cutlass.dequantize, *parts, 1.0, layout, torch.float16)


def products(device):
    """By name, functions of x [M, K]."""
    w, bias = weights((N, K), device).given, floats(N, device=device)
    blocked = w.to_layout("blocked")
    return {
        "gemm": lambda x: nv.gemm(x, w, bias=bias, alpha=0.5),
        "gemv": lambda x: nv.gemv(w, x),
        "quantize": lambda x: nv.gemm(nv.quantize(x, layout="blocked"), blocked),
        "dequantize": lambda x: nv.quantize(x, 0.01).dequantize(),
        "layer": layer_on(device, pre_quant_scale=torch.rand(K, device=device)),
        "dynamic layer": layer_on(device, activations="nvfp4"),
        "calibrated layer": layer_on(device, activations="nvfp4", input_scale=0.01),
    }


@pytest.fixture(params=list(products("cpu")))
def product(request):
    return lambda device: products(device)[request.param]


@torch.no_grad()
def test_one_graph_serves_every_m(device, product):
    function, counter = product(device), CompileCounterWithBackend("inductor")
    compiled = torch.compile(function, fullgraph=True, backend=counter)
    for m in (5, 2, 130, 300):
        x = floats(m, K, device=device)
        torch._dynamo.mark_dynamic(x, 0)
        assert torch.equal(compiled(x), function(x))
    assert counter.frame_count == 1
    for m in (1, 0):  # torch compiles these sizes apart
        x = floats(m, K, device=device)
        assert torch.equal(compiled(x), function(x))


@torch.no_grad()
def test_a_compiled_ragged_layer_with_every_size_dynamic(device):
    layer = nv.NVFP4Linear(filled((N, K), device), torch.full((N,), 2.0, device=device))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for lead in ((2, 3), (4, 7)):
        y = compiled(torch.ones(*lead, K, device=device, dtype=torch.float16))
        assert (y.shape, y.unique().tolist()) == ((*lead, N), [466])


def test_a_compiled_call_fills_out(device):
    w, x = weights((N, K), device).given, floats(3, K, device=device)
    out = x.new_zeros(3, N)
    torch.compile(lambda: nv.gemm(x, w, out=out), fullgraph=True, backend="aot_eager")()
    assert torch.equal(out, nv.gemm(x, w))


@pytest.mark.parametrize("mode", ["16bit", "nvfp4"])
def test_compiled_gradients(device, mode):
    layer = layer_on(device, activations=mode)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    x, grad = floats(2, 3, K, device=device).requires_grad_(), floats(2, 3, N, device=device)
    gradients = [torch.autograd.grad(f(x), (x, layer.bias), grad) for f in (compiled, layer)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("assign", [False, True])
@torch.no_grad()
def test_a_compiled_layer_follows_its_state(device, assign):
    layer, other, x = layer_on(device), layer_on(device), floats(3, K, device=device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert not torch.equal(compiled(x), other(x))
    layer.load_state_dict(other.state_dict(), assign=assign)
    assert torch.equal(compiled(x), other(x))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 40])
@torch.no_grad()
def test_cuda_graph_replay(cuda, product, m):
    function, x = product(cuda), floats(m, K, device=cuda)
    function(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = function(x)
    function(floats(4096, K, device=cuda))
    for factor in (1, 3):
        x.copy_(floats(m, K, device=cuda) * factor)
        graph.replay()
        assert torch.equal(y, function(x))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["16bit", "nvfp4"])
@torch.no_grad()
def test_reduce_overhead_uses_a_cuda_graph(cuda, mode):
    layer = layer_on(cuda, activations=mode)
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    counters = torch._dynamo.utils.counters["inductor"]
    skips = counters["cudagraph_skips"]
    for _ in range(4):  # warms up, records, then replays
        x = floats(1, K, device=cuda)
        assert torch.equal(compiled(x), layer(x))
    assert counters["cudagraph_skips"] == skips
