"""load_layers."""

import warnings
from collections import defaultdict
from typing import cast

import torch

from ..nn.linear import NVFP4Linear
from . import dialect, settings
from .files import Checkpoint, PathLike
from .reader import Reader, linear_of
from .refusals import Refusals, some_of
from .survey import FP4_KINDS, Stored, survey, warn_of_cache_calibration

Device = torch.device | str | int


def load_layers(
    path: PathLike, *, format: str = "auto", layout: str = "auto", device: Device = "cpu"
) -> dict[str, NVFP4Linear]:
    """The NVFP4 and MXFP4 layers of a safetensors file, an index of shards or a folder, by name.

    The layers take 16-bit activations, and keep any calibrated input scale for
    `layer.activations = "nvfp4"`. A warning names the quantized weights that are left out.

    Args:
        format: "auto", "modelopt", "compressed-tensors", "torchao" or "comfyui".
        layout: of ModelOpt's block scales, where the file does not tell: "linear" or "blocked".
    """
    dialect.check_choices(format, layout)
    checkpoint = Checkpoint(path)
    weights = survey(checkpoint)
    reader = checked_reader(checkpoint, weights, format, layout)
    layers = {}
    left_out = defaultdict(list)
    for stored in weights:
        if reason := _why_left_out(stored):
            left_out[reason].append(stored.name)
            continue
        parts = reader.read(stored)
        layers[stored.name] = cast(NVFP4Linear, linear_of(parts, parts.bias, torch.device(device)))
    reader.warn()
    warn_of_cache_calibration(checkpoint, checkpoint.entries)
    for reason, names in left_out.items():
        warnings.warn(f"{checkpoint.path}: left out {some_of(names)}: {reason}", stacklevel=2)
    return layers


def checked_reader(
    checkpoint: Checkpoint, weights: list[Stored], format: str = "auto", layout: str = "auto"
) -> Reader:
    """Raises ValueError with every cause that the headers show."""
    if not weights:
        raise ValueError(
            f"{checkpoint.path}: holds no NVFP4 layer. Load a 16-bit model as usual, then call "
            "quantize_model"
        )
    wanted = [stored for stored in weights if not _why_left_out(stored)]
    declared = settings.declarations(checkpoint.folder, checkpoint.metadata)
    settings.forget_layers(declared, (stored.name for stored in weights if _why_left_out(stored)))
    refusals = Refusals(checkpoint.folder)
    refusals.add(*settings.unsupported(declared))
    try:
        spoken = dialect.detect(checkpoint, declared, wanted, format, layout)
        reader = Reader(checkpoint, spoken, declared)
    except ValueError as error:
        refusals.add(str(error))
        refusals.raise_if_any()
    for stored in wanted or weights:
        try:
            _check_wanted(stored, format)
            reader.outline(stored)
        except ValueError as error:
            refusals.add_layer(stored.where, error)
    refusals.raise_if_any()
    return reader


def _why_left_out(stored: Stored) -> str | None:
    if stored.kind not in FP4_KINDS:
        return f"its format is {stored.kind}, not NVFP4"
    if len(stored.shape) > 2:
        return "only from_pretrained loads stacked mixture-of-experts weights"
    return None


def _check_wanted(stored: Stored, format: str) -> None:
    if reason := _why_left_out(stored):
        raise ValueError(reason)
    if format != "auto" and stored.data_part not in (None, dialect.DATA_PARTS[format]):
        raise ValueError(
            f"it has a {stored.data_part}, where {format} has a {dialect.DATA_PARTS[format]}"
        )
