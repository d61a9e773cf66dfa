"""The Triton kernels of a decoding step. Without a GPU, Triton's interpreter runs them."""

import os
import re
import subprocess
import sys
import types
from contextlib import nullcontext

import pytest
import torch

import nvfp4_cutlass as nv
from nvfp4_cutlass.dispatch import first_use
from nvfp4_cutlass.kernels.decoding import NewTokens, Norm, one_token_attention
from nvfp4_cutlass.ops.attention import _passes_first_use, span_of, store_and_attend
from nvfp4_cutlass.ops.delta_rule import step
from nvfp4_cutlass.ops.norm import normalize
from nvfp4_cutlass.ops.top_k import top_k_of_softmax
from nvfp4_cutlass.runtime.device import gpu_of, named_gpu
from tests.support.paths import ROOT

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
# Batch, tokens, heads, key-value heads, room, key size, value size, softcap, and any sinks.
# If the call stores new tokens, the values that rotary turns and whether there are norms follow.
ATTENTION = [
    (1, 1, 8, 2, 4096, 128, 128, 0.0, False),
    (3, 1, 6, 6, 256, 24, 40, 0.0, True),
    (2, 1, 20, 1, 512, 192, 128, 2.0, False),
    (2, 11, 6, 2, 256, 64, 64, 0.0, True),
    (1, 1, 128, 1, 128, 576, 512, 0.0, False),
    (1, 1, 8, 2, 4096, 128, 128, 0.0, False, 128, True),
    (2, 1, 4, 2, 128, 256, 256, 0.0, True, 64, True),
    (2, 18, 6, 2, 256, 24, 40, 2.0, False, 12, False),
    (3, 1, 2, 2, 256, 64, 64, 0.0, False, 0, False),
]
# These suit the C++ kernel: a span that takes several rounds, ragged tiles of heads, and a batch
# for each size of cluster.
ONE_TOKEN = [
    (1, 1, 8, 2, 1408, 128, 128, 0.0, False, 128, False),
    (2, 1, 11, 1, 128, 128, 128, 2.0, True, 32, True),
    (3, 1, 8, 1, 256, 128, 128, 0.0, False, 128, True),
    (5, 1, 3, 3, 160, 128, 128, 0.0, True, 0, False),
]
# Tokens, size, whether there is a residual, and the router's experts.
NORMS = [(1, 4096, False, 0), (3, 200, True, 0), (2, 2048, True, 10), (17, 96, False, 5)]
# Tokens, experts, how many are chosen, and whether their weights add up to 1.
CHOICES = [(1, 128, 8, True), (5, 60, 6, False), (2, 3, 3, True)]
# Batch, heads, key size, value size, and whether each of a key's values has a decay of its own.
DELTA_RULES = [(1, 4, 128, 128, False), (3, 2, 24, 40, True), (2, 1, 512, 16, False)]


