"""The steps of an expert layer: without a sort, with one, or in plain PyTorch."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ..formats import codes, quantize
from ..formats.dtypes import FLOAT_TYPES
from ..formats.matrix import Matrix
from ..kernels import BACKENDS, experts, reference, routing
from ..kernels.call import Groups
from ..kernels.experts import Layer
from ..runtime.device import gpu_of
from ..runtime.steps import Steps
from ..tuning import first_use, selection


def add(steps: Steps, layer: Layer, quantizes: bool) -> None:
    gpu, (count, inner_size, hidden) = gpu_of(steps.device), layer.sizes
    if gpu is None or inner_size == 0:
        steps.in_torch(_in_pytorch, layer, quantizes)
        return
    pairs, kind = layer.ids.numel(), "nvfp4" if quantizes else FLOAT_TYPES[layer.x.dtype].name
    inner, rows = (steps.scratch((pairs, size), layer.x.dtype) for size in (inner_size, hidden))
    problems = [
        replace(product(Matrix(a[None]), out, Groups()).problem, activations=kind)
        for product, a, out in ((layer.first, layer.x, inner), (layer.second, inner, rows))
    ]
    if not all(kernel.is_usable(steps.device) for kernel in experts.kernels(problems[0])):
        steps.in_torch(_in_pytorch, layer, quantizes)  # is_usable has warned
        return
    if fault := first_use.expert_fault(problems[0], steps.device):
        steps.warn(f"{fault} Using plain PyTorch.")
        steps.in_torch(_in_pytorch, layer, quantizes)
        return
    if not quantizes and experts.is_quicker_unsorted(layer):
        experts.add_unsorted_steps(steps, layer, gpu)
        return
    choices = [selection.usable(problem, steps.device, "auto", None) for problem in problems]
    if any(choice.backend == "reference" for choice in choices):  # selection has warned
        steps.in_torch(_in_pytorch, layer, quantizes)
        return
    first, second = (BACKENDS[choice.backend] for choice in choices)
    configs = first.configs[choices[0].config], second.configs[choices[1].config]
    gathering, in_order, rows_of_pairs = routing.sort(
        steps, layer.ids, count, (configs[0].tokens, configs[1].tokens)
    )
    first.add_steps(
        steps, layer.first(_input(steps, layer.x, quantizes), inner, gathering), configs[0]
    )
    second.add_steps(
        steps, layer.second(_input(steps, inner, quantizes), rows, in_order), configs[1]
    )
    experts.combine(steps, layer, rows, rows_of_pairs)


def _input(steps: Steps, values: torch.Tensor, quantizes: bool) -> Matrix:
    if not quantizes:
        return Matrix(values[None])
    by_row = steps.scratch(values.shape[:1], torch.float32)
    steps.in_torch(lambda out, rows: out.copy_(_row_scales(rows)), by_row, values)
    operands = quantize.Operands(values, by_row, None, "linear")
    data, scales, fitted = (steps.scratch(*part) for part in quantize.describe(operands))
    quantize.add_steps(steps, operands, data, scales, fitted)
    return Matrix(data[None], scales[None], "linear", by_row[None])


def _row_scales(rows: torch.Tensor) -> torch.Tensor:
    """One for each row, so that a token's result does not depend on the others."""
    largest: torch.Tensor = torch.linalg.vector_norm(rows, torch.inf, dim=-1).float()
    return largest * (1 / (codes.LARGEST_CODE * codes.LARGEST_SCALE))


def pairs_by_expert(
    ids: torch.Tensor, count: int
) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """Each expert in use, with its tokens and their slots. Waits for the device."""
    ordered, pairs = ids.flatten().sort(stable=True)
    used, sizes = ordered.unique_consecutive(return_counts=True)
    for expert, own in zip(used.tolist(), pairs.split(sizes.tolist()), strict=True):
        if 0 <= expert < count:
            yield expert, own // ids.shape[1], own % ids.shape[1]


def _in_pytorch(layer: Layer, quantizes: bool) -> None:
    def as_input(values: torch.Tensor) -> Matrix:
        if not quantizes or values.numel() == 0:
            return Matrix(values[None])
        by_row = _row_scales(values)
        packed = quantize.quantize(values, by_row)
        return Matrix(
            packed.data[None], packed.scales.view(torch.uint8)[None], "linear", by_row[None]
        )

    x, (count, inner_size, hidden) = layer.x, layer.sizes
    if x.is_meta:
        return
    outputs = x.new_zeros(*layer.ids.shape, hidden)
    weights = torch.zeros_like(layer.weights, dtype=torch.float32)
    for expert, tokens, slots in pairs_by_expert(layer.ids, count):
        inner, rows = (x.new_empty(len(tokens), size) for size in (inner_size, hidden))
        if inner_size:
            reference.compute(layer.first(as_input(x[tokens]), inner, None).of_group(expert))
        reference.compute(layer.second(as_input(inner), rows, None).of_group(expert))
        outputs[tokens, slots], weights[tokens, slots] = rows, layer.weights[tokens, slots].float()
    total = torch.zeros_like(x, dtype=torch.float32)
    for slot in range(layer.ids.shape[1]):
        total += outputs[:, slot] * weights[:, slot, None]
    layer.out.copy_(total)
