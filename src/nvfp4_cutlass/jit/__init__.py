"""Compiles CUDA sources into cached shared libraries. Knows nothing of GEMM or torch."""

from .build import ensure_built
from .library import Entry, load
from .spec import BuildSpec

__all__ = ["BuildSpec", "Entry", "ensure_built", "load"]
