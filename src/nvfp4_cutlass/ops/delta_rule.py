"""The recurrent step of a gated delta net, as in Qwen3.5 and Kimi Linear."""

import torch

from ..runtime.device import gpu_of

LONGEST_KEY = 512  # A program holds whole columns of the state in registers.


def step(
    state: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    decay: torch.Tensor,
    beta: torch.Tensor,
) -> torch.Tensor:
    """Updates the contiguous `state` [B, H, K, V], and returns what `query` reads from it.

    The state is scaled by `decay`, [B, H, K, 1] or [B, H, 1, 1]. Then what `key` [B, H, K] reads
    from it moves towards `value` [B, H, V], by the share `beta` [B, H, 1]. All are float32.
    """
    if gpu := gpu_of(state.device):
        from ..kernels.decoding.delta_rule import launch

        query, key, value, decay, beta = (x.contiguous() for x in (query, key, value, decay, beta))
        return launch(state, query, key, value, decay, beta, gpu)
    change = (value - (state.mul_(decay) * key[..., None]).sum(2)) * beta
    return (state.addcmul_(key[..., None], change[:, :, None]) * query[..., None]).sum(2)
