"""Long runs, and calls that overlap: on one stream by an early start, and on several."""

import concurrent.futures
import gc
import pathlib
import resource
import subprocess
import sys

import pytest
import torch

import nvfp4_cutlass as nv
from nvfp4_cutlass.runtime import planner
from tests.support.oracle import filled, random_operand

pytestmark = pytest.mark.gpu


@pytest.fixture
def calls(cuda):
    """(M, configuration): some automatic, and on Hopper some that go through a workspace."""
    hopper = nv.explain(128, 1024, 1024).backend == "sm90"
    streamed = ("64x32_streamed", "128x128_prepared_streamed") if hopper else (None, None)
    return [(1, None), (8, None), (200, None), (24, streamed[0]), (128, streamed[1])]


def test_10000_calls_that_each_read_what_the_last_wrote(cuda, calls):
    """Our kernels start before their predecessors end, but must not read what those write."""
    x = torch.randn(2048, 1024, device=cuda, dtype=torch.float16)
    fixed_weights = nv.quantize(x[1024:] / 32)

    def make_100_calls(states, after_each):
        for state, (_, config) in zip(states, calls, strict=True):
            y = state
            for _ in range(5):
                weights = nv.quantize(x[:1024] * y[0].sign())
                after_each()
                y = nv.gemm(y, weights, alpha=1 / 32, config=config)
                after_each()
                y = nv.quantize(y)
                after_each()
                y = nv.gemm(y, fixed_weights, out_dtype=torch.float16, config=config)
                after_each()
            torch.div(y, y.std(), out=state)

    expected, states = ([x[:m].clone() for m, _ in calls] for _ in range(2))
    for _ in range(100):
        make_100_calls(expected, torch.cuda.synchronize)
    assert all(state.isfinite().all() and state.any() for state in expected)

    # From Python, calls come too slowly to overlap.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        make_100_calls(states, lambda: None)
    for _ in range(100):
        graph.replay()
    assert all(map(torch.equal, states, expected))


def test_threads_with_streams_of_their_own(cuda, calls):
    weights = random_operand("nvfp4", (4160, 4096), cuda).given
    inputs = [(torch.randn(m, 4096, device=cuda).bfloat16(), config) for m, config in calls]
    expected = [nv.gemm(x, weights, config=config) for x, config in inputs]
    torch.cuda.synchronize()

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)  # the queues fill up, and then run side by side
            results = [nv.gemm(x, weights, config=config) for x, config in inputs * 20]
            return all(map(torch.equal, results, expected * 20))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_a_thread_that_has_never_used_cuda(cuda, calls):
    weights = filled((256, 1024), cuda)
    for m, config in calls:
        x, out = torch.ones(m, 1024, device=cuda).half(), torch.zeros(m, 256, device=cuda)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(nv.gemm, x, weights, out=out, config=config).result()
        assert (out == 1024).all()


EAGER_AND_REPLAYED = """
import torch, nvfp4_cutlass as nv
weights = nv.quantize(torch.full((1024, 4096), 6.0, device="cuda"), 1.0)
for m, config in {calls}:
    x = torch.ones(m, 4096, dtype=torch.float16, device="cuda")
    assert (nv.gemm(x, weights, config=config) == 6 * 4096).all()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = nv.gemm(x, weights, config=config).float()
    x *= 2
    graph.replay()
    assert (result == 12 * 4096).all()
"""


@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_torch_s_other_allocators(calls, allocator, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", allocator)
    subprocess.run([sys.executable, "-c", EAGER_AND_REPLAYED.format(calls=calls)], check=True)


def resident_bytes():
    gc.collect()
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def test_memory_stays_flat_over_100000_calls_as_m_changes(cuda, monkeypatch):
    monkeypatch.setattr(planner, "_MOST_PLANS", 100)
    weights, x = filled((128, 256), cuda), torch.ones(2000, 256, device=cuda).bfloat16()

    def run(count):
        for call in range(count):
            nv.gemm(x[: call // 50 + 1], weights)

    run(20_000)  # loads the kernels
    host, gpu = resident_bytes(), torch.cuda.memory_allocated()
    run(100_000)
    assert torch.cuda.memory_allocated() == gpu
    assert resident_bytes() - host < 4 << 20
    assert len(planner._plans) <= 100
