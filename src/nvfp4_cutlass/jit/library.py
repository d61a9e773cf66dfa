"""Loads a built library and exposes its one entry point."""

import ctypes
import functools
from collections.abc import Callable

from ..errors import BuildError
from . import cache
from .build import ensure_built
from .spec import BuildSpec


@functools.cache
def load(spec: BuildSpec, args_size: int) -> Callable[[bytes], None]:
    """A function that launches with a packed argument struct, and raises if that fails."""
    (path,) = ensure_built([spec])
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(
            f"cannot load {spec.label}: {error}. If it was built on a newer system, delete "
            f"{path.parent}. If {cache.root()} is mounted noexec, set NVFP4_CUTLASS_CACHE."
        ) from error
    library.nvfp4_args_size.restype = ctypes.c_size_t
    if library.nvfp4_args_size() != args_size:
        raise BuildError(
            f"{spec.label} takes {library.nvfp4_args_size()} bytes of arguments, but Python packs "
            f"{args_size}: the package's C++ and Python parts differ. Reinstall it."
        )
    entry = library.nvfp4_launch
    entry.argtypes, entry.restype = [ctypes.c_char_p], ctypes.c_char_p

    def launch(args: bytes) -> None:
        if failure := entry(args):
            raise RuntimeError(f"{spec.label} failed to launch: {failure.decode()}")

    return launch
