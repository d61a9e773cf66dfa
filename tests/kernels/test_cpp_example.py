"""Builds the CMake example as a user would, with no flag that the example does not show."""

import os
import shutil
import subprocess
import sys

import pytest

from nvfp4_cutlass.jit import toolchain
from tests.support.machine_code import disassemble
from tests.support.paths import ROOT

pytestmark = [pytest.mark.nvcc, pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    build, nvcc = tmp_path_factory.mktemp("cmake"), toolchain.find_nvcc()
    source = ROOT / "examples" / "cmake"
    # An nvcc from a wheel does not find its own runtime library.
    libraries = os.pathsep.join(map(str, nvcc.library_dirs()))
    env = os.environ | {"CUDACXX": str(nvcc.path), "LIBRARY_PATH": libraries}
    configure = ["-S", source, "-B", build, f"-DPython_EXECUTABLE={sys.executable}"]
    for arguments in (configure, ["--build", build]):
        subprocess.run(["cmake", *arguments], env=env, check=True)
    return build / "gemv"


def test_the_example_holds_the_kernel_for_its_own_architecture(program):
    code = disassemble(program)
    assert "sm_80" in code and "HMMA.16816.F32.BF16" in code


@pytest.mark.gpu
def test_the_example_gives_the_right_product(program):
    assert subprocess.check_output(program, text=True) == "All 256 outputs match.\n"
