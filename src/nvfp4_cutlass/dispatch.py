"""The eager hot path: a call's geometry -> a cached plan -> a launch.

A plan holds sizes, strides and a choice of kernel. It holds no tensor and nothing derived from a
tensor's contents, so callers may overwrite or free their tensors at will.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from . import arguments, overlap
from .canonical import Folding
from .formats.tensor import NVFP4Tensor
from .gpu import allocator
from .kernels import BACKENDS
from .kernels.abi import Relaunch
from .kernels.call import Call
from .tuning import selection

# In the order of Call.addresses(): the data, scales and global scale of the activations and of
# the weights, then out, bias and alpha. None stands for what is absent or was given as a number.
Tensors = tuple[torch.Tensor | None, ...]
OUT = 6
# is_gemv, a's layout, b's layout, out_dtype, backend, config
Options = tuple[bool, str, str, torch.dtype | None, str, str | None]

_MOST_PLANS = 4096


class _Plan(NamedTuple):
    relaunch: Relaunch
    new_out: Callable[[], torch.Tensor]
    spans: list[int]


_plans: dict[tuple[object, ...], _Plan] = {}


def forget_plans() -> None:
    _plans.clear()


def multiply(tensors: Tensors, host_alpha: float, options: Options) -> torch.Tensor:
    addresses = [0] * 9
    signature: list[object] = [options]
    for slot, tensor in enumerate(tensors):
        if tensor is not None:
            address = addresses[slot] = tensor.data_ptr()
            signature += (
                slot, tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), address % 16
            )  # fmt: skip
    key = tuple(signature)
    plan = _plans.get(key)
    if plan is None:
        return _plan_and_run(key, tensors, host_alpha, options)
    out = tensors[OUT]
    if out is None:
        out = plan.new_out()
        addresses[OUT] = out.data_ptr()
    else:
        _claim_out(tensors, addresses, plan.spans, options[0])
    plan.relaunch(addresses, host_alpha)
    return out


def operands_of(tensors: Tensors, options: Options) -> tuple[arguments.Activations, NVFP4Tensor]:
    a_data, a_scales, a_global, b_data, b_scales, b_global = tensors[:OUT]
    assert a_data is not None and b_data is not None and b_scales is not None
    a = a_data if a_scales is None else NVFP4Tensor(a_data, a_scales, a_global, options[1])
    return a, NVFP4Tensor(b_data, b_scales, b_global, options[2])


def _plan_and_run(
    key: tuple[object, ...], tensors: Tensors, host_alpha: float, options: Options
) -> torch.Tensor:
    is_gemv, _, _, out_dtype, backend, config = options
    a, b = operands_of(tensors, options)
    out, bias, alpha = tensors[OUT:]
    geometry = arguments.check(is_gemv, a, b, bias, 1.0 if alpha is None else alpha, out, out_dtype)
    selection.requested_backend(backend, config)
    folding = Folding(geometry)
    shape = (*geometry.lead, b.shape[-2])
    if max(folding.m, shape[-1], folding.batch) > arguments.LARGEST_COUNT:
        raise ValueError(
            f"M, N and the batch must each be at most {arguments.LARGEST_COUNT}, got {folding.m}, "
            f"{shape[-1]} and {folding.batch}"
        )
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    spans = [0 if tensor is None else overlap.span(tensor) for tensor in tensors]
    if out is None:
        out = torch.empty(shape, dtype=geometry.out_dtype, device=b.device)
        addresses[OUT] = out.data_ptr()
    elif overlap.overlaps_itself(out):
        raise ValueError(
            f"out's elements must not share memory; got strides {list(out.stride())} for shape "
            f"{list(out.shape)}"
        )
    else:
        _claim_out(tensors, addresses, spans, is_gemv)
    if out.numel() == 0:
        return out

    call = folding.call(a, b, bias, alpha, host_alpha, out)
    relaunch = _run(call, backend, config)
    folding.write_back(call, out)
    if relaunch and call.addresses() == addresses:  # else something was copied on the way
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        _plans[key] = _Plan(relaunch, allocator(shape, out.dtype, out.device), spans)
    return out


def _run(call: Call, backend: str, config: str | None) -> Relaunch | None:
    problem, device = call.problem, call.out.device
    if problem.k == 0:  # only the bias is left
        backend, config = "reference", None
    choice = selection.usable(problem, device, backend, config)
    chosen = BACKENDS[choice.backend]
    return chosen.run(call, chosen.configs[choice.config])


def _claim_out(tensors: Tensors, addresses: list[int], spans: list[int], is_gemv: bool) -> None:
    """Refuses an `out` that overlaps an input, and tells autograd that it is being written."""
    out = tensors[OUT]
    assert out is not None
    start, end = addresses[OUT], addresses[OUT] + spans[OUT]
    for slot, tensor in enumerate(tensors):
        near = addresses[slot] < end and start < addresses[slot] + spans[slot]
        if near and slot != OUT and tensor is not None and overlap.overlap(out, tensor):
            a, b = ("vector", "matrix") if is_gemv else ("a", "b")
            name = (a, a, a, b, b, b, "out", "bias", "alpha")[slot]
            raise ValueError(f"out must not overlap an input, but it shares memory with {name}")
    torch.autograd.graph.increment_version(out)
