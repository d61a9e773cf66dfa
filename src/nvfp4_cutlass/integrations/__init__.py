"""Other libraries' interfaces. Those libraries are imported only on use."""

import importlib.util
from typing import Any, TypeVar

import torch

from ..checkpoint.files import PathLike
from ..checkpoint.layers import Device
from ..nn import convert

Model = TypeVar("Model")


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
        activations: "16bit", or "nvfp4" to quantize the input of each NVFP4 layer too.
        keywords: those of transformers' from_pretrained.
    """
    _require_transformers("from_pretrained")
    from .pretrained import load

    return load(name_or_path, device, dtype, activations, keywords)


def register_transformers() -> None:
    """From now on, transformers loads FP4 checkpoints through us, and others as before."""
    _require_transformers("register_transformers")
    from .registration import register

    register()


def optimize(model: Model) -> Model:
    """Makes the model's own generate() replay one CUDA graph for each token. In place.

    The first generate() for a batch size compiles and captures. Whatever cannot be sped up runs as
    before, with a PerformanceWarning that says why.
    """
    _require_transformers("optimize")
    from .generation import hooks

    hooks.optimize(model)
    return model


def _require_transformers(function: str) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ImportError(
            f"{function} needs transformers: pip install 'nvfp4-cutlass[transformers]'"
        )


def _after_quantizing(model: torch.nn.Module) -> None:
    is_known = any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)
    if is_known and getattr(model, "hf_quantizer", None) is None:
        from .quantizer import adopt

        adopt(model)


convert.AFTER_QUANTIZING.append(_after_quantizing)
