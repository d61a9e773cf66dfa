"""Knows which layers of a diffusion model stay float unless the user says otherwise."""

import re
from collections.abc import Iterator
from typing import Any

import torch

# Within a block, a layer that has one of these words in its name embeds a condition or modulates
# the block. It multiplies only a few rows, and its error reaches every token alike.
_CONDITIONING = re.compile(
    r"norm\d*|mod|modulations?|adaln|t?emb\w*|time\w*|caption|guidance", re.I
)


def float_by_default(model: Any) -> Iterator[torch.nn.Module]:
    """Yields each Linear but those of the blocks' attention and feed-forward parts.

    The embedders and the last projection lie outside the lists of blocks.
    """
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            name = name.removesuffix(".base_layer")
            is_conditioning = any(map(_CONDITIONING.fullmatch, re.split(r"[._]", name)))
            if is_conditioning or not _is_in_a_block(model, name):
                yield module


def needs_float32(model: Any, name: str) -> bool:
    """Returns whether the model's class keeps this module or tensor in float32 at any dtype."""
    return not set(name.split(".")).isdisjoint(model._keep_in_fp32_modules or ())


def _is_in_a_block(model: torch.nn.Module, name: str) -> bool:
    # A list's own Linear, such as a ControlNet's output, is no block.
    for step in name.split(".")[:-2]:
        model = model.get_submodule(step)
        if isinstance(model, torch.nn.ModuleList):
            return True
    return False
