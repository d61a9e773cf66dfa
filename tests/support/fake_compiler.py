"""A stand-in for nvcc, and ways to use the JIT from other processes."""

import os
import shutil
import subprocess
import sys

import pytest

from nvfp4_cutlass.jit import toolchain

# An empty module stands in for the package, which saves the seconds that importing torch takes.
IMPORTS = f"""import sys
package = sys.modules["nvfp4_cutlass"] = type(sys)("nvfp4_cutlass")
package.__path__ = [{str(toolchain.PACKAGE)!r}]
from nvfp4_cutlass import jit
"""


def fake_nvcc(folder, monkeypatch, body="cp out/kernel.cu out/kernel.so", version="13.0.1"):
    """Installs a shell script as nvcc. By default the library is a copy of the source."""
    script = folder / f"toolkit {version}" / "bin" / "nvcc"
    script.parent.mkdir(parents=True, exist_ok=True)
    script.write_text(
        f'#!/bin/sh\ncase "$1" in --version) echo V{version};; --dryrun) ;; *) {body};; esac\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(script.parents[1]))


def hide_nvcc(monkeypatch):
    monkeypatch.setattr(toolchain, "_probe_nvcc", lambda path: None)


def start_python(code, launcher=()):
    command = [*launcher, sys.executable, "-c", IMPORTS + code]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)


def stderr_of(code, launcher):
    """Runs the code through the launcher, and skips the test if the launcher cannot work here."""
    if launcher and (not shutil.which(launcher[0]) or subprocess.call([*launcher, "true"])):
        pytest.skip(f"needs {launcher[0]}")
    return start_python(code, launcher).communicate(timeout=300)[1]


def stderr_as_a_user(code):
    """Runs the code in a process that file modes bind, even under root."""
    launcher = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    return stderr_of(code, launcher if os.geteuid() == 0 else [])
