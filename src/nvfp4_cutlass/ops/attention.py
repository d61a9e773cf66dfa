"""Attention for a few new tokens, over a cache with room to spare.

torch's attention reads all of a masked cache, so a captured step would pay for the room. This
reads only a span, which it finds in device memory.
"""

import torch

from ..runtime.device import gpu_of


def span_of(mask: torch.Tensor) -> torch.Tensor:
    """Returns int32 [B, 2] for a mask [B, T, L]: where each text's visible slots start and end."""
    is_seen = mask.any(1)
    slots = torch.arange(mask.shape[2], dtype=torch.int32, device=mask.device)
    # L cannot stand for "none": torch compiles a symbolic size as int64, which Triton then rejects.
    first = torch.where(is_seen, slots, 1 << 30).amin(1)
    return torch.stack((first, torch.where(is_seen, slots + 1, 0).amax(1)), 1)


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
    if gpu := gpu_of(query.device):
        from ..kernels.portable.attention_kernel import launch

        tensors = [
            t if t is None else t.contiguous() for t in (query, keys, values, mask, span, sinks)
        ]
        return launch(*tensors, scale, softcap, gpu)  # type: ignore[arg-type, call-arg]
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


@attend.register_fake
def _(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, *_: object) -> torch.Tensor:
    return query.new_empty(*query.shape[:3], values.shape[-1])
