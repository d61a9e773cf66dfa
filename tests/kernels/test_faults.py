"""Kinds of fault that have hurt users of other NVFP4 libraries."""

import subprocess
import sys

import pytest
import torch

import nvfp4_cutlass as nv
from tests.support.oracle import DTYPES, filled, wrap

pytestmark = pytest.mark.filterwarnings("ignore::nvfp4_cutlass.PerformanceWarning")


def ones(kind, shape, device, layout="linear"):
    if kind == "nvfp4":
        return filled(shape, device, layout=layout)
    return torch.ones(shape, dtype=DTYPES[kind], device=device)


def test_unwritten_padding_cannot_give_nan(route, activations, layout):
    n, k = route.nearest(32, 80)
    torch.full((1 << 20,), 0x7F, dtype=torch.uint8, device=route.device)  # freed, and dirty
    weights = filled((n, k), route.device).to_layout(layout)
    assert (route.gemm(ones(activations, (1, k), route.device), weights) == k).all()


def test_a_ragged_tensor_parallel_shard(route, activations, layout):
    n, k = route.nearest(200, 400)
    a, b = ones(activations, (40, k), route.device, layout), filled((n, k), route.device)
    bias = torch.full((n,), 2.0, device=route.device)
    assert (route.gemm(a, b.to_layout(layout), bias=bias) == k + 2).all()


def test_fp16_does_not_overflow_before_the_global_scale(route, activations):
    weights = filled((16, 4096), route.device, byte=0x77, scale=0x7E, global_scale=2.0**-12)
    x = ones(activations, (3, 4096), route.device)
    assert (route.gemm(x, weights, out_dtype=torch.float16) == 2688).all()


def test_fused_parts_keep_their_own_global_scales(route, activations):
    scales = torch.tensor([1, 0.5, 0.25], device=route.device).repeat_interleave(16)
    weights = filled((48, 64), route.device, global_scale=scales)
    assert (route.gemm(ones(activations, (2, 64), route.device), weights) == 64 * scales).all()


def test_subnormal_scales_are_not_flushed(route, activations):
    data = torch.full((16, 32), 0x77, dtype=torch.uint8, device=route.device)
    scales = data.new_tensor([1, 2, 3, 4, 5, 6, 7, 0x7E])[:, None].repeat(2, 4)
    x = ones(activations, (1, 64), route.device)
    result = route.gemm(x, wrap(data, scales, global_scale=512.0), out_dtype=torch.float32)
    assert result[0].tolist() == [*(384 * b for b in range(1, 8)), 384 * 448 * 512] * 2


@pytest.mark.gpu
def test_work_goes_on_the_current_stream(gpu_route, activations):
    source, weights = ones(activations, (20, 256), "cuda"), filled((64, 256), "cuda")
    late = torch.utils._pytree.tree_map(torch.zeros_like, source)
    gpu_route.gemm(late, weights)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        torch.utils._pytree.tree_map(torch.Tensor.copy_, late, source)
        assert (gpu_route.gemm(late, weights) == 256).all()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_current(gpu_route):
    result = gpu_route.gemm(filled((20, 256), "cuda:1"), filled((64, 256), "cuda:1"))
    assert (result == 256).all() and torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_a_graph_survives_larger_calls_and_sees_new_inputs(gpu_route):
    x, weights = filled((1, 1024), "cuda"), filled((256, 1024), "cuda")
    gpu_route.gemm(x, weights)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = gpu_route.gemm(x, weights)
    assert (gpu_route.gemm(filled((4096, 1024), "cuda"), weights) == 1024).all()
    weights.scales.view(torch.uint8).fill_(0x40)
    graph.replay()
    assert (result == 2048).all()


IN_A_GREEN_CONTEXT = """
import ctypes, torch, nvfp4_cutlass as nv
def context():
    handle = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(handle)) == 0
    return handle.value
x = torch.full((300, 1024), 6.0, dtype=torch.float16, device="cuda")
weights = nv.quantize(x[:256], 1.0)
nv.gemm(x, weights)
torch.cuda.synchronize()
primary, green = context(), torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
green.set_context()
inside = context()
assert inside != primary
for m, keywords in [(1, {}), (24, {}), (300, {}), (8, {"backend": "small_batch"}),
                    (300, {"backend": "dense"}), (8, {"backend": "triton"}), *EXTRA]:
    for _ in range(2):
        a = nv.quantize(x[:m], 1.0, layout="blocked").to_layout("linear").dequantize(x.dtype)
        assert (nv.gemm(a, weights, **keywords) == 36 * 1024).all(), (m, keywords)
        assert context() == inside, (m, keywords)
green.pop_context()
assert context() == primary and (nv.gemm(x, weights) == 36 * 1024).all()
"""


@pytest.mark.gpu
@pytest.mark.skipif(not hasattr(torch.cuda, "green_contexts"), reason="needs a later torch")
def test_calls_stay_in_a_green_context(cuda):
    # Stream-K's blocks wait for each other, and here they do not all fit at once.
    extra = [(300, {"config": "64x32_streamed"})] * (nv.explain(8, 64, 64).backend == "sm90")
    subprocess.run(
        [sys.executable, "-c", f"EXTRA = {extra}{IN_A_GREEN_CONTEXT}"], check=True, timeout=120
    )


FIRST_CALL_IN_A_GRAPH = """
import torch, nvfp4_cutlass as nv
x = torch.ones(4096, 256, dtype=torch.float16, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    weights = nv.quantize(x[:128] * 6, 1.0)
    results = [nv.gemm(x[:m], weights) for m in (1, 8, 100, 4096)]
graph.replay()
assert all((result == 6 * 256).all() for result in results)
"""


@pytest.mark.gpu
def test_the_first_call_may_be_captured(cuda):
    subprocess.run([sys.executable, "-c", FIRST_CALL_IN_A_GRAPH], check=True)


def test_inference_mode_and_tensors_that_outlive_it(route, activations):
    with torch.inference_mode():
        x, weights = ones(activations, (3, 64), route.device), filled((16, 64), route.device)
        out = torch.empty(3, 16, device=route.device)
        for alpha in (1.0, 2.0):  # the second call finds the first one's plan
            assert (route.gemm(x, weights, alpha=alpha, out=out) == 64 * alpha).all()
        assert (route.gemm(x, weights) == 64).all()
    result = route.gemm(x, weights)
    assert (result == 64).all() and not result.is_inference()


@pytest.mark.parametrize("activations", ["fp16"])
def test_a_lazily_negated_view_keeps_its_sign(route, activations):
    def negated(shape, value):
        """Such a view, like the imaginary part of a conjugate, has -value in its memory."""
        return torch._neg_view(torch.full(shape, -value, dtype=torch.float16, device=route.device))

    weights = filled((16, 64), route.device, global_scale=negated((), 0.5))
    x, out = negated((2, 64), 1.0), negated((2, 16), 0.0)
    assert (route.gemm(x, filled((16, 64), route.device)) == 64).all()
    assert (route.gemm(x.resolve_neg(), weights) == 32).all()
    route.gemm(x, weights, bias=negated((16,), 4.0), alpha=negated((), 3.0), out=out)
    assert (out == 100).all()
