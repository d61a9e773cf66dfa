"""Chooses how an expert layer runs."""

from dataclasses import replace

from ..dispatch import first_use, selection
from ..formats.dtypes import FLOAT_TYPES
from ..formats.matrix import Matrix
from ..kernels import BACKENDS
from ..kernels.base.call import Groups, Problem
from ..kernels.experts import expert_gemv, sorting
from ..kernels.experts.layer import Layer, compute_in_pytorch
from ..kernels.hopper.sm90_grouped import SM90_GROUPED
from ..runtime.device import Gpu, gpu_of
from ..runtime.steps import Steps


def add(steps: Steps, layer: Layer) -> None:
    gpu = gpu_of(steps.device)
    if gpu is None or layer.sizes[1] == 0 or not _add_kernels(steps, layer, gpu):
        steps.in_torch(compute_in_pytorch, layer)


def _problems(layer: Layer) -> list[Problem]:
    kind = "nvfp4" if layer.quantizes else FLOAT_TYPES[layer.x.dtype].name
    inner, rows = (
        layer.x.new_empty(layer.ids.numel(), size, dtype=dtype) for size, dtype in layer.results
    )
    return [
        replace(product(Matrix(a[None]), out, Groups()).problem, activations=kind)
        for product, a, out in ((layer.first, layer.x, inner), (layer.second, inner, rows))
    ]


def _add_kernels(steps: Steps, layer: Layer, gpu: Gpu) -> bool:
    """False, after a warning, if they cannot be used."""
    device = steps.device
    choices = [selection.usable(problem, device, "auto", None) for problem in _problems(layer)]
    if any(c.backend == "reference" for c in choices) or not sorting.COMBINE.is_usable(device):
        return False
    if fault := first_use.expert_fault(layer.x.dtype, device):
        steps.warn(f"{fault} Using plain PyTorch.")
        return False
    backends = [BACKENDS[choice.backend] for choice in choices]
    configs = [BACKENDS[choice.backend].configs[choice.config] for choice in choices]
    if (
        expert_gemv.takes(layer)
        and expert_gemv.is_quicker_than_sorting(layer)
        and expert_gemv.kernel(layer.x.dtype).is_usable(device)
    ):
        expert_gemv.add_steps(steps, layer)
    elif not layer.quantizes and set(backends) == {SM90_GROUPED}:
        sorting.add_hopper_steps(steps, layer, configs, gpu)
    else:
        sorting.add_sorted_steps(steps, layer, backends, configs)
    return True
