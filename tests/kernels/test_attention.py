"""Attention for one token. Without a GPU, Triton's interpreter runs the kernel."""

import os
import subprocess
import sys

import pytest
import torch

from nvfp4_cutlass.ops.attention import attend, span_of
from nvfp4_cutlass.runtime.device import named_gpu
from tests.support.paths import ROOT

# Batch, heads, key-value heads, room, key size, value size, softcap, and whether there are sinks.
CASES = [
    (1, 8, 2, 4096, 128, 128, 0.0, False),
    (3, 6, 6, 256, 24, 40, 0.0, True),
    (2, 20, 1, 512, 192, 128, 2.0, False),
    (2, 4, 2, 128, 256, 256, 0.0, True),
]


def check(function, case, dtype, device):
    batch, heads, kv_heads, room, key_size, value_size, softcap, has_sinks = case
    query, keys, values, sinks = (
        torch.randn(shape).to(device, dtype)
        for shape in (
            (batch, heads, key_size),
            (batch, kv_heads, room, key_size),
            (batch, kv_heads, room, value_size),
            (heads,),
        )
    )
    mask = torch.rand(batch, room, device=device) < 0.8
    mask[:, :5] = mask[:, 20:100] = mask[:, room * 7 // 8 :] = mask[1:, :110] = False
    mask[:, 111] = True
    scale = 2 * key_size**-0.5

    wide_keys, wide_values = (
        t.double().repeat_interleave(heads // kv_heads, 1) for t in (keys, values)
    )
    scores = torch.einsum("bhd,bhld->bhl", query.double(), wide_keys) * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    weights = scores.exp() * mask[:, None]
    total = weights.sum(-1) + has_sinks * sinks.double().exp()
    exact = torch.einsum("bhl,bhld->bhd", weights, wide_values) / total[..., None]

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


if __name__ == "__main__":
    from nvfp4_cutlass.kernels.portable.attention_kernel import launch

    torch.manual_seed(0)
    for case in CASES:
        check(lambda *args: launch(*args, named_gpu("sm_80", 4)), case, torch.float16, "cpu")
