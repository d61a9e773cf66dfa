"""Wraps methods of diffusers' classes, where its quantizer interface has no hook for us."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ...nn.frozen import FrozenLayer


def wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Makes the method call `wrapper(usual, *arguments)`. A second request changes nothing."""
    if (method := vars(owner).get(name)) is None:
        raise RuntimeError(
            f"this release of diffusers has no {owner.__name__}.{name}, without which it could "
            "mishandle 4-bit layers. Upgrade nvfp4-cutlass, or install diffusers 0.44"
        )
    usual = getattr(method, "__func__", method)
    if getattr(usual, "nvfp4_wrapper", None) is wrapper:
        return

    @functools.wraps(usual)
    def wrapped(*args: Any, **keywords: Any) -> Any:
        return wrapper(usual, *args, **keywords)

    wrapped.nvfp4_wrapper = wrapper  # type: ignore[attr-defined]
    setattr(owner, name, classmethod(wrapped) if isinstance(method, classmethod) else wrapped)


def our_layers(module: torch.nn.Module) -> dict[str, FrozenLayer]:
    return {name: each for name, each in module.named_modules() if isinstance(each, FrozenLayer)}
