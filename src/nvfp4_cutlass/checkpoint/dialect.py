"""Works out how a checkpoint lays out NVFP4 where the tensors' names do not say.

ModelOpt and ComfyUI use the same names, but differ in nibble order and scale layout. SGLang's tools
write ModelOpt's names in either order and layout, and declare which in the config.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..formats.codes import BLOCK
from ..formats.scale_layout import tile_counts
from .files import Checkpoint
from .producers import BY_FORMAT
from .settings import declared_values, is_by_modelopt
from .survey import FP4_KINDS, Stored

_LAYOUTS = ("linear", "blocked")
_LOADERS = "load_layers or to a diffusion model's loader"


class Dialect(NamedTuple):
    swaps_nibbles: bool = False
    layout: str = "linear"
    block_sizes: tuple[int, ...] = (BLOCK,)  # The likeliest size comes first.
    pads_scales: bool = False  # ModelOpt's diffusers export may pad their columns to 16.


def scale_shape(layout: str, rows: int, row_bytes: int, block: int = BLOCK) -> tuple[int, int]:
    if layout == "linear":
        return rows, 2 * row_bytes // block
    down, across = tile_counts(rows, 2 * row_bytes // block)
    return 128 * down, 4 * across


def padded_scale_shape(layout: str, rows: int, row_bytes: int) -> tuple[int, int]:
    height, width = scale_shape(layout, rows, row_bytes)
    return height, width + -width % 16


def declared_order(declared: Mapping[str, Any]) -> tuple[bool | None, str | None]:
    """Returns whether nibbles are swapped, and the scales' layout. Each is None if undeclared."""
    swaps = _setting(declared, "swap_weight_nibbles", {False: False, True: True})
    if swaps is None:  # SGLang then falls back on the next setting.
        swaps = _setting(declared, "checkpoint_uses_packed_qkv", {False: None, True: True})
    layouts = {"linear": "linear", "swizzled": "blocked"}
    return swaps, _setting(declared, "checkpoint_weight_scale_layout", layouts)


def _setting(declared: Mapping[str, Any], name: str, meanings: Mapping[Any, Any]) -> Any:
    values = declared_values(declared, name)
    if len(values) > 1 or any(value not in meanings for value in values):
        raise ValueError(
            f"{name} must be one of {json.dumps(list(meanings))}, and the same wherever it is "
            f"set; got {', '.join(map(json.dumps, values))}"
        )
    return meanings[values[0]] if values else None


def check_choices(format: str, layout: str) -> None:
    for name, value, choices in (("format", format, BY_FORMAT), ("layout", layout, _LAYOUTS)):
        if value not in ("auto", *choices):
            raise ValueError(f"{name} must be one of auto, {', '.join(choices)}; got {value!r}")


def detect(
    checkpoint: Checkpoint,
    declared: Mapping[str, Any],
    weights: Sequence[Stored],
    format: str = "auto",
    layout: str = "auto",
) -> Dialect:
    """Returns the checkpoint's dialect. Raises ValueError where that would take a guess."""
    sizes = [size for size in declared_values(declared, "group_size") if isinstance(size, int)]
    blocks = (*sorted(size for size in sizes if size > 0 and size % BLOCK == 0), BLOCK)
    swaps, declared_layout = declared_order(declared)
    is_rearranged = swaps or declared_layout == "blocked"
    for weight in weights if is_rearranged else ():
        is_declared_for = weight.kind in FP4_KINDS and weight.data_part != "weight_data"
        if is_declared_for and not (weight.has_modelopts_names and len(weight.shape) == 2):
            raise ValueError(
                f"{weight.where}: the settings declare swapped nibbles or swizzled scales, which "
                "are supported only for NVFP4 matrices under ModelOpt's names"
            )
    doubtful = [weight for weight in weights if weight.has_modelopts_names]
    if not doubtful or format not in ("auto", "modelopt", "comfyui"):
        return Dialect(block_sizes=blocks)
    if layout == "auto" and format != "comfyui":
        layout = declared_layout or layout
    # ModelOpt's diffusers export borrows ComfyUI's header entry, and adds one of its own.
    is_diffusers = "quantization_config" in checkpoint.metadata
    is_marked = any("comfy_quant" in weight.keys for weight in doubtful) or (
        "_quantization_metadata" in checkpoint.metadata and not is_diffusers
    )
    where = doubtful[0].where
    if format == "modelopt" and is_marked:
        raise ValueError(f"{where}: is marked as ComfyUI's, but format is 'modelopt'")
    if format == "auto" and is_marked and (swaps is False or declared_layout == "linear"):
        raise ValueError(
            f"{where}: is marked as ComfyUI's, but the settings declare another order of nibbles "
            "or scales. Correct them, or pass format='comfyui'"
        )
    pads_scales = is_diffusers and blocks[0] == BLOCK
    fitting = [e for e in _LAYOUTS if all(_fits(w, e, blocks, pads_scales) for w in doubtful)]
    if format == "auto" and is_marked:
        format = "comfyui"
    elif format == "auto" and not is_diffusers and (swaps, declared_layout) == (None, None):
        format = "comfyui" if fitting == ["blocked"] else "modelopt"
        if len(fitting) > 1 and not is_by_modelopt(declared):
            raise ValueError(
                f"{where}: ModelOpt or ComfyUI could have written it, and they order the values "
                f"differently. Pass format='modelopt' or format='comfyui' to {_LOADERS}, or put "
                "ModelOpt's hf_quant_config.json beside the file"
            )
    if layout == "auto" and format != "comfyui" and is_diffusers and len(fitting) > 1:
        raise ValueError(
            f"{where}: ModelOpt may have swizzled its scales, and the file does not say. Pass "
            f"format='modelopt' to {_LOADERS}, with layout='blocked' if it was exported with "
            "enable_swizzle_layout, and layout='linear' if not"
        )
    if layout == "auto":
        layout = "blocked" if format == "comfyui" or fitting == ["blocked"] else "linear"
    return Dialect(format == "comfyui" or bool(swaps), layout, blocks, pads_scales)


def _fits(weight: Stored, layout: str, blocks: Sequence[int], pads_scales: bool) -> bool:
    if len(weight.shape) != 2 or "weight_scale" not in weight.entries:
        return layout == "linear"  # These are stacked experts, or damage that the parser names.
    (rows, row_bytes), shape = weight.shape, weight.entries["weight_scale"].shape
    if pads_scales and shape == padded_scale_shape(layout, rows, row_bytes):
        return True
    return any(shape == scale_shape(layout, rows, row_bytes, block) for block in blocks)
