"""Puts NVFP4Linear layers into a model."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch

from ..formats.dtypes import kind_of
from ..ops.arguments import check_mode
from .checks import check_quantizable
from .linear import NVFP4Linear

Model = TypeVar("Model", bound=torch.nn.Module)

# How the library that made a model learns of its new layers.
AFTER_QUANTIZING: list[Callable[[torch.nn.Module], None]] = []


def quantize_model(
    model: Model, *, ignore: Iterable[str] = ("lm_head",), activations: str = "16bit"
) -> Model:
    """Replaces each torch.nn.Linear of `model` by an NVFP4Linear, in place, and returns `model`.

    `ignore` holds names or globs of modules to leave alone, with all that is inside them. A name
    may lack its leading parts. If any other layer cannot be quantized, nothing is changed.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {kind_of(model)}")
    if isinstance(model, torch.nn.Linear):
        raise TypeError("model is a single layer; use NVFP4Linear.from_linear")
    check_mode(activations)
    patterns = [ignore] if isinstance(ignore, str) else list(ignore)
    # Names only, so that each float weight is freed as soon as it is replaced.
    names_by_layer: dict[int, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns):
            continue
        try:
            if _needs_quantizing(name, module):
                names_by_layer.setdefault(id(module), []).append(name)
        except (TypeError, ValueError) as error:
            raise type(error)(
                f"layer {name!r}: {error}. Add it to ignore to leave it as it is"
            ) from None
    if not names_by_layer:
        raise ValueError(f"model has no float torch.nn.Linear outside ignore={patterns}")
    for names in names_by_layer.values():
        linear: Any = model.get_submodule(names[0])
        layer = NVFP4Linear.from_linear(linear, activations=activations)
        for name in names:
            _replace_layer(model, name, layer)
    for listener in AFTER_QUANTIZING:
        listener(model)
    return model


def _needs_quantizing(name: str, module: torch.nn.Module) -> bool:
    if name.endswith("experts") and any(p.ndim > 2 for p in module.parameters(recurse=False)):
        raise ValueError("mixture-of-experts weights are not supported")
    if not isinstance(module, torch.nn.Linear) or isinstance(module, NVFP4Linear):
        return False
    if type(module) is not torch.nn.Linear:
        raise TypeError(f"a {type(module).__name__} may compute something other than a Linear")
    check_quantizable(module)
    return True


def _replace_layer(model: Any, name: str, layer: NVFP4Linear) -> None:
    model.set_submodule(name, layer)
    # transformers would otherwise tie a quantized head to the embedding again.
    if hasattr(model, "get_output_embeddings") and model.get_output_embeddings() is layer:
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False
        getattr(model, "all_tied_weights_keys", {}).pop(f"{name}.weight", None)
