"""Builds what the emulators start from, and caches what they make of it."""

import functools
import hashlib
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import filelock

from nvfp4_cutlass import BuildError
from nvfp4_cutlass.jit import BuildSpec, cache, ensure_built, toolchain

SOURCES = Path(__file__).parent
OLDEST_NVCC = (12, 9)


class ObjectSpec(BuildSpec):
    """A library's own build, stopped before the link and with its PTX beside its machine code.

    The tests of machine code read the same file, so each kernel is compiled only once.
    """

    @property
    def flags(self):
        virtual = "compute_" + self.target.partition("_")[2]
        return (*super().flags, "-c", f"-gencode=arch={virtual},code={virtual}", "--no-compress")


def object_spec(spec):
    return ObjectSpec(**vars(spec))


def host_object_and_ptx(spec):
    (path,) = ensure_built([object_spec(spec)])
    return path.read_bytes(), re.search(rb"\.version \d[^\0]*", path.read_bytes())[0].decode()


def nvcc():
    return toolchain.find_nvcc(OLDEST_NVCC)


@functools.cache
def why_unavailable():
    """Returns why the emulators cannot be built on this machine, or None if they can."""
    try:
        nvcc()
    except BuildError:
        return "needs nvcc 12.9 or later"
    return None if shutil.which("g++") and shutil.which("objcopy") else "needs g++ and binutils"


@functools.cache
def headers():
    """Returns the text of all the emulator's headers, on which any of its sources may depend."""
    return "".join(path.read_text() for path in sorted(SOURCES.rglob("*.h")))


def built(name, inputs, *commands, depends_on=""):
    """Returns the file `name` that `commands` write, from the cache if it is there.

    `inputs` maps the names of files to their contents. The commands run in a folder that holds
    those files.
    """
    identity = repr((inputs, commands, depends_on, nvcc().version)).encode()
    folder = cache.writable_root() / "emulator"
    cache.make_folder(folder)
    path = folder / f"{hashlib.sha256(identity).hexdigest()[:16]}-{name}"
    with filelock.FileLock(f"{path}.lock"):
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=folder) as work:
                _run_in(Path(work), inputs, commands)
                Path(work, name).rename(path)
    return path


def _run_in(work, inputs, commands):
    # nvcc mishandles spaces and commas in paths, so it sees only these links.
    (work / "emulator").symlink_to(SOURCES)
    (work / "lib").symlink_to(nvcc().library_dirs()[0])
    for name, content in inputs.items():
        (work / name).write_bytes(content.encode() if isinstance(content, str) else content)
    for program, *arguments in commands:
        command = [nvcc().path if program == "nvcc" else program, *arguments]
        done = subprocess.run(command, cwd=work, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{program} {' '.join(arguments)} failed:\n{done.stderr[:4000]}")


def compiled(source, suffix, *flags, depends_on=""):
    """Returns the contents of the file that nvcc makes of one of the emulator's own sources."""
    name = source.stem + suffix
    command = ["nvcc", "-std=c++17", "-O3", "-Iemulator", *flags, source.name, "-o", name]
    inputs = {source.name: source.read_text()}
    return built(name, inputs, command, depends_on=headers() + depends_on).read_bytes()
