"""tune: times the candidates for a shape on this GPU, and keeps the winner for later runs."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from ..dispatch import builds, first_use, selection, tables
from ..dispatch.explain import check_activations
from ..dispatch.tables import Winner
from ..errors import PerformanceWarning
from ..formats.codes import BLOCK
from ..formats.dtypes import DTYPES
from ..kernels import BACKENDS
from ..kernels.base.call import Call, Epilogue, Groups, Problem
from ..kernels.experts.sorting import layout_for
from ..kernels.fallback.reference import group_spans
from ..runtime.device import Gpu, gpu_of, required_gpu
from ..runtime.planner import forget_plans
from . import samples, timer
from .models import input_dtypes, problems_of

DEFAULT_M = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 4096)
# The rules' choice stays unless another is faster by more than the timer's noise.
_WORTH_CHANGING = 0.98
_MOST_BYTES = 4 << 30  # of copies of the weights
_TOP_K = (1, 2, 4, 8)  # an expert layer does not know its own


@dataclass(frozen=True)
class Tuned:
    """The winner for one problem, with its time and that of the rules' choice in microseconds."""

    m: int
    n: int
    k: int
    activations: str
    backend: str
    config: str
    microseconds: float
    untuned_microseconds: float
    groups: int = 0  # the experts, if any; m then counts (token, slot) pairs


def tune(
    target: torch.nn.Module | Iterable[tuple[int, ...]],
    *,
    m: int | Iterable[int] = DEFAULT_M,
    activations: str | None = None,
) -> list[Tuned]:
    """Times every candidate, rejects wrong ones, and stores the winners for this GPU model.

    Args:
        target: a model with NVFP4 layers, or a list of (N, K), and of (E, N, K) for groups.
        m: the numbers of tokens to tune for. Each also serves those down to just over its half.
            Groups are tuned for 1, 2, 4 and 8 rows to a token.
        activations: "nvfp4", "fp16", "bf16", or "16bit" for a model's own type, else bf16. By
            default, what each layer of a model takes, or for a list, both "nvfp4" and "bf16".
    """
    from tqdm.auto import tqdm

    problems = _problems(target, [m] if isinstance(m, int) else list(m), activations)
    device = required_gpu()
    gpu = gpu_of(device)
    assert gpu is not None
    builds.prebuild(builds.specs_for(gpu, problems))
    results = []
    with torch.no_grad(), torch.random.fork_rng([device]):
        for problem in tqdm(problems, desc="nvfp4_cutlass: tuning", unit="shape"):
            times = time_candidates(problem, _contenders(problem, gpu, device), device)
            default, best = next(iter(times)), min(times, key=times.__getitem__)
            winner = best if times[best] < _WORTH_CHANGING * times[default] else default
            tables.store(problem, winner, gpu)
            forget_plans()
            shape = (problem.m, problem.n, problem.k, problem.activations)
            results.append(Tuned(*shape, *winner, times[winner], times[default], problem.groups))
    return results


def _problems(
    target: torch.nn.Module | Iterable[tuple[int, ...]], ms: Sequence[int], activations: str | None
) -> list[Problem]:
    if not ms or not all(isinstance(m, int) and m > 0 for m in ms):
        raise ValueError(f"m must be one or more positive whole numbers, got {ms!r}")
    if activations is not None:
        check_activations(activations)
    kinds = [activations] if activations else []
    if isinstance(target, torch.nn.Module):
        if activations == "16bit":
            kinds = [kind for kind in ("bf16", "fp16") if DTYPES[kind] in input_dtypes(target)]
        layers = [
            (p.groups, p.weight_rows, p.k, kind)
            for p in problems_of(target)
            for kind in kinds or [p.activations]
        ]
    else:
        kinds = ["bf16"] if activations == "16bit" else kinds or ["nvfp4", "bf16"]
        layers = [(*_checked_shape(shape), kind) for shape in target for kind in kinds]
    if not layers:
        raise ValueError("target must hold at least one (N, K), got none")
    return [
        Problem(m, n, k, 1, kind, DTYPES.get(kind, torch.bfloat16)).in_groups(groups)
        for groups, n, k, kind in dict.fromkeys(layers)
        for m in sorted({m * each for m in ms for each in (_TOP_K if groups else [1])})
    ]


