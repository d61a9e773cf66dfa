"""Chooses the class for a folder of diffusers', then calls that class's loader."""

from pathlib import Path
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights

from ...checkpoint import comfyui
from ...checkpoint.files import Checkpoint, read_json
from ...checkpoint.limits import check_counts
from ...checkpoint.settings import SECTIONS
from ..arguments import Loading, layout_choices
from .placement import of_folder
from .quantizer import Config, Request


def load(loading: Loading, keywords: dict[str, Any]) -> Any:
    files = loading.files
    request = Request(loading.device, loading.activations, layout_choices(keywords))
    model_class, _ = _architecture(files.folder)
    files.check_declarations()
    # This downloads the weights, and says what is wrong with a file more clearly than diffusers.
    files.checkpoint(keywords.get("variant"))
    ours = {"dtype": loading.dtype, "quantization_config": Config(request), "use_safetensors": True}
    return model_class.from_pretrained(str(files.folder), **keywords | ours)


def skeleton(folder: Path) -> Any:
    """Returns the model that a folder's config.json describes, without weights."""
    model_class, config = _architecture(folder)
    try:
        with init_empty_weights():
            return model_class.from_config({k: config[k] for k in config.keys() - SECTIONS}).eval()
    except (KeyError, TypeError, ZeroDivisionError, RuntimeError) as error:
        raise ValueError(f"{folder / 'config.json'}: {model_class.__name__}: {error!r}") from error


def check_loadable(checkpoint: Checkpoint) -> str:
    """Raises what from_pretrained would before it reads a weight, or returns the class's name."""
    model = skeleton(checkpoint.folder)
    of_folder(model, comfyui.normalized(checkpoint))
    return type(model).__name__


def _architecture(folder: Path) -> tuple[Any, dict[str, Any]]:
    config = read_json(file := folder / "config.json")
    check_counts(file, config)
    named = getattr(diffusers, str(config["_class_name"]), None)
    if not isinstance(named, type) or not issubclass(named, torch.nn.Module):
        raise ValueError(
            f"{file}: diffusers {diffusers.__version__} has no model {config['_class_name']!r}. "
            "Upgrade it; code from a checkpoint is never run"
        )
    return named, config
