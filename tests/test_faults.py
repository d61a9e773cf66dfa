"""Kinds of fault that have hurt users of other NVFP4 libraries."""

import subprocess
import sys

import pytest
import torch
from oracle import DTYPES, filled, wrap

pytestmark = pytest.mark.filterwarnings("ignore::nvfp4_cutlass.PerformanceWarning")


def ones(kind, shape, device, layout="linear"):
    if kind == "nvfp4":
        return filled(shape, device, layout=layout)
    return torch.ones(shape, dtype=DTYPES[kind], device=device)


def or_automatic(route, activations, m, n, k):
    """A shape that a backend refuses must still come out right by default."""
    return route if route.takes(activations, m, n, k) else type(route)(route.device, "auto")


def test_unwritten_padding_cannot_give_nan(route, activations, layout):
    route = or_automatic(route, activations, 1, 32, 80)
    torch.full((1 << 20,), 0x7F, dtype=torch.uint8, device=route.device)  # freed, and dirty
    weights = filled((32, 80), route.device).to_layout(layout)
    assert (route.gemm(ones(activations, (1, 80), route.device), weights) == 80).all()


def test_a_ragged_tensor_parallel_shard(route, activations, layout):
    route = or_automatic(route, activations, 40, 200, 464)
    a, b = ones(activations, (40, 464), route.device, layout), filled((200, 464), route.device)
    bias = torch.full((200,), 2.0, device=route.device)
    assert (route.gemm(a, b.to_layout(layout), bias=bias) == 466).all()


def test_fp16_does_not_overflow_before_the_global_scale(route, activations):
    weights = filled((16, 4096), route.device, byte=0x77, scale=0x7E, global_scale=2.0**-12)
    x = ones(activations, (3, 4096), route.device)
    assert (route.gemm(x, weights, out_dtype=torch.float16) == 2688).all()


def test_fused_parts_keep_their_own_global_scales(route, activations):
    scales = torch.tensor([1, 0.5, 0.25], device=route.device).repeat_interleave(16)
    weights = filled((48, 64), route.device, global_scale=scales)
    assert (route.gemm(ones(activations, (2, 64), route.device), weights) == 64 * scales).all()


def test_subnormal_scales_are_not_flushed(route, activations):
    route = or_automatic(route, activations, 1, 8, 64)
    data = torch.full((8, 32), 0x77, dtype=torch.uint8, device=route.device)
    scales = data.new_tensor([1, 2, 3, 4, 5, 6, 7, 0x7E])[:, None].repeat(1, 4)
    x = ones(activations, (1, 64), route.device)
    result = route.gemm(x, wrap(data, scales, global_scale=512.0), out_dtype=torch.float32)
    assert result[0].tolist() == [384 * b for b in range(1, 8)] + [384 * 448 * 512]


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


def test_a_lazily_negated_view_keeps_its_sign(route):
    def negated(shape, value):
        """Such a view, like the imaginary part of a conjugate, has -value in its memory."""
        return torch._neg_view(torch.full(shape, -value, dtype=torch.float16, device=route.device))

    weights = filled((16, 64), route.device, global_scale=negated((), 0.5))
    x, out = negated((2, 64), 1.0), negated((2, 16), 0.0)
    assert (route.gemm(x, filled((16, 64), route.device)) == 64).all()
    assert (route.gemm(x.resolve_neg(), weights) == 32).all()
    route.gemm(x, weights, bias=negated((16,), 4.0), alpha=negated((), 3.0), out=out)
    assert (out == 100).all()