def _checked_shape(shape: object) -> tuple[int, int, int]:
    match shape:
        case [int(n), int(k)] if min(n, k) > 0 and k % BLOCK == 0:
            return 0, n, k
        case [int(groups), int(n), int(k)] if min(groups, n, k) > 0 and k % BLOCK == 0:
            return groups, n, k
    raise ValueError(
        f"target must hold pairs (N, K), or (E, N, K), with K a multiple of 16, got {shape!r}"
    )


def _contenders(problem: Problem, gpu: Gpu, device: torch.device) -> Iterable[Winner]:
    """In the rules' order, beginning with their choice."""
    preferred = selection.preferred_backends(problem, gpu)
    backends = [
        b for b in dict.fromkeys([*preferred, *BACKENDS.values()]) if not b.refusal(problem, gpu)
    ]
    for backend in backends:
        ranked = selection.ranked_configs(backend, problem, gpu)
        chosen = ranked[:1] if backend is backends[0] else []
        for config in dict.fromkeys([*chosen, *backend.worth_timing(ranked, problem, gpu)]):
            choice = selection.Choice(backend.name, config.name)
            if selection.can_be_built(choice, problem, device) and not first_use.fault(
                backend.name, config.name, problem, device
            ):
                yield backend.name, config.name


def time_candidates(
    problem: Problem, candidates: Iterable[Winner], device: torch.device
) -> dict[Winner, float]:
    """The microseconds of each candidate that gives the right result."""
    gpu = gpu_of(device)
    assert gpu is not None
    a = samples.random_operand(problem.activations, (problem.m, problem.k), "linear", device)
    if problem.groups:
        layout = layout_for(gpu, problem.activations)
    else:  # NVFP4Linear keeps blocked scales on Blackwell
        layout = "blocked" if gpu.arch >= 100 else "linear"
    b = samples.random_nvfp4((problem.groups or 1, problem.n, problem.k), layout, device)
    out = torch.empty(1, problem.m, problem.n, dtype=problem.out_dtype, device=device)
    groups, spans = None, [(0, slice(None))]
    if problem.groups:
        ends = samples.random_ends(problem.m, problem.groups, device)
        # Two groups are checked, since all of them in float64 could fill the GPU.
        groups, spans = Groups(ends), list(group_spans(ends, problem.m))
    read_bytes = timer.weight_bytes(problem) * len(spans) // b.shape[0]
    checks = [
        (rows, samples.Expected(a[rows], b[group])) for group, rows in spans[:1] + spans[1:][-1:]
    ]
    copies = min(timer.copies_for(read_bytes), max(2, _MOST_BYTES // timer.weight_bytes(problem)))
    calls = [
        Call(samples.as_matrix(a), samples.as_matrix(b.clone()), out, Epilogue(), 1.0, groups)
        for _ in range(copies)
    ]

    def call(run: Callable[[Call], object], copy: int) -> None:
        run(calls[copy])

    right = {}
    for candidate in candidates:
        backend = BACKENDS[candidate[0]]
        run = backend.bind(calls[0], backend.configs[candidate[1]])
        out.fill_(torch.nan)
        call(run, 0)
        if wrong := sum(expected.count_wrong(out[0, rows]) for rows, expected in checks):
            message = f"rejected {' '.join(candidate)}: {wrong} elements were wrong for {problem}"
            warnings.warn(message, PerformanceWarning, stacklevel=3)
        else:
            right[candidate] = functools.partial(call, run)
    if not right:
        raise RuntimeError(f"no kernel can run {problem} here; see `nvfp4-cutlass doctor`")
    return timer.time_calls(right, len(calls), rounds=3)
