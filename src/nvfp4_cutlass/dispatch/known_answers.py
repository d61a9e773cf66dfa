"""Small problems with known answers, for first_use. A check gives what was wrong, or None."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from ..formats.codes import BLOCK
from ..formats.dtypes import DTYPES, FLOAT_TYPES
from ..formats.matrix import Matrix
from ..formats.scale_layout import LAYOUTS, to_blocked
from ..kernels.activation import NAMED
from ..kernels.base.backend import Backend
from ..kernels.base.call import Call, Epilogue, Groups, Problem, Projection
from ..kernels.base.config import Config, Tiled
from ..kernels.experts import expert_gemv, sorting
from ..kernels.experts.layer import Layer, compute_in_pytorch
from ..kernels.fallback import reference
from ..kernels.portable import small_batch
from ..kernels.portable.small_batch import SMALL_BATCH
from ..runtime.device import Gpu
from ..runtime.kernel import Kernel
from ..runtime.steps import Steps, plan_for

# More steps than any kernel has stages, also when split four ways, with a ragged last one.
_K = 4 * 12 * 256 + 96
# With many tiles, a few steps will do: one for each of four splits, and a ragged one.
_SHORT_K = 4 * 256 + 96
_TILES_OF_AN_SM = 3  # so that it goes through both its accumulators, and comes back to the first
_PATIENCE = 60  # seconds, for work that takes milliseconds
_CPU = torch.device("cpu")
_GATED = frozenset(["gate", "activation"])


def wait_for(device: torch.device, seconds: float = _PATIENCE) -> None:
    """Raises TimeoutError if a kernel hangs, and torch's RuntimeError if one faults."""
    deadline = time.monotonic() + seconds
    while device.type == "cuda" and not torch.cuda.current_stream(device).query():
        if time.monotonic() > deadline:
            raise TimeoutError(f"it had not finished after {seconds} s")
        time.sleep(1e-4)


def check_product(
    backend: Backend[Any], config: Config, like: Problem, gpu: Gpu, device: torch.device
) -> str | None:
    def count_wrong(call: Call, expected: torch.Tensor) -> str | None:
        backend.bind(call, config)(call)
        wait_for(device)
        wrong = int((call.out.to(expected.device) != expected).sum())
        return f"{wrong} of {expected.numel()} elements were wrong" if wrong else None

    tokens, rows = config.reach
    # Several tiles and clusters each way, and ragged edges.
    m, n = tokens + tokens // 2 + 3, max(rows + 48, 176)
    for problem in _variants(replace(like, m=m, n=n, k=_K + -_K % backend.k_multiple)):
        if backend.refusal(problem, gpu):
            continue
        for layout in [backend.grouped_layout] if problem.groups else LAYOUTS:
            call = _known_problem(problem, layout, _Source(device))
            if failure := count_wrong(call, _known_answer(problem)):
                return failure

    short = replace(next(_variants(like)), k=_SHORT_K + -_SHORT_K % backend.k_multiple, batch=1)
    problem = _in_waves(config, short, gpu)
    if problem.is_fused or backend.refusal(problem, gpu):  # fusing does not change the schedule
        return None
    layout = backend.grouped_layout if problem.groups else "blocked"
    call = _known_problem(problem, layout, _Source(device, drawn_on=device))
    expected = torch.empty_like(call.out)
    reference.compute(replace(call, out=expected))
    return count_wrong(call, expected)


def _in_waves(config: Config, like: Problem, gpu: Gpu) -> Problem:
    """As in a real prompt, blocks take tile after tile, in the scheduler's swizzled order, and the
    SMs that no whole cluster fits run smaller ones. It is too large for the CPU to judge.
    """
    tokens, rows = (config.tokens, config.rows) if isinstance(config, Tiled) else config.reach
    side = math.isqrt(_TILES_OF_AN_SM * gpu.sm_count) + 1
    return replace(like, m=side * tokens + 3, n=side * rows + 16)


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
    call = _known_problem(problem, "linear", _Source(_CPU))
    reference.compute(call)
    return call.out


class _Source:
    """Small whole numbers. Those drawn on the CPU are the same for every device."""

    def __init__(self, device: torch.device, drawn_on: torch.device = _CPU) -> None:
        self.device, self._generator = device, torch.Generator(drawn_on).manual_seed(0)

    def integers(
        self, low: int, high: int, shape: tuple[int, ...], dtype: torch.dtype
    ) -> torch.Tensor:
        generator = self._generator
        values = torch.randint(low, high, shape, generator=generator, device=generator.device)
        return values.to(self.device, dtype)

    def packed(self, batch: int, rows: int, k: int, layout: str = "linear") -> Matrix:
        data = self.integers(0, 256, (batch, rows, k // 2), torch.uint8)
        scales = self.integers(7, 9, (batch, rows, k // BLOCK), torch.uint8) * 8  # 1 or 2
        scales = to_blocked(scales) if layout == "blocked" else scales
        return Matrix(data, scales, layout, self.integers(1, 3, (batch, rows), torch.float32) / 4)

    def projection(self, batch: int, rows: int, k: int, layout: str, unit: float) -> Projection:
        bias = self.integers(-99, 100, (batch, rows), torch.float32) * unit
        return Projection(self.packed(batch, rows, k, layout), bias, 2 * unit)


def _known_problem(p: Problem, layout: str, source: _Source) -> Call:
    """Its sums are exact in float32, so any right kernel gives the same bits."""
    device, shape, gated = source.device, (p.batch, p.m, p.n), "gate" in p.features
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


_LAYER_CONFIG = SMALL_BATCH.configs["16x8_warps4"]


def kernels_for_layer(dtype: torch.dtype) -> list[Kernel]:
    """What check_layer launches."""
    return [*sorting.kernels(dtype), small_batch.kernel_for(_LAYER_CONFIG, FLOAT_TYPES[dtype].name)]


def check_layer(dtype: torch.dtype, device: torch.device) -> str | None:
    """The launches of an expert layer that are not grouped products."""
    ways: list[Callable[[Steps, Layer], None]] = [
        lambda s, layer: sorting.add_sorted_steps(s, layer, [SMALL_BATCH] * 2, [_LAYER_CONFIG] * 2),
        expert_gemv.add_steps,
    ]
    known = _known_layer(dtype, _CPU)
    compute_in_pytorch(known)
    # The second product's sums are not exact, and one way rounds them.
    allowed = known.out.float().abs().amax(1, keepdim=True) / 64
    for add_steps in ways:
        layer = _known_layer(dtype, device)
        plan_for(layer, layer.out.device, add_steps)(layer, None)
        wait_for(device)
        if wrong := int((~((layer.out.cpu().float() - known.out).abs() <= allowed)).sum()):
            return f"{wrong} of {known.out.numel()} elements were wrong"
    return None


def _known_layer(dtype: torch.dtype, device: torch.device) -> Layer:
    source, (count, inner, hidden), routing = _Source(device), (5, 320, 192), (10, 3)
    gate, up = (source.projection(count, inner, hidden, "linear", 2.0**-8) for _ in range(2))
    down = source.projection(count, hidden, inner, "linear", 2.0**-8)
    x = source.integers(-8, 9, (routing[0], hidden), dtype)
    ids = source.integers(-1, count, routing, torch.int32)
    weights = source.integers(1, 9, routing, torch.float32) / 8
    out = torch.full_like(x, torch.nan)
    return Layer(x, gate, up, down, NAMED["relu2"], ids, weights, out, quantizes=False)
