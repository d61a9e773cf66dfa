"""The quantized layers of a model, whatever their kind."""

from collections import defaultdict
from typing import Any

import torch

from ..checkpoint.parsers import Parts
from ..integrations.transformers import expert_modules
from ..nn.experts import NVFP4Experts
from ..nn.frozen import FrozenLayer
from ..nn.unfused_experts import GroupedLinear, UnfusedExperts


def quantized_layers(model: torch.nn.Module) -> dict[torch.nn.Module, list[str]]:
    """Each with all of its names."""
    found = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        is_ours = isinstance(module, FrozenLayer | UnfusedExperts)
        if is_ours and not isinstance(module, GroupedLinear):
            found[module].append(name)
    return dict(found)


def sides_of(layer: Any) -> dict[str, Parts]:
    """The gate, up and down of experts. Any other layer's one weight is its side ""."""
    if isinstance(layer, NVFP4Experts | UnfusedExperts):
        return expert_modules.sides_of(layer)
    held = (getattr(layer, name, None) for name in ("input_scale", "pre_quant_scale", "bias"))
    parts = Parts(layer.weight, *held)  # type: ignore[arg-type]
    return {"": parts._replace(is_meant_to_quantize=layer.is_meant_to_quantize)}
