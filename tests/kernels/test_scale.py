"""Very large tensors, and memory that must stay bounded."""

import subprocess
import sys

import pytest
import torch

import nvfp4_cutlass as nv
from nvfp4_cutlass.formats import codes
from nvfp4_cutlass.kernels.elementwise import finish_sums
from nvfp4_cutlass.runtime.device import gpu_of
from tests.support.oracle import assert_product, filled, random_operand, values_of, wrap

needs_a_large_gpu = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_properties(0).total_memory < 30e9,
    reason="needs 30 GB of GPU memory",
)
EDGES = [*range(8), *range(-8, 0)]


@pytest.fixture
def released():
    yield
    torch.cuda.empty_cache()


def test_work_in_pieces_gives_the_same_product(route, activations, layout, monkeypatch):
    monkeypatch.setattr(codes, "PIECE_VALUES", 128 * 128)
    monkeypatch.setattr(finish_sums, "SCRATCH_BYTES", 128 * 128 * 2)
    device = route.device
    a = random_operand(activations, (2, 300, 128), device, layout, torch.rand(2, 300).to(device))
    b = random_operand("nvfp4", (2, 400, 128), device, layout, torch.rand(2, 400).to(device))
    bias = torch.randn(2, 400, device=device)
    assert_product(route.gemm(a.given, b.given, bias=bias), a.values, b.values, 1.0, bias[:, None])


@pytest.mark.gpu
@needs_a_large_gpu
def test_quantize_past_2_to_the_31_elements(cuda, layout, released):
    x = torch.empty(131073, 16384, dtype=torch.bfloat16, device=cuda).normal_()
    x[-1, -1] = 100
    whole = nv.quantize(x, layout=layout).to_layout("linear")
    last = nv.quantize(x[-1:])
    assert whole.global_scale == last.global_scale
    assert torch.equal(whole.data[-1:], last.data)
    assert torch.equal(whole.scales[-1:].view(torch.uint8), last.scales.view(torch.uint8))
    del x
    assert torch.equal(whole.dequantize(torch.bfloat16)[-1:], last.dequantize(torch.bfloat16))


@pytest.mark.gpu
@needs_a_large_gpu
def test_weights_past_2_to_the_32_bytes(gpu_route, released):
    n, k = 2**19 + 16, 16384
    data = torch.empty(n, k // 2, dtype=torch.uint8, device="cuda").random_(256)
    scales = torch.empty(n, k // 16, dtype=torch.uint8, device="cuda").random_(0x30, 0x40)
    a = random_operand("nvfp4", (2, k), "cuda")
    result = gpu_route.gemm(a.given, wrap(data, scales), out_dtype=torch.float32)
    assert_product(result[:, EDGES], a.values, values_of(data[EDGES], scales[EDGES]))


@pytest.mark.gpu
@needs_a_large_gpu
def test_an_output_past_2_to_the_31_elements(cuda, activations, released):
    a = random_operand(activations, (2**16 + 3, 64), cuda)
    b = random_operand("nvfp4", (2**15 + 16, 64), cuda)
    for backend in ("auto", "small_batch", "dense"):
        result = nv.gemm(a.given, b.given, out_dtype=torch.bfloat16, backend=backend)
        assert_product(result[EDGES], a.values[EDGES], b.values)
        result.fill_(torch.nan)
        del result


@pytest.mark.gpu
def test_more_batches_than_a_grid_has_rows(cuda):
    matrix, vector = (random_operand("nvfp4", (70000, r, 64), cuda) for r in (16, 1))
    assert_product(nv.gemm(vector.given, matrix.given), vector.values, matrix.values)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 8, 24, 128, 256])
def test_few_tokens_need_no_copy_of_the_weights(cuda, m, released):
    weights, x = filled((57344, 8192), cuda), torch.ones(m, 8192, device=cuda).bfloat16()
    out = nv.gemm(x, weights)
    if nv.explain(m, *weights.shape, activations="bf16").backend == "dense":
        most = 3 * finish_sums.SCRATCH_BYTES
    else:  # a copy of the activations, and a tile of sums and its flags for each SM
        most = x.nbytes + gpu_of(cuda).sm_count * (128 * min(256, 2 * m + 8) * 4 + 128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    nv.gemm(x, weights, out=out)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= most


CPU_SCRATCH = """
import resource, torch, nvfp4_cutlass as nv
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
x = torch.full((28672, 8192), 6.0, dtype=torch.bfloat16)
before = peak()
weights = nv.quantize(x, 1.0)
assert (nv.gemm(x[:4], weights) == 36 * 8192).all()
assert peak() - before < 1e9, peak() - before
"""


def test_a_large_weight_needs_little_scratch_on_the_cpu():
    subprocess.run([sys.executable, "-c", CPU_SCRATCH], check=True)
