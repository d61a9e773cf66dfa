"""Compiles CUDA sources into cached shared libraries. It knows nothing of GEMM or torch.

`build` makes a `job` of each `spec` that the `cache` lacks, and `runner` gives the jobs to ninja.
For each job ninja starts a `rule`, which locks the key, keeps within the `limits` and runs nvcc.
"""

from .build import ensure_built
from .library import Entry, load
from .spec import BuildSpec

__all__ = ["BuildSpec", "Entry", "ensure_built", "load"]
