"""An expert layer in plain PyTorch, one expert at a time. It is the default on a CPU."""

from collections.abc import Iterator

import torch

from ...formats import quantize
from ...formats.matrix import Matrix
from ...runtime.steps import Steps
from ..base.call import GPU_ACTIVATIONS, Call
from ..base.config import Config
from ..elementwise.gate_and_quantize import row_scales
from ..fallback import reference
from .layer import LayerBackend, experts_of, first_call, results, second_call


def pairs_by_expert(
    ids: torch.Tensor, count: int
) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """Yields each expert in use, with its tokens and their slots. Waits for the device."""
    ordered, pairs = ids.flatten().sort(stable=True)
    used, sizes = ordered.unique_consecutive(return_counts=True)
    for expert, own in zip(used.tolist(), pairs.split(sizes.tolist()), strict=True):
        if 0 <= expert < count:
            yield expert, own // ids.shape[1], own % ids.shape[1]


def compute(call: Call) -> None:
    """Fills call.out, which must hold real tensors."""

    def as_input(values: torch.Tensor) -> Matrix:
        if call.prologue is None or values.numel() == 0:
            return Matrix.of_floats(values[None])
        by_row = row_scales(values)
        packed = quantize.quantize(values, by_row)
        scales = packed.scales.view(torch.uint8)
        return Matrix("nvfp4", packed.data[None], scales[None], "linear", by_row[None])

    x, layer, experts = call.a.data[0], call.problem, experts_of(call)
    if x.is_meta:
        return
    outputs = x.new_zeros(*experts.ids.shape, layer.k)
    weights = torch.zeros_like(experts.weights, dtype=torch.float32)
    for expert, tokens, slots in pairs_by_expert(experts.ids, layer.groups):
        inner, rows = (x.new_empty(len(tokens), size, dtype=kind) for size, kind in results(layer))
        if layer.n:
            reference.compute(first_call(call, as_input(x[tokens]), inner, None).of_group(expert))
        reference.compute(second_call(call, as_input(inner), rows, None).of_group(expert))
        outputs[tokens, slots] = rows
        weights[tokens, slots] = experts.weights[tokens, slots].float()
    total = torch.zeros_like(x, dtype=torch.float32)
    for slot in range(layer.top_k):
        total += outputs[:, slot] * weights[:, slot, None]
    call.out.copy_(total)


class TorchExperts(LayerBackend[Config]):
    archs = None
    activations = (*GPU_ACTIVATIONS, "fp32")

    def add_steps(self, steps: Steps, call: Call, config: Config) -> None:
        steps.in_torch(compute, call)


TORCH_EXPERTS = TorchExperts("torch_experts", [Config("expert_by_expert")])
