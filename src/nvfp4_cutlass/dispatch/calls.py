"""Plans a call: selects its backend, and adds the steps of its prologue and its product."""

import os
import sys
from dataclasses import replace
from typing import Any

from ..jit import cache
from ..kernels.base.backend import Backend
from ..kernels.base.call import Call, Problem
from ..runtime.device import Gpu, gpu_of
from ..runtime.steps import Steps
from . import selection
from .selection import Choice


def add_steps(steps: Steps, call: Call, backend: str = "auto", config: str | None = None) -> None:
    chosen, chosen_config, call = prepare(steps, call, backend, config)
    chosen.add_steps(steps, call, chosen_config)


def prepare(
    steps: Steps, call: Call, backend: str, config: str | None
) -> tuple[Backend[Any], Any, Call]:
    """Returns the backend, its configuration, and the call less any prologue that ran apart."""
    problem = call.problem
    if problem.k == 0 or problem.n == 0:  # no kernel takes an empty product
        choice = selection.requested(problem, None)
    else:
        choice = selection.usable(problem, steps.device, backend, config, call)
    if os.environ.get("NVFP4_CUTLASS_LOG", "0") not in ("", "0"):
        _log(choice, problem, gpu_of(steps.device))
    if call.prologue and not choice.fuses_prologue:
        call = replace(call, a=call.prologue.add_steps(steps, call.a), prologue=None)
    return *selection.resolve(choice), call


def _log(choice: Choice, problem: Problem, gpu: Gpu | None) -> None:
    backend, config = selection.resolve(choice)
    lines = [f"nvfp4_cutlass: {problem}: {choice.backend} {choice.config} ({choice.source})"]
    if gpu:
        for kernel in backend.kernels(config, problem, gpu):
            library = cache.find(kernel.spec(gpu.target)) or "not built yet"
            lines.append(f"  {kernel.entry} in {kernel.header}: {library}")
    print(*lines, sep="\n", file=sys.stderr)
    for product_choice, product in zip(choice.products, backend.products(problem), strict=True):
        _log(product_choice, product, gpu)
