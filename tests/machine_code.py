"""Reads what the compiler made of a kernel."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

from nvfp4_cutlass.jit import cache


def disassemble(library):
    wheels = Path(sysconfig.get_path("platlib"), "nvidia").glob("cu*/bin")
    path = os.pathsep.join([*map(str, wheels), os.environ["PATH"]])
    program = shutil.which("cuobjdump", path=path)
    assert program, "cuobjdump is missing: install the test extra"
    return subprocess.run(
        [program, "--dump-sass", library],
        env={**os.environ, "PATH": path},
        capture_output=True,
        text=True,
        check=True,
    ).stdout


def build_log(library):
    return library.with_name(cache.LOG).read_text()


def spilled_bytes(library):
    return max(map(int, re.findall(r"(\d+) bytes spill stores", build_log(library))))
