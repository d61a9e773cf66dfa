"""Attention for one new token, over a cache with room to spare.

torch's attention reads all of a masked cache, so a captured step would pay for the room. This
reads only a span, which it finds in device memory.
"""

import torch

from ..runtime.device import gpu_of


def span_of(mask: torch.Tensor) -> torch.Tensor:
    """Returns int32 [B, 2] for a mask [B, L]: where each row's visible slots start and end."""
    slots = torch.arange(mask.shape[1], dtype=torch.int32, device=mask.device)
    first = torch.where(mask, slots, mask.shape[1]).amin(1)
    return torch.stack((first, torch.where(mask, slots + 1, 0).amax(1)), 1)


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
    """Returns [B, H, Dv] for a query [B, H, D], keys [B, G, L, D] and values [B, G, L, Dv].

    `sinks` is [H]: one more score for each head, whose value is zero. A `softcap` of 0 is none.
    """
    if gpu := gpu_of(query.device):
        from ..kernels.portable.attention_kernel import launch

        tensors = [
            t if t is None else t.contiguous() for t in (query, keys, values, mask, span, sinks)
        ]
        return launch(*tensors, scale, softcap, gpu)  # type: ignore[arg-type, call-arg]
    scores = query.unflatten(1, (keys.shape[1], -1)).float() @ keys.float().mT * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    scores = scores.masked_fill(~mask[:, None, None], -torch.inf)
    log_total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        log_total = log_total.logaddexp(sinks.float().view(keys.shape[1], -1, 1))
    return torch.matmul((scores - log_total).exp(), values.float()).flatten(1, 2).to(query.dtype)


@attend.register_fake
def _(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, *_: object) -> torch.Tensor:
    return query.new_empty(*query.shape[:2], values.shape[-1])
