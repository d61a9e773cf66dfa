"""Finds the quantized layers of a model and their weights, whatever their kind."""

from collections import defaultdict
from typing import Any

import torch

from ..checkpoint.parsers import Parts
from ..checkpoint.reader import parts_of
from ..integrations.transformers import expert_modules
from ..nn.experts import NVFP4Experts
from ..nn.frozen import FrozenLayer
from ..nn.unfused_experts import GroupedLinear, UnfusedExperts


def quantized_layers(model: torch.nn.Module) -> dict[torch.nn.Module, list[str]]:
    """Returns each quantized layer with all of its names in the model."""
    found = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        is_ours = isinstance(module, FrozenLayer | UnfusedExperts)
        if is_ours and not isinstance(module, GroupedLinear):
            found[module].append(name)
    return dict(found)


def sides_of(layer: Any) -> dict[str, Parts]:
    """Returns experts' "gate", "up" and "down", or any other layer's one weight under ""."""
    if isinstance(layer, NVFP4Experts | UnfusedExperts):
        present = [s for s in ("gate", "up", "down") if getattr(layer, s, None) is not None]
        return {side: _side_of(layer, side) for side in present}
    return {"": parts_of(layer)}


def _side_of(layer: NVFP4Experts | UnfusedExperts, side: str) -> Parts:
    holder, prefix = expert_modules.holder_of(layer, side)
    return Parts(
        getattr(holder, side if holder is layer else "weight"),
        getattr(holder, f"{prefix}input_scale", None),
        bias=getattr(holder, f"{prefix}bias"),
        is_meant_to_quantize=holder.is_meant_to_quantize,
    )
