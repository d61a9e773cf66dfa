"""Our torch.library operators, and when an eager call may go around them."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

LIBRARY = torch.library.Library("nvfp4_cutlass", "FRAGMENT")
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    # Library.impl costs a quarter of what custom_op does for each call.
    name = LIBRARY.define(schema)
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"nvfp4_cutlass::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.nvfp4_cutlass, name).default


def can_bypass(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Whether torch's dispatcher has nothing to add: no tracing, subclass or wanted gradient."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    wants_gradients = torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN_TYPES
            or (wants_gradients and tensor.requires_grad)
            or tensor.is_neg()  # a view whose memory holds the opposite sign
        ):
            return False
    return True
