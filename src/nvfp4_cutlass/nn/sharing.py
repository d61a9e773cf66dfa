"""Tracks which memory a layer must not overwrite when it loads a state dict.

Loading writes in place, as in torch, so that a captured CUDA graph sees the new weights. But a
layer is built over its caller's tensors, and the caller or another layer may still be using them.
"""

import weakref
from collections.abc import Iterator

import torch

from ..runtime.torch_private import may_have_other_views

_borrowed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def _storages(layer: torch.nn.Module) -> Iterator[torch.UntypedStorage]:
    return (t.untyped_storage() for t in (*layer.buffers(False), *layer.parameters(False)))


def note_borrowed(layer: torch.nn.Module) -> None:
    _borrowed.update(_storages(layer))


def note_owned(layer: torch.nn.Module) -> None:
    """Notes that a layer's tensors were made for it, so loading may always overwrite them."""
    _borrowed.difference_update(_storages(layer))


def make_writable(layer: torch.nn.Module, name: str) -> None:
    """Gives the layer its own copy of a tensor, if it borrowed one that is still in other use."""
    tensor = getattr(layer, name)
    if tensor.untyped_storage() in _borrowed and may_have_other_views(tensor):
        if isinstance(tensor, torch.nn.Parameter):
            tensor.data = tensor.detach().clone()  # an optimizer may hold the Parameter
        else:
            setattr(layer, name, tensor.clone())
