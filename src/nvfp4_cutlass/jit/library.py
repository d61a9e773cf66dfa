"""Loads a built library and exposes its one entry point."""

import ctypes
import functools
from collections.abc import Callable

from ..errors import BuildError
from . import cache
from .build import ensure_built
from .spec import BuildSpec

# An entry point takes a packed argument struct, and returns an error message or None.
Entry = Callable[[bytes], bytes | None]


@functools.cache
def load(spec: BuildSpec) -> Entry:
    """Returns the entry point of a library, which is built first if the cache lacks it."""
    (path,) = ensure_built([spec])
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(
            f"cannot load {spec.label}: {error}. If it was built on a newer system, delete "
            f"{path.parent}. If {cache.root()} is mounted noexec, set NVFP4_CUTLASS_CACHE."
        ) from error
    entry = library.nvfp4_launch
    entry.argtypes, entry.restype = [ctypes.c_char_p], ctypes.c_char_p
    return entry
