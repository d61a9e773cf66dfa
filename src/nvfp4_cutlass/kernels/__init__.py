"""The backends: for each, what it supports, its configurations and its launch."""

from .backend import Backend
from .gemv import Gemv
from .reference import Reference
from .sm90 import Sm90
from .small_batch import SmallBatch

BACKENDS: dict[str, Backend] = {
    backend.name: backend for backend in (Gemv(), SmallBatch(), Sm90(), Reference())
}


def backend_named(name: str) -> Backend:
    if not isinstance(name, str) or name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}; got {name!r}")
    return BACKENDS[name]