def assert_close(result, exact, dtype, roundings=1):
    error = (result - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert result.dtype == dtype and error.max() < max(2e-5, roundings * torch.finfo(dtype).eps)


def exact_norm(x, norm):
    scale = (x.double().square().mean(-1, keepdim=True) + norm.epsilon) ** -0.5
    return x * scale * (norm.weight.double() + norm.offset)


def exact_heads(x, norm, turns):
    """Applies rotary as a product of complex numbers."""
    x = x.double() if norm is None else exact_norm(x, norm)
    half = turns.shape[-1]
    pairs = torch.complex(x[..., :half], x[..., half : 2 * half]) * turns[:, :, None]
    return torch.cat((pairs.real, pairs.imag, x[..., 2 * half :]), -1)


def check_attention(function, case, dtype, device):
    batch, tokens, heads, kv_heads, room, key_size, value_size, softcap, has_sinks, *more = case

    def random(*shape):
        return torch.randn(shape).to(device, dtype)

    joined = random(batch, tokens, heads + kv_heads, key_size + value_size)
    query, sinks = joined[:, :, :heads, :key_size], random(heads)
    keys, values = (random(batch, kv_heads, room, size) for size in (key_size, value_size))
    mask, end = torch.rand(batch, tokens, room, device=device) < 0.8, room * 7 // 8
    mask[..., :5] = mask[..., 20:100] = mask[..., end:] = mask[1:, :, :110] = False
    mask[..., 111] = True
    scale, new = 2 * key_size**-0.5, None
    exact_query, exact_keys, exact_values = query.double(), keys.double(), values.double()
    if more:
        (rotated, has_norms), slots = more, torch.arange(end - tokens, end, device=device)
        angles = 9 * torch.rand(batch, tokens, rotated // 2, device=device).double()
        tables = [f(angles).repeat(1, 1, 2).to(dtype) for f in (torch.cos, torch.sin)]
        turns = torch.complex(*(table[..., : rotated // 2].double() for table in tables))
        tables = tables if rotated else []
        norms = [Norm(random(key_size) / 4, 1.0, e) if has_norms else None for e in (0.1, 0.5)]
        new = NewTokens(
            *joined[:, :, heads:].split([key_size, value_size], -1), slots, *norms, *tables
        )
        exact_query = exact_heads(query, norms[0], turns).to(dtype).double()
        exact_keys[:, :, slots] = exact_heads(new.keys, norms[1], turns).transpose(1, 2)
        exact_keys = exact_keys.to(dtype).double()
        exact_values[:, :, slots] = new.values.transpose(1, 2).double()
        keys[:, :, slots] = values[:, :, slots] = torch.nan

    wide = [t.repeat_interleave(heads // kv_heads, 1) for t in (exact_keys, exact_values)]
    scores = torch.einsum("bthd,bhld->bthl", exact_query, wide[0]) * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    weights = scores.exp() * mask[:, :, None]
    total = weights.sum(-1) + has_sinks * sinks.double().exp()
    exact = torch.einsum("bthl,bhld->bthd", weights, wide[1]) / total[..., None]

    if function is not store_and_attend or query.is_cuda:  # It reads nothing outside the span.
        values[:, :, :5] = values[:, :, end:] = torch.nan
    operands = query, keys, values, mask, span_of(mask)
    first, second = (
        function(*operands, sinks if has_sinks else None, scale, softcap, new) for _ in range(2)
    )
    # A query or a key that rounds the other way costs about as much as the result's own rounding.
    assert_close(first, exact, dtype, roundings=2 if more else 1)
    assert_close(keys, exact_keys, dtype)
    assert torch.equal(first, second) and torch.equal(
        values[:, :, 5:end], exact_values[:, :, 5:end].to(dtype)
    )


def check_norm(function, case, dtype, device):
    tokens, size, has_residual, experts = case
    x, residual = (3 * torch.randn(2, tokens, 1, size)).to(device, dtype)
    norm = Norm(torch.randn(size, device=device), float(has_residual), 0.7)
    router = torch.randn(experts, size).to(device, dtype) if experts else None
    out, total, logits = function(x, residual if has_residual else None, norm, router)
    assert torch.equal(total, x + residual if has_residual else x)
    assert_close(out, exact_norm(total, norm), dtype)
    if experts:
        assert_close(logits, out[:, 0].double() @ router.double().T, dtype)


def check_choice(function, case, dtype, device):
    tokens, experts, count, renormalizes = case
    logits = torch.randint(-20, 3, (tokens, experts)).div(4).to(device, dtype)  # They tie often.
    weights, ids = function(logits, count, renormalizes, dtype)
    rows = logits.tolist()
    assert ids.tolist() == [sorted(range(experts), key=lambda i: -x[i])[:count] for x in rows]
    exact = logits.double().softmax(-1).gather(1, ids)
    assert_close(weights, exact / exact.sum(1, keepdim=True) if renormalizes else exact, dtype)


def check_delta_rule(function, case, device):
    batch, heads, key_size, value_size, has_own_decays = case

    def random(*shape):
        return torch.randn(batch, heads, *shape, device=device)

    state, value = random(key_size, value_size), random(value_size)
    query, key = (torch.nn.functional.normalize(random(key_size), dim=2) for _ in "qk")
    decay, beta = random(key_size if has_own_decays else 1, 1).sigmoid(), random(1).sigmoid()
    k, rate = key.double()[..., None], beta.double()[..., None]
    kept = torch.eye(key_size, device=device) - rate * k @ k.mT
    exact = kept @ (decay * state.double()) + rate * k @ value.double()[:, :, None]
    out = function(state, query, key, value, decay, beta)
    assert_close(state, exact, torch.float32)
    assert_close(out, (query.double()[:, :, None] @ exact)[:, :, 0], torch.float32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", ATTENTION + ONE_TOKEN)
def test_attention(device, case, dtype):
    check_attention(store_and_attend, case, dtype, device)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [9, 20, 40])
def test_attention_in_smaller_clusters(batch):
    case = (batch, 1, 28, 4, 512, 128, 128, 0.0, False, 128, True)
    check_attention(store_and_attend, case, torch.bfloat16, "cuda")


@pytest.mark.nvcc
@pytest.mark.parametrize("case", ONE_TOKEN)
def test_the_one_token_kernel_under_emulation(pretend, case):
    gpu = pretend(90, 8)
    check_attention(lambda *args: store_and_attend(*args), case, torch.bfloat16, "cpu")
    assert gpu.launches == ["attention-bf16-128"] * 2


@pytest.mark.nvcc
@pytest.mark.parametrize("spoiled", [None, "out", "keys"])
def test_the_one_token_kernel_is_checked_on_an_untested_gpu(pretend, monkeypatch, spoiled):
    def launch(query, keys, *others):
        out = own(query, keys, *others)
        if spoiled:
            (out if spoiled == "out" else keys)[0, 0, -1, :16] = 0
        return out

    device, own = pretend(90, 8).device, one_token_attention.launch
    monkeypatch.setattr(one_token_attention, "launch", launch)
    monkeypatch.setattr(first_use, "TESTED_ARCHS", set())
    with pytest.warns(nv.PerformanceWarning, match="first-use") if spoiled else nullcontext():
        passes = _passes_first_use.__wrapped__(torch.bfloat16, 128, device, gpu_of(device))
    assert passes == (not spoiled)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_every_one_token_kernel_passes_its_first_use_check(cuda, monkeypatch, dtype, size):
    monkeypatch.setattr(first_use, "TESTED_ARCHS", set())
    gpu = gpu_of(cuda)
    assert _passes_first_use.__wrapped__(dtype, size, cuda, gpu) == (gpu.arch >= 90)


@pytest.mark.parametrize("dtype", DTYPES)
def test_norms_and_routers(device, dtype):
    for case in NORMS:
        check_norm(normalize, case, dtype, device)
    for case in CHOICES:
        check_choice(top_k_of_softmax, case, dtype, device)


@pytest.mark.parametrize("case", DELTA_RULES)
def test_the_delta_rule(device, case):
    check_delta_rule(step, case, device)


def test_the_kernels_in_triton_s_interpreter():
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-m", __name__], cwd=ROOT, env=environment, check=True)


@pytest.fixture
def compiled(monkeypatch):
    """Gives a function that compiles what a launch would run, for a GPU that need not be here."""
    triton = pytest.importorskip("triton")

    def compile_only(module, name, gpu, *operands):
        target, kernels = triton.backends.compiler.GPUTarget("cuda", gpu.arch, 32), []
        driver = types.SimpleNamespace(
            get_current_device=lambda: gpu.arch,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
        copy = triton.jit(getattr(module, name).fn)  # A copy keeps its cache apart.

        class Compiling:
            def __init__(self, warmup):
                self.warmup = warmup

            def __getitem__(self, grid):
                return lambda *args, **more: kernels.append(self.warmup(*args, grid=grid, **more))

        with monkeypatch.context() as patch:
            patch.setattr(module, "_join_parts", Compiling(lambda *_, **__: None), raising=False)
            patch.setattr(triton.runtime.driver, "_active", driver)
            patch.setattr(module, name, Compiling(copy.warmup))
            module.launch(*operands, gpu)
        return kernels[0]

    return compile_only


def attention_operands(heads, key_size, value_size):
    query = torch.empty(1, 1, heads, key_size, dtype=torch.bfloat16)
    keys, values = (query.new_empty(1, 1, 64, size) for size in (key_size, value_size))
    mask = torch.ones(1, 1, 64, dtype=torch.bool)
    return query, keys, values, mask, span_of(mask), None, 1.0, 0.0


def test_large_heads_fit_in_a_small_gpu_s_shared_memory(compiled):
    from nvfp4_cutlass.kernels.decoding import attention

    gpu = named_gpu("sm_86")
    kernel = compiled(attention, "_attend_to_part", gpu, *attention_operands(128, 576, 512), None)
    assert 0 < kernel.metadata.shared <= gpu.shared_memory
    assert "griddepcontrol" not in kernel.asm["ptx"]


def test_a_kernel_that_starts_early_waits_before_it_reads(compiled):
    from nvfp4_cutlass.kernels.decoding import attention, delta_rule, norm, top_k

    x, state = torch.empty(1, 1, 1, 64, dtype=torch.bfloat16), torch.empty(1, 1, 64, 64)
    weights = Norm(x[0, 0, 0], 0.0, 1e-6)
    new = NewTokens(x, x, torch.zeros(1, dtype=torch.int64), weights, weights, x[0], x[0])
    for module, name, operands, guesses in (
        (attention, "_attend_to_part", (*attention_operands(4, 64, 64), new), 2),
        (norm, "_normalize", (x, x, weights, x.new_empty(8, 64)), 0),
        (top_k, "_choose", (x, 2, True, x.dtype), 0),
        (delta_rule, "_update_state", (state,) * 6, 0),
    ):
        kernel = compiled(module, name, named_gpu("sm_90"), *operands)
        before, wait, _ = kernel.asm["ptx"].partition("griddepcontrol.wait")
        assert wait and kernel.metadata.launch_pdl
        assert len(re.findall(r"\b(?:ld|st|atom)\.[\w.]*global", before)) == guesses


if __name__ == "__main__":
    from nvfp4_cutlass.kernels.decoding import attention, delta_rule, norm, top_k

    torch.manual_seed(0)
    for module, check, cases in (
        (attention, check_attention, ATTENTION),
        (norm, check_norm, NORMS),
        (top_k, check_choice, CHOICES),
    ):
        for case in cases:
            launch = lambda *args, m=module: m.launch(*args, named_gpu("sm_80", 4))  # noqa: E731
            check(launch, case, torch.float16, "cpu")
    for case in DELTA_RULES:
        check_delta_rule(lambda *args: delta_rule.launch(*args, named_gpu("sm_80")), case, "cpu")
