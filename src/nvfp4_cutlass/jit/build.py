"""Builds whatever the cache lacks."""

from collections.abc import Sequence
from pathlib import Path

from ..errors import BuildError, NoCompilerError
from . import cache, schedule, toolchain
from .job import Job
from .spec import BuildSpec


def ensure_built(specs: Sequence[BuildSpec]) -> list[Path]:
    """The library of each spec. Those that are missing are built in parallel."""
    found = {spec: cache.find(spec) for spec in specs}
    if missing := [spec for spec, library in found.items() if library is None]:
        found.update(_build(missing))
    return [library for spec in specs if (library := found[spec])]


def _build(specs: Sequence[BuildSpec]) -> dict[BuildSpec, Path]:
    compilers = {spec: _compiler_for(spec) for spec in specs}  # fail before anything is written
    library_dirs = {nvcc: nvcc.library_dirs() for nvcc in set(compilers.values())}
    jobs = [Job(spec, nvcc, library_dirs[nvcc]) for spec, nvcc in compilers.items()]
    try:
        outcomes = schedule.run(jobs)
        return {spec: _library_or_raise(outcomes[spec]) for spec in specs}
    except OSError as error:
        raise BuildError(
            f"cannot write to the kernel cache {cache.root()}: {error}. {cache.REMEDY}"
        ) from error


def _library_or_raise(outcome: schedule.Outcome) -> Path:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _compiler_for(spec: BuildSpec) -> toolchain.Nvcc:
    try:
        return toolchain.find_nvcc(spec.oldest_nvcc)
    except BuildError as error:
        if refusal := cache.why_refused(spec):
            raise NoCompilerError(
                f"{spec.label} was not loaded from the cache: {refusal.cause}. {refusal.remedy} "
                "There is no suitable nvcc to build it again."
            ) from None
        raise NoCompilerError(f"{spec.label} is not in the cache {cache.root()}: {error}") from None
