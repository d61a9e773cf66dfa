"""Attention for a few tokens. Without a GPU, Triton's interpreter runs the kernel."""

import os
import subprocess
import sys
import types

import pytest
import torch

from nvfp4_cutlass.ops.attention import attend, span_of
from nvfp4_cutlass.runtime.device import named_gpu
from tests.support.paths import ROOT

# Batch, tokens, heads, key-value heads, room, key size, value size, softcap, and any sinks.
CASES = [
    (1, 1, 8, 2, 4096, 128, 128, 0.0, False),
    (3, 1, 6, 6, 256, 24, 40, 0.0, True),
    (2, 1, 20, 1, 512, 192, 128, 2.0, False),
    (2, 1, 4, 2, 128, 256, 256, 0.0, True),
    (2, 11, 6, 2, 256, 64, 64, 0.0, True),
    (1, 1, 128, 1, 128, 576, 512, 0.0, False),
]


def check(function, case, dtype, device):
    batch, tokens, heads, kv_heads, room, key_size, value_size, softcap, has_sinks = case
    query, keys, values, sinks = (
        torch.randn(shape).to(device, dtype)
        for shape in (
            (batch, tokens, heads, key_size),
            (batch, kv_heads, room, key_size),
            (batch, kv_heads, room, value_size),
            (heads,),
        )
    )
    mask = torch.rand(batch, tokens, room, device=device) < 0.8
    mask[..., :5] = mask[..., 20:100] = mask[..., room * 7 // 8 :] = mask[1:, :, :110] = False
    mask[..., 111] = True
    scale = 2 * key_size**-0.5

    wide_keys, wide_values = (
        t.double().repeat_interleave(heads // kv_heads, 1) for t in (keys, values)
    )
    scores = torch.einsum("bthd,bhld->bthl", query.double(), wide_keys) * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    weights = scores.exp() * mask[:, :, None]
    total = weights.sum(-1) + has_sinks * sinks.double().exp()
    exact = torch.einsum("bthl,bhld->bthd", weights, wide_values) / total[..., None]

    if function is not attend or query.is_cuda:  # the kernel reads nothing outside the span
        values[:, :, :5] = values[:, :, room * 7 // 8 :] = torch.nan
    sinks = sinks if has_sinks else None
    result = function(query, keys, values, mask, span_of(mask), sinks, scale, softcap)
    error = (result - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert result.dtype == dtype and error.max() < max(2e-5, torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("case", CASES)
def test_against_float64(device, case, dtype):
    check(attend, case, dtype, device)


def test_the_kernel_in_triton_s_interpreter():
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-m", __name__], cwd=ROOT, env=environment, check=True)


def shared_memory_needed(monkeypatch, gpu, tokens, heads, key_size, value_size, dtype):
    """Compiles both kernels for `gpu`, which need not be present, and launches nothing."""
    triton = pytest.importorskip("triton")
    from nvfp4_cutlass.kernels.portable import attention_kernel

    target, needed = triton.backends.compiler.GPUTarget("cuda", gpu.arch, 32), []
    driver = types.SimpleNamespace(
        get_current_device=lambda: gpu.arch,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)

    class Compiling:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            def compile_only(*args, **keywords):
                needed.append(self.kernel.warmup(*args, grid=grid, **keywords).metadata.shared)

            return compile_only

    for name in ("_attend_to_part", "_join_parts"):
        kernel = triton.jit(getattr(attention_kernel, name).fn)  # A copy keeps its cache apart.
        monkeypatch.setattr(attention_kernel, name, Compiling(kernel))
    query = torch.empty(1, tokens, heads, key_size, dtype=dtype)
    keys, values = (torch.empty(1, 1, 64, size, dtype=dtype) for size in (key_size, value_size))
    mask = torch.ones(1, tokens, 64, dtype=torch.bool)
    attention_kernel.launch(query, keys, values, mask, span_of(mask), None, 1.0, 0.0, gpu)
    return max(needed)


def test_large_heads_fit_in_a_small_gpu_s_shared_memory(monkeypatch):
    gpu = named_gpu("sm_86")
    needed = shared_memory_needed(monkeypatch, gpu, 1, 128, 576, 512, torch.bfloat16)
    assert 0 < needed <= gpu.shared_memory


if __name__ == "__main__":
    from nvfp4_cutlass.kernels.portable.attention_kernel import launch

    torch.manual_seed(0)
    for case in CASES:
        check(lambda *args: launch(*args, named_gpu("sm_80", 4)), case, torch.float16, "cpu")
