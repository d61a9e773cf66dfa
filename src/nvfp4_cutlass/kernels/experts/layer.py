"""An expert layer in the form that kernels take, and its computation in plain PyTorch."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ...formats import quantize
from ...formats.matrix import Matrix
from ..activation import Activation
from ..base.call import Call, Epilogue, Groups, Projection
from ..elementwise.gate_and_quantize import row_scales
from ..fallback import reference


@dataclass(frozen=True)
class Layer:
    x: torch.Tensor  # [T, H]
    gate: Projection | None
    up: Projection
    down: Projection
    activation: Activation
    ids: torch.Tensor  # [T, k]
    weights: torch.Tensor  # [T, k]
    out: torch.Tensor  # [T, H]
    quantizes: bool  # each product's input

    @property
    def sizes(self) -> tuple[int, int, int]:
        """E, I and H."""
        return *self.up.weights.data.shape[:2], self.up.weights.k  # type: ignore[return-value]

    @property
    def results(self) -> list[tuple[int, torch.dtype]]:
        """The width and type of each product's. What is to be quantized is not rounded first."""
        _, inner, hidden = self.sizes
        return [(inner, torch.float32 if self.quantizes else self.x.dtype), (hidden, self.x.dtype)]

    def first(self, a: Matrix, out: torch.Tensor, groups: Groups | None) -> Call:
        """Gate and up, with the activation."""
        b, gate = (self.up, None) if self.gate is None else (self.gate, self.up)
        epilogue = Epilogue(b.bias, gate=gate, activation=self.activation)
        return Call(a, b.weights, out[None], epilogue, b.host_alpha, groups)

    def second(self, a: Matrix, out: torch.Tensor, groups: Groups | None) -> Call:
        down = self.down
        return Call(a, down.weights, out[None], Epilogue(down.bias), down.host_alpha, groups)


def pairs_by_expert(
    ids: torch.Tensor, count: int
) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """Each expert in use, with its tokens and their slots. Waits for the device."""
    ordered, pairs = ids.flatten().sort(stable=True)
    used, sizes = ordered.unique_consecutive(return_counts=True)
    for expert, own in zip(used.tolist(), pairs.split(sizes.tolist()), strict=True):
        if 0 <= expert < count:
            yield expert, own // ids.shape[1], own % ids.shape[1]


def compute_in_pytorch(layer: Layer) -> None:
    """On real tensors."""

    def as_input(values: torch.Tensor) -> Matrix:
        if not layer.quantizes or values.numel() == 0:
            return Matrix(values[None])
        by_row = row_scales(values)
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
        inner, rows = (x.new_empty(len(tokens), size, dtype=dtype) for size, dtype in layer.results)
        if inner_size:
            reference.compute(layer.first(as_input(x[tokens]), inner, None).of_group(expert))
        reference.compute(layer.second(as_input(inner), rows, None).of_group(expert))
        outputs[tokens, slots], weights[tokens, slots] = rows, layer.weights[tokens, slots].float()
    total = torch.zeros_like(x, dtype=torch.float32)
    for slot in range(layer.ids.shape[1]):
        total += outputs[:, slot] * weights[:, slot, None]
    layer.out.copy_(total)
