"""Serves rotary scaling that switches with the length of the text, as Phi-4's does.

transformers picks the frequencies in Python, or keeps them in the module between calls. The traced
copy of the module picks them on the GPU, from the same positions, and keeps nothing.
"""

from collections.abc import Iterator
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

_SWITCHING = ("longrope", "dynamic")


def _scalings(module: Any) -> dict[str | None, str]:
    """Returns the module's kinds of scaling that switch, by type of layer if it has several."""
    kinds = vars(module).get("rope_type")
    # Only a forward under transformers' decorator is known to switch in the usual way.
    if kinds is None or not hasattr(type(module).forward, "__wrapped__"):
        return {}
    by_layer = kinds if isinstance(kinds, dict) else {None: kinds}
    return {layer_type: kind for layer_type, kind in by_layer.items() if kind in _SWITCHING}


def _prefix(layer_type: str | None) -> str:
    return f"{layer_type}_" if layer_type else ""


def _short_length(module: Any, layer_type: str | None) -> int:
    own = module.config.rope_parameters
    return int((own[layer_type] if layer_type else own)["original_max_position_embeddings"])


def switched_names(module: Any) -> set[str]:
    """Returns the attributes that a prompt can change, and that the traced copy never reads."""
    names = ("inv_freq", "long_inv_freq", "max_seq_len_cached")
    return {_prefix(layer_type) + name for layer_type in _scalings(module) for name in names}


def tensors_of(module: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields what the traced copy reads in their place."""
    for layer_type, kind in _scalings(module).items():
        prefix = _prefix(layer_type)
        device = getattr(module, f"{prefix}original_inv_freq").device
        if kind == "longrope":
            length = _short_length(module, layer_type) + 1
            make = ROPE_INIT_FUNCTIONS[kind]
            long, _ = make(module.config, device, seq_len=length, layer_type=layer_type)
            yield f"{prefix}long_frequencies", long.to(device)
        else:
            longest = getattr(module, f"{prefix}max_seq_len_cached", module.max_seq_len_cached)
            yield f"{prefix}longest_text", torch.as_tensor(longest, device=device)


def _frequencies(module: Any, kind: str, layer_type: str | None, length: torch.Tensor) -> Any:
    prefix = _prefix(layer_type)
    if kind == "longrope":
        limit, long = (
            _short_length(module, layer_type),
            getattr(module, f"{prefix}long_frequencies"),
        )
    else:
        limit = module.original_max_seq_len
        length = torch.maximum(length, getattr(module, f"{prefix}longest_text"))
        make = ROPE_INIT_FUNCTIONS[kind]
        long, _ = make(module.config, length.device, seq_len=length, layer_type=layer_type)
    return torch.where(length > limit, long, getattr(module, f"{prefix}original_inv_freq"))


def switch_on_the_gpu(module: Any) -> None:
    """Rewires the traced copy of a module, if its scaling switches."""
    scalings, own_kinds = _scalings(module), vars(module).get("rope_type")
    if not scalings:
        return

    def forward(x: torch.Tensor, position_ids: torch.Tensor, layer_type: str | None = None) -> Any:
        if kind := scalings.get(layer_type):
            frequencies = _frequencies(module, kind, layer_type, position_ids.max() + 1)
            vars(module)[f"{_prefix(layer_type)}inv_freq"] = frequencies
        return type(module).forward(module, x, position_ids, *filter(None, [layer_type]))

    fixed = dict.fromkeys(scalings, "default")
    module.rope_type = own_kinds | fixed if isinstance(own_kinds, dict) else "default"
    module.forward = forward
