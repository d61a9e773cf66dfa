"""tune: times the candidates for a shape on this GPU, and keeps the winner for later runs."""

import functools
import itertools
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from . import dispatch, planning
from .errors import PerformanceWarning
from .functional import gemm
from .gpu import Gpu, gpu_of, required_gpu
from .kernels.call import ACTIVATION_DTYPES, GPU_ACTIVATIONS, Problem
from .tuning import first_use, rules, samples, selection, tables, timer
from .tuning.tables import Winner

DEFAULT_M = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 4096)
# The rules' choice stays unless another is faster by more than the timer's noise.
_WORTH_CHANGING = 0.98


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


def tune(
    target: torch.nn.Module | Iterable[tuple[int, int]],
    *,
    m: int | Iterable[int] = DEFAULT_M,
    activations: str | None = None,
) -> list[Tuned]:
    """Times every candidate, rejects wrong ones, and stores the winners for this GPU model.

    Args:
        target: a model with NVFP4 layers, or a list of (N, K).
        m: the numbers of tokens to tune for. Each also serves those down to just over its half.
        activations: "nvfp4", "fp16" or "bf16". By default, what each layer of a model takes, or
            for a list, both "nvfp4" and "bf16".
    """
    from tqdm.auto import tqdm

    problems = _problems(target, [m] if isinstance(m, int) else list(m), activations)
    device = required_gpu()
    gpu = gpu_of(device)
    assert gpu is not None
    planning.prebuild(planning.specs_for(gpu, problems))
    results = []
    with torch.no_grad(), torch.random.fork_rng([device]):
        for problem in tqdm(problems, desc="nvfp4_cutlass: tuning", unit="shape"):
            times = time_candidates(problem, _contenders(problem, gpu, device), device)
            default, best = next(iter(times)), min(times, key=times.__getitem__)
            winner = best if times[best] < _WORTH_CHANGING * times[default] else default
            tables.store(problem, winner, gpu)
            dispatch.forget_plans()
            shape = (problem.m, problem.n, problem.k, problem.activations)
            results.append(Tuned(*shape, *winner, times[winner], times[default]))
    return results


def _problems(
    target: torch.nn.Module | Iterable[tuple[int, int]], ms: Sequence[int], activations: str | None
) -> list[Problem]:
    if not ms or not all(isinstance(m, int) and m > 0 for m in ms):
        raise ValueError(f"m must be one or more positive whole numbers, got {ms!r}")
    if activations is not None and activations not in GPU_ACTIVATIONS:
        raise ValueError(f"activations must be 'nvfp4', 'fp16' or 'bf16', got {activations!r}")
    if isinstance(target, torch.nn.Module):
        layers = [(p.n, p.k, activations or p.activations) for p in planning.layers_of(target)]
    else:
        kinds = [activations] if activations else ["nvfp4", "bf16"]
        layers = [(*_checked_shape(shape), kind) for shape in target for kind in kinds]
    if not layers:
        raise ValueError("target must hold at least one (N, K), got none")
    return [
        Problem(m, n, k, 1, kind, ACTIVATION_DTYPES.get(kind, torch.bfloat16))
        for (n, k, kind), m in itertools.product(dict.fromkeys(layers), sorted(set(ms)))
    ]


def _checked_shape(shape: object) -> tuple[int, int]:
    match shape:
        case [int(n), int(k)] if n > 0 and k > 0 and k % 16 == 0:
            return n, k
    raise ValueError(f"target must hold pairs (N, K) with K a multiple of 16, got {shape!r}")


def _contenders(problem: Problem, gpu: Gpu, device: torch.device) -> Iterable[Winner]:
    """In the rules' order, beginning with their choice."""
    backends = dict.fromkeys([*rules.preferred_backends(problem, gpu), "small_batch", "sm90"])
    for name in backends:
        if name == "reference" or not any(selection.candidates(problem, gpu, [name])):
            continue
        plausible = rules.plausible_configs(name, problem, gpu)
        for rank, config in enumerate(rules.ranked_configs(name, problem, gpu)):
            choice = selection.Choice(name, config.name)
            if (
                (config in plausible or (rank == 0 and name == next(iter(backends))))
                and selection.can_be_built(choice, problem, device)
                and not first_use.fault(name, config.name, problem, device)
            ):
                yield name, config.name


def time_candidates(
    problem: Problem, candidates: Iterable[Winner], device: torch.device
) -> dict[Winner, float]:
    """The microseconds of each candidate that gives the right result."""
    gpu = gpu_of(device)
    assert gpu is not None
    a = samples.random_operand(problem.activations, (problem.m, problem.k), "linear", device)
    # NVFP4Linear keeps blocked scales on Blackwell.
    layout = "blocked" if gpu.arch >= 100 else "linear"
    b = samples.random_nvfp4((problem.n, problem.k), layout, device)
    expected = samples.Expected(a, b)
    weights = [samples.clone(b) for _ in range(timer.copies_for(timer.weight_bytes(problem)))]
    out = torch.empty(problem.m, problem.n, dtype=problem.out_dtype, device=device)

    def call(candidate: Winner, copy: int) -> torch.Tensor:
        return gemm(a, weights[copy], out=out, backend=candidate[0], config=candidate[1])

    right = {}
    for candidate in candidates:
        out.fill_(torch.nan)
        if wrong := expected.count_wrong(call(candidate, 0)):
            message = f"rejected {' '.join(candidate)}: {wrong} elements were wrong for {problem}"
            warnings.warn(message, PerformanceWarning, stacklevel=3)
        else:
            right[candidate] = functools.partial(call, candidate)
    if not right:
        raise RuntimeError(f"no kernel can run {problem} here; see `nvfp4-cutlass doctor`")
    return timer.time_calls(right, len(weights), rounds=3)
