"""Connects our layers to other libraries, which are imported only on use."""

import importlib.util
from typing import Any

import torch

from ..checkpoint.files import PathLike
from ..checkpoint.layers import Device


def from_pretrained(
    name_or_path: PathLike,
    *,
    device: Device | None = None,
    dtype: torch.dtype | str | None = None,
    activations: str = "16bit",
    **keywords: Any,
) -> Any:
    """Loads an NVFP4 or MXFP4 checkpoint as a transformers model, in eval mode.

    Args:
        name_or_path: a folder, or a model's name on the Hugging Face Hub.
        device: without this or a `device_map`, the current GPU, or else the CPU.
        dtype: of the activations and the unquantized weights. By default, or with "auto", the
            checkpoint's, but bf16 in place of fp32 on a GPU.
        activations: "16bit"; "nvfp4" to quantize the input of each NVFP4 layer too; or
            "checkpoint" for each layer as its producer meant it.
        keywords: those of transformers' from_pretrained.
    """
    require_transformers("from_pretrained")
    from .transformers.pretrained import load

    return load(name_or_path, device, dtype, activations, keywords)


def register_transformers() -> None:
    """From now on, transformers loads FP4 checkpoints through us, and others as before."""
    require_transformers("register_transformers")
    from .transformers.registration import register

    register()


def require_transformers(function: str) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ImportError(
            f"{function} needs transformers: pip install 'nvfp4-cutlass[transformers]'"
        )


def transformers_models(model: torch.nn.Module) -> dict[str, Any]:
    """Returns the transformers models in `model` by name, outer ones first, without an import."""
    return {
        name: module
        for name, module in model.named_modules()
        if any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)
    }


def is_peft(module: torch.nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def unwrapped(model: Any) -> Any:
    """Returns the model inside any wrappers of torch.compile and data parallelism."""
    while True:
        if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in getattr(model, "_modules", ()):
            model = model._orig_mod
        else:
            return model
