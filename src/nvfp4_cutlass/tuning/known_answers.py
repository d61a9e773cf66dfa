"""Small problems with known answers, for first_use. A check gives what was wrong, or None."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from ..formats.codes import BLOCK
from ..formats.dtypes import DTYPES
from ..formats.matrix import Matrix
from ..formats.scale_layout import LAYOUTS, to_blocked
from ..kernels import experts, reference
from ..kernels.activation import NAMED
from ..kernels.backend import Backend
from ..kernels.call import Call, Epilogue, Groups, Problem, Projection
from ..kernels.config import Config
from ..kernels.expert_layer import Layer, compute_in_pytorch
from ..kernels.small_batch import SMALL_BATCH
from ..runtime.device import Gpu
from ..runtime.steps import Steps, plan_for

# More steps than any kernel has stages, also when split four ways, with a ragged last one.
_K = 4 * 12 * 256 + 96
_CPU = torch.device("cpu")
_GATED = frozenset(["gate", "activation"])


def check_product(
    backend: Backend[Any], config: Config, like: Problem, gpu: Gpu, device: torch.device
) -> str | None:
    tokens, rows = config.reach
    # Several tiles and clusters each way, and ragged edges.
    m, n = tokens + tokens // 2 + 3, max(rows + 48, 176)
    k = _K + -_K % backend.k_multiple
    for problem in _variants(replace(like, m=m, n=n, k=k)):
        if backend.refusal(problem, gpu):
            continue
        expected = _known_answer(problem)
        for layout in LAYOUTS[:1] if problem.groups else LAYOUTS:
            call = _known_problem(problem, layout, device)
            backend.bind(call, config)(call)
            if wrong := int((call.out.cpu() != expected).sum()):
                return f"{wrong} of {expected.numel()} elements were wrong"
    return None


def _variants(like: Problem) -> Iterator[Problem]:
    """Between them, all that a problem of this kind can ask for."""
    if like.groups:
        for own in (frozenset[str](), _GATED):
            yield replace(like, m=2 * like.m, batch=1, features=own | {"groups"}, groups=3)
    else:
        for own in (_GATED, frozenset(["residual"])) if like.is_fused else (frozenset(),):
            yield replace(like, batch=2, features=own)


@functools.lru_cache(maxsize=4)  # configurations with one tile share a problem
def _known_answer(problem: Problem) -> torch.Tensor:
    call = _known_problem(problem, "linear", _CPU)
    reference.compute(call)
    return call.out


class _Source:
    """The same small whole numbers on every device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._generator = device, torch.Generator().manual_seed(0)

    def integers(
        self, low: int, high: int, shape: tuple[int, ...], dtype: torch.dtype
    ) -> torch.Tensor:
        values = torch.randint(low, high, shape, generator=self._generator, device=_CPU)
        return values.to(self._device, dtype)

    def packed(self, batch: int, rows: int, k: int, layout: str = "linear") -> Matrix:
        data = self.integers(0, 256, (batch, rows, k // 2), torch.uint8)
        scales = self.integers(7, 9, (batch, rows, k // BLOCK), torch.uint8) * 8  # 1 or 2
        scales = to_blocked(scales) if layout == "blocked" else scales
        return Matrix(data, scales, layout, self.integers(1, 3, (batch, rows), torch.float32) / 4)

    def projection(self, batch: int, rows: int, k: int, layout: str, unit: float) -> Projection:
        bias = self.integers(-99, 100, (batch, rows), torch.float32) * unit
        return Projection(self.packed(batch, rows, k, layout), bias, 2 * unit)


def _known_problem(p: Problem, layout: str, device: torch.device) -> Call:
    """Its sums are exact in float32, so any right kernel gives the same bits."""
    source, shape, gated = _Source(device), (p.batch, p.m, p.n), "gate" in p.features
    if p.activations == "nvfp4":
        a = source.packed(p.batch, p.m, p.k, layout)
    else:
        a = Matrix(source.integers(-8, 9, (p.batch, p.m, p.k), DTYPES[p.activations]))
    weights = (p.groups or p.batch, p.n, p.k, layout, 2.0**-10 if gated else 1.0)
    b = source.projection(*weights)
    epilogue = Epilogue(b.bias, torch.full((1, 1), -0.5, dtype=torch.float32, device=device))
    if gated:
        epilogue = replace(epilogue, gate=source.projection(*weights), activation=NAMED["relu2"])
    if "residual" in p.features:
        epilogue = replace(epilogue, residual=source.integers(-99, 100, shape, p.out_dtype))
    ends = torch.tensor([3, 3, p.m - 2], dtype=torch.int32, device=device)
    out = torch.full(shape, torch.nan, dtype=p.out_dtype, device=device)
    return Call(a, b.weights, out, epilogue, b.host_alpha, Groups(ends) if p.groups else None)


LAYER_CONFIG = SMALL_BATCH.configs["16x8_warps4"]


def check_layer(dtype: torch.dtype, device: torch.device) -> str | None:
    """The launches of an expert layer that are not grouped products."""
    ways: list[Callable[[Steps, Layer], None]] = [
        lambda s, layer: experts.add_sorted_steps(s, layer, [SMALL_BATCH] * 2, [LAYER_CONFIG] * 2),
        lambda s, layer: experts.add_unsorted_steps(s, layer, (LAYER_CONFIG, 16)),
        lambda s, layer: experts.add_unsorted_steps(s, layer, (LAYER_CONFIG, 32)),
    ]
    known = _known_layer(dtype, _CPU)
    compute_in_pytorch(known)
    # The second product's sums are not exact, and one way rounds them.
    allowed = known.out.float().abs().amax(1, keepdim=True) / 64
    for add_steps in ways:
        layer = _known_layer(dtype, device)
        plan_for(layer, layer.out.device, add_steps)(layer, None)
        if wrong := int((~((layer.out.cpu().float() - known.out).abs() <= allowed)).sum()):
            return f"{wrong} of {known.out.numel()} elements were wrong"
    return None


def _known_layer(dtype: torch.dtype, device: torch.device) -> Layer:
    source, (count, inner, hidden), routing = _Source(device), (5, 320, 192), (19, 3)
    gate, up = (source.projection(count, inner, hidden, "linear", 2.0**-8) for _ in range(2))
    down = source.projection(count, hidden, inner, "linear", 2.0**-8)
    x = source.integers(-8, 9, (routing[0], hidden), dtype)
    ids = source.integers(-1, count, routing, torch.int32)
    weights = source.integers(1, 9, routing, torch.float32) / 8
    out = torch.full_like(x, torch.nan)
    return Layer(x, gate, up, down, NAMED["relu2"], ids, weights, out, quantizes=False)
