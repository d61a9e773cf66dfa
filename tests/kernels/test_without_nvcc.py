"""The backends that need no nvcc, as far as a CPU can check them, and the fall back to them."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from nvfp4_cutlass.cli import main
from nvfp4_cutlass.formats.matrix import Matrix
from nvfp4_cutlass.jit import cache
from nvfp4_cutlass.kernels import BACKENDS
from nvfp4_cutlass.kernels.base.call import Call, Epilogue
from nvfp4_cutlass.kernels.elementwise import finish_sums
from nvfp4_cutlass.kernels.fallback.triton import kernel_arguments, warps_for
from tests.support.oracle import assert_product, poisoned, random_operand
from tests.support.paths import ROOT

DOT_SCALED = BACKENDS["triton"].configs["dot_scaled_128x128"]


def as_matrix(given):
    if isinstance(given, torch.Tensor):
        return Matrix.of_floats(given)
    return Matrix(
        "nvfp4", given.data, given.scales.view(torch.uint8), given.layout, given.global_scale
    )


def ragged_call(activations, layout, m=19, n=144, k=160):
    """A Call on the CPU with every option, and a function that checks its output."""
    a = random_operand(activations, (2, m, k), "cpu", layout, torch.rand(2, m))
    b = random_operand("nvfp4", (2, n, k), "cpu", layout, torch.rand(2, n))
    bias, out = torch.randn(2, n), poisoned((2, m, n), torch.float32, "cpu")
    epilogue = Epilogue(bias, torch.full((1, 1), 0.25))
    call = Call(as_matrix(a.given), as_matrix(b.given), out, epilogue, 2.0)
    return call, lambda: assert_product(out, a.values, b.values, 0.5, bias[:, None])


def compile_triton(config, activations, arch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from nvfp4_cutlass.kernels.fallback.triton_kernel import gemm_kernel

    values = kernel_arguments(ragged_call(activations, "blocked")[0], config)
    signature, constants = {}, {}
    for parameter, value in zip(gemm_kernel.params, values, strict=True):
        fixed = parameter.is_constexpr or value is None
        signature[parameter.name] = "constexpr" if fixed else mangle_type(value)
        if fixed:
            constants[parameter.name] = value
    source = triton.compiler.ASTSource(gemm_kernel, signature, constants)
    options = {"num_warps": warps_for(config)}
    return triton.compile(source, GPUTarget("cuda", arch, 32), options).asm["ptx"]


def test_triton_compiles_to_a_block_scaled_mma_for_sm100():
    assert "kind::mxf4nvf4.block_scale" in compile_triton(DOT_SCALED, "nvfp4", 100)


@pytest.mark.parametrize("arch", [80, 90])
def test_triton_decoding_compiles_to_an_mma(activations, arch):
    assert "mma" in compile_triton(BACKENDS["triton"].configs["decode_32x16"], activations, arch)


def interpret_triton():
    import triton.language as tl

    def with_constant_k(call, config):  # the interpreter cannot loop to a run-time bound
        values = kernel_arguments(call, config)
        return (*values[:-5], tl.constexpr(values[-5]), *values[-4:])

    sys.modules["nvfp4_cutlass.kernels.fallback.triton"].kernel_arguments = with_constant_k
    triton = BACKENDS["triton"]
    for name in ("decode_32x16", "decode_64x128"):
        for activations, layout in (("nvfp4", "linear"), ("nvfp4", "blocked"), ("fp16", "blocked")):
            call, check = ragged_call(activations, layout)
            triton.bind(call, triton.configs[name])(call)
            check()


def test_triton_in_its_interpreter():
    pytest.importorskip("triton")
    subprocess.run(
        [sys.executable, "-c", f"import {__name__}; {__name__}.interpret_triton()"],
        cwd=ROOT,
        env={**os.environ, "TRITON_INTERPRET": "1"},
        check=True,
    )


def test_scaled_mm_works_in_pieces(pretend, monkeypatch, layout):
    gpu, backend = pretend(100), BACKENDS["scaled_mm"]
    monkeypatch.setattr(finish_sums, "SCRATCH_BYTES", 128 * 160 * 4)
    call, check = ragged_call("nvfp4", layout, m=300)
    backend.bind(call, backend.configs["cublaslt"])(call)
    check()
    assert gpu.launches.count("cublaslt") == 6


NO_COMPILER = """
import warnings, torch, nvfp4_cutlass as nv
from nvfp4_cutlass.jit import toolchain
toolchain._probe_nvcc = lambda path: None
def check_products():
    x = torch.full((300, 256), 6.0, dtype=torch.float16, device="cuda")
    weights = nv.quantize(x[:128], 1.0, layout="blocked")
    for a in (x[:1], x, nv.quantize(x, 1.0)):
        assert (nv.gemm(a, weights) == 36 * 256).all()
"""
WITH_ONE_WARNING = """
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    check_products()
(warning,) = [w for w in caught if w.category is nv.PerformanceWarning]
assert "nvcc extra" in str(warning.message)
"""
WITH_NO_WARNING = """
warnings.simplefilter("error", nv.PerformanceWarning)
nv.warmup()
check_products()
"""


@pytest.mark.gpu
def test_no_compiler_gives_right_results_and_one_warning(tmp_path):
    environment = {**os.environ, "NVFP4_CUTLASS_CACHE": str(tmp_path)}
    subprocess.run(
        [sys.executable, "-c", NO_COMPILER + WITH_ONE_WARNING], env=environment, check=True
    )


@pytest.mark.gpu
def test_a_copy_of_a_built_cache_needs_no_compiler_and_no_fallback(cuda, tmp_path):
    assert main(["build"]) == 0
    copy = shutil.copytree(cache.root(), tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    environment = {**os.environ, "NVFP4_CUTLASS_CACHE": str(copy), "PATH": ""}
    subprocess.run(
        [sys.executable, "-c", NO_COMPILER + WITH_NO_WARNING], env=environment, check=True
    )
