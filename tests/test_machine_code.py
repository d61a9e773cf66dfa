"""Our own kernels compile for every architecture, to the instructions that they should.

By default one configuration of each backend is compiled; --all-kernels compiles them all.
"""

import pytest
import torch
from machine_code import build_log, disassemble, spilled_bytes

from nvfp4_cutlass import jit
from nvfp4_cutlass.gpu import named_gpu
from nvfp4_cutlass.kernels import BACKENDS
from nvfp4_cutlass.kernels.call import GPU_ACTIVATIONS, Problem
from nvfp4_cutlass.tuning import selection

pytestmark = pytest.mark.nvcc


@pytest.fixture
def libraries(request):
    def build(backend, arch, activations=GPU_ACTIVATIONS, out_dtypes=(torch.bfloat16,)):
        gpu = named_gpu(arch)
        specs = {
            BACKENDS[backend].kernels(config, problem, gpu)[0].spec(gpu.target): None
            for problem in (Problem(1, 128, 2048, 1, a, o) for a in activations for o in out_dtypes)
            for _, config in selection.candidates(problem, gpu, [backend])
            if config.tokens
        }
        assert specs
        return jit.ensure_built([*specs][: None if request.config.getoption("all_kernels") else 1])

    return build


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"])
@pytest.mark.parametrize("backend", ["gemv", "small_batch"])
def test_register_kernels(libraries, backend, arch):
    for library in libraries(backend, arch):
        code = disassemble(library)
        assert spilled_bytes(library) == 0
        name, blackwell = library.parents[1].name, named_gpu(arch).arch >= 100
        in_integers = name.startswith("gemv-nvfp4") and not blackwell
        assert ("IDP.4A" if in_integers else "HMMA.16816") in code
        # Loads that do not see a predecessor's writes, and the wait that makes an early start safe.
        assert ".CONSTANT" not in code
        assert ("ACQBULK" in code) == (named_gpu(arch).arch >= 90)
        converts = blackwell and "bf16" not in name
        assert ("F2FP.F16.E2M1" in code) == converts


def test_sm90(libraries):
    for library in libraries("sm90", "sm_90"):
        code = disassemble(library)
        assert "HGMMA" in code and "UTMALDG" in code and ".CONSTANT" not in code
        assert "serialized" not in build_log(library)


def test_dense_on_hopper(libraries):
    for library in libraries("dense", "sm_90", ["fp16", "bf16"]):
        assert spilled_bytes(library) == 0
        assert "HGMMA" in disassemble(library)
