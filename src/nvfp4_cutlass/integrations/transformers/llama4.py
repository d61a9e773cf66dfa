"""Calls our experts from Llama 4's block, which applies the routing weight to their input."""

import torch
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe


class SparseLlama4Moe(Llama4TextMoe):
    """Runs only the chosen experts, where transformers' gives every expert every token."""

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        ids = logits.topk(self.top_k, dim=1).indices
        # Each slot has an input of its own, so it counts as a token with one expert.
        inputs = x[:, None] * scores.gather(1, ids)[..., None]
        ids = ids[..., None]
        routed = self.experts(inputs, ids, torch.ones_like(ids, dtype=torch.float32))
        return self.shared_expert(x) + routed.sum(1), logits
