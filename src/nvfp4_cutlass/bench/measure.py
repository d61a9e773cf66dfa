"""Checks each case's result, then times it beside the peers."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ..formats.codes import BYTES_PER_VALUE
from ..formats.dtypes import DTYPES
from ..formats.tensor import NVFP4Tensor
from ..kernels.call import Problem
from ..kernels.scaled_mm import SCALED_MM
from ..ops.gemm import gemm, gemv
from ..runtime.device import gpu_of
from ..tuning import samples, selection, timer
from . import peers

_PEER_TOLERANCE = 0.02  # only to show that a peer was given the same problem


class WrongResultError(RuntimeError):
    pass


@dataclass(frozen=True)
class Settings:
    layout: str = "linear"
    backend: str = "auto"
    config: str | None = None
    humming: bool = True


@dataclass(frozen=True)
class Measurement:
    problem: Problem
    backend: str
    config: str
    microseconds: dict[str, float]  # "ours", "read_only", "cublas", and any other peers'

    @property
    def gigabytes_per_second(self) -> float:
        return moved_bytes(self.problem) / self.microseconds["ours"] / 1e3

    @property
    def teraflops(self) -> float:
        p = self.problem
        return 2 * p.batch * p.m * p.n * p.k / self.microseconds["ours"] / 1e6


def moved_bytes(problem: Problem) -> int:
    """Each input read once, and a 16-bit output written once."""
    per_value = BYTES_PER_VALUE if problem.activations == "nvfp4" else 2
    tokens = problem.batch * problem.m * (problem.k * per_value + problem.n * 2)
    return timer.weight_bytes(problem) + int(tokens)


def measure(
    problems: Sequence[Problem], settings: Settings, device: torch.device
) -> Iterator[Measurement]:
    for _, group in itertools.groupby(problems, lambda p: (p.n, p.k, p.batch, p.activations)):
        yield from _measure_layer(list(group), settings, device)


def _measure_layer(
    problems: list[Problem], settings: Settings, device: torch.device
) -> Iterator[Measurement]:
    """Problems that differ only in M share their weights."""
    first = problems[0]
    lead = (first.batch,) if first.batch > 1 else ()
    dtype = DTYPES.get(first.activations, torch.bfloat16)
    size = timer.weight_bytes(first)
    copies = timer.copies_for(size)
    original = samples.random_nvfp4((*lead, first.n, first.k), settings.layout, device)
    weights = [original.clone() for _ in range(copies)]
    read_only = peers.read_only(size, copies, device)
    libraries: list[peers.Cublas | peers.Humming] = [peers.Cublas(original, copies, dtype)]
    if settings.humming and not lead and peers.Humming.is_installed():
        try:
            libraries.append(peers.Humming(original, copies, dtype, [p.m for p in problems]))
        except Exception as error:  # it refuses some shapes, with assertions among other things
            print(f"Humming cannot run {first.n}x{first.k}: {error!r}", file=sys.stderr)
    has_scaled_mm = not lead and SCALED_MM.refusal(first, gpu_of(device)) is None
    scaled_mm = peers.ScaledMm(original, copies) if has_scaled_mm else None

    for problem in problems:
        a = samples.random_operand(
            problem.activations, (*lead, problem.m, problem.k), settings.layout, device
        )
        x = a.dequantize(dtype) if isinstance(a, NVFP4Tensor) else a
        contenders = {"ours": _ours(a, weights, settings)}
        for library in libraries:
            contenders.update(library.contenders(x))
        if scaled_mm and isinstance(a, NVFP4Tensor):
            contenders.update(scaled_mm.contenders(a))
        _check(problem, contenders, samples.Expected(a, original))
        contenders["read_only"] = read_only
        choice = selection.usable(problem, device, settings.backend, settings.config)
        yield Measurement(
            problem, choice.backend, choice.config, timer.time_calls(contenders, copies)
        )


def _ours(
    a: NVFP4Tensor | torch.Tensor, weights: list[NVFP4Tensor], settings: Settings
) -> peers.Contender:
    backend, config = settings.backend, settings.config
    if a.shape[-2] > 1 or settings.layout == "blocked":
        return lambda copy: gemm(a, weights[copy], backend=backend, config=config)
    vector = (
        NVFP4Tensor(a.data[..., 0, :], a.scales[..., 0, :], a.global_scale)
        if isinstance(a, NVFP4Tensor)
        else a[..., 0, :]
    )
    return lambda copy: gemv(weights[copy], vector, backend=backend, config=config)


def _check(
    problem: Problem, contenders: dict[str, peers.Contender], expected: samples.Expected
) -> None:
    for name, contender in contenders.items():
        result = contender(0)
        if name == "ours":
            if wrong := expected.count_wrong(result):
                raise WrongResultError(f"{wrong} elements of {problem} are wrong")
        elif not (result - expected.exact).norm() < _PEER_TOLERANCE * expected.exact.norm():
            raise WrongResultError(f"{name} gave a wrong result for {problem}")
