"""The backends, a module for each: what it can do, its Config, its cost and its steps."""

from typing import Any

from .backend import Backend
from .dense import DENSE
from .gemv import GEMV
from .reference import REFERENCE
from .scaled_mm import SCALED_MM
from .sm90 import SM90
from .sm90_grouped import SM90_GROUPED
from .sm100 import SM100
from .sm100_grouped import SM100_GROUPED
from .sm120 import SM120
from .sm120_grouped import SM120_GROUPED
from .small_batch import SMALL_BATCH
from .triton import TRITON

BACKENDS: dict[str, Backend[Any]] = {
    backend.name: backend
    for backend in (
        GEMV,
        SMALL_BATCH,
        SM90,
        SM90_GROUPED,
        SM100,
        SM100_GROUPED,
        SM120,
        SM120_GROUPED,
        DENSE,
        SCALED_MM,
        TRITON,
        REFERENCE,
    )
}


def backend_named(name: str) -> Backend[Any]:
    if not isinstance(name, str) or name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}; got {name!r}")
    return BACKENDS[name]
