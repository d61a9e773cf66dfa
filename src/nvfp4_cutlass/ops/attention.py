"""Attention for a few new tokens, over a cache with room to spare.

torch's attention reads all of a masked cache, so a captured step would pay for the room. This
reads only a span, which it finds in device memory.
"""

import functools
import warnings

import torch

from ..dispatch import first_use
from ..errors import PerformanceWarning
from ..kernels.decoding import NewTokens, Norm, one_token_attention
from ..runtime.device import Gpu, gpu_of
from .norm import in_float32


def span_of(mask: torch.Tensor) -> torch.Tensor:
    """Returns int32 [B, 2] for a mask [B, T, L]: where each text's visible slots start and end."""
    is_seen = mask.any(1)
    # The slots are int64, because torch compiles a symbolic L so, and Triton rejects a mixture.
    slots = torch.arange(mask.shape[2], device=mask.device)
    first = torch.where(is_seen, slots, 1 << 30).amin(1)
    return torch.stack((first, torch.where(is_seen, slots + 1, 0).amax(1)), 1).int()


@torch.library.custom_op("nvfp4_cutlass::attend", mutates_args=())
def attend(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor,
    span: torch.Tensor,
    sinks: torch.Tensor | None,
    scale: float,
    softcap: float,
) -> torch.Tensor:
    """Returns [B, T, H, Dv] for a query [B, T, H, D], keys [B, G, L, D] and values [B, G, L, Dv].

    `sinks` is [H]: one more score for each head, whose value is zero. A `softcap` of 0 is none.
    """
    keys, values = keys.contiguous(), values.contiguous()
    return store_and_attend(query, keys, values, mask, span, sinks, scale, softcap, None)


@attend.register_fake
def _(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, *_: object) -> torch.Tensor:
    return query.new_empty(*query.shape[:3], values.shape[-1])


def _prepared(heads: torch.Tensor, norm: Norm | None, new: NewTokens) -> torch.Tensor:
    wide = heads.float() if norm is None else in_float32(heads, norm)
    if new.cos is None or new.sin is None:
        return wide
    size = new.cos.shape[-1]
    first, second = wide[..., :size].chunk(2, -1)
    turned = wide[..., :size] * new.cos[:, :, None]
    turned += torch.cat((-second, first), -1) * new.sin[:, :, None]
    return torch.cat((turned, wide[..., size:]), -1)


def store_and_attend(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor,
    span: torch.Tensor,
    sinks: torch.Tensor | None,
    scale: float,
    softcap: float,
    new: NewTokens | None,
) -> torch.Tensor:
    """Stores any new tokens in `keys` and `values`, which are contiguous, and then attends."""
    if gpu := gpu_of(query.device):
        sinks = None if sinks is None else sinks.contiguous()
        operands = query, keys, values, mask.contiguous(), span.contiguous(), sinks, scale, softcap
        if new and _passes_first_use(keys.dtype, keys.shape[3], keys.device, gpu):
            out = one_token_attention.launch(*operands, new, gpu)
            if out is not None:
                return out
        from ..kernels.decoding.attention import launch

        return launch(*operands, new, gpu)
    return _in_pytorch(query, keys, values, mask, sinks, scale, softcap, new)


@functools.cache
def _passes_first_use(dtype: torch.dtype, size: int, device: torch.device, gpu: Gpu) -> bool:
    """Compares the C++ kernel with PyTorch, unless the tests have run it on this architecture."""
    if gpu.arch in first_use.TESTED_ARCHS:
        return True
    generator, room = torch.Generator().manual_seed(0), 640  # This gives some warps two tiles.

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    query, keys, values = random(1, 1, 8, size), random(1, 1, room, size), random(1, 1, room, size)
    norm, slots = Norm(random(size), 0.0, 1e-6), torch.full((1,), room - 1, device=device)
    key, value, angles = random(1, 1, 1, size), random(1, 1, 1, size), random(1, 1, size)
    new = NewTokens(key, value, slots, norm, norm, angles.cos(), angles.sin())
    mask, own = random(1, 1, room) > -1, (keys.clone(), values.clone())
    mask[..., -1] = True
    span, scale = span_of(mask), 0.5 * size**-0.5
    out = one_token_attention.launch(query, *own, mask, span, None, scale, 0.0, new, gpu)
    if out is None:
        return False
    expected = _in_pytorch(query, keys, values, mask, None, scale, 0.0, new), keys, values
    got, wanted = (torch.cat(each, 2).float() for each in ((out, *own), expected))
    if ((got - wanted).norm(dim=3) < 4 * torch.finfo(dtype).eps * wanted.norm(dim=3)).all():
        return True
    message = f"using Triton's attention, because ours failed its first-use check on {gpu.name}"
    warnings.warn(f"{message}. Please report this.", PerformanceWarning, stacklevel=2)
    return False


def _in_pytorch(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor,
    sinks: torch.Tensor | None,
    scale: float,
    softcap: float,
    new: NewTokens | None,
) -> torch.Tensor:
    if new is not None:
        query = _prepared(query, new.query_norm, new).to(keys.dtype)
        for held, given in ((keys, _prepared(new.keys, new.key_norm, new)), (values, new.values)):
            held.index_copy_(2, new.slots, given.transpose(1, 2).to(held.dtype))
    grouped = query.unflatten(2, (keys.shape[1], -1)).float()
    scores = grouped @ keys[:, None].float().mT * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    scores = scores.masked_fill(~mask[:, :, None, None], -torch.inf)
    log_total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        log_total = log_total.logaddexp(sinks.float().view(keys.shape[1], -1, 1))
    sums = torch.matmul((scores - log_total).exp(), values[:, None].float())
    return sums.flatten(2, 3).to(query.dtype)
