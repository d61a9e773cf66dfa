"""Gives a model's state dict an empty tensor, [0, K], under each quantized weight's usual key.

diffusers looks there for K when it loads a LoRA, and a loader of floats stops at the shape.
"""

from typing import Any

import torch

from .patching import our_layers


def guard_of(layer: Any) -> torch.Tensor:
    return torch.empty(0, layer.weight.shape[-1], dtype=torch.uint8, device=layer.weight.device)


def add_to(model: Any) -> None:
    if _add not in model._state_dict_hooks.values():
        model.register_state_dict_post_hook(_add)


def _add(model: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name, layer in our_layers(model).items():
        state[f"{prefix}{name}.weight"] = guard_of(layer)
