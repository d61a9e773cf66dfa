"""ModelOpt and ComfyUI use the same names, but differ in nibble order and scale layout."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..formats.codes import BLOCK_BYTES
from ..formats.scale_layout import tile_counts
from .files import Checkpoint
from .settings import is_by_modelopt
from .survey import Stored

DATA_PARTS = {
    "modelopt": "weight",
    "compressed-tensors": "weight_packed",
    "torchao": "_weight_qdata",
    "comfyui": "weight",
}
_LAYOUTS = ("linear", "blocked")


class Dialect(NamedTuple):
    swaps_nibbles: bool = False
    layout: str = "linear"


def scale_shape(layout: str, rows: int, row_bytes: int) -> tuple[int, int]:
    if layout == "linear":
        return rows, row_bytes // BLOCK_BYTES
    down, across = tile_counts(rows, row_bytes // BLOCK_BYTES)
    return 128 * down, 4 * across


def check_choices(format: str, layout: str) -> None:
    for name, value, choices in (("format", format, DATA_PARTS), ("layout", layout, _LAYOUTS)):
        if value not in ("auto", *choices):
            raise ValueError(f"{name} must be one of auto, {', '.join(choices)}; got {value!r}")


def detect(
    checkpoint: Checkpoint,
    declared: Mapping[str, Any],
    weights: Sequence[Stored],
    format: str = "auto",
    layout: str = "auto",
) -> Dialect:
    """Never guesses: where the file does not tell, it asks."""
    doubtful = [w for w in weights if w.kind == "NVFP4" and w.data_part == "weight"]
    if not doubtful or format not in ("auto", "modelopt", "comfyui"):
        return Dialect()
    # ModelOpt's diffusers export borrows ComfyUI's header entry, and adds one of its own.
    is_diffusers = "quantization_config" in checkpoint.metadata
    is_marked = any("comfy_quant" in weight.keys for weight in doubtful) or (
        "_quantization_metadata" in checkpoint.metadata and not is_diffusers
    )
    if format == "modelopt" and is_marked:
        raise ValueError(f"{doubtful[0].where}: is marked as ComfyUI's, but format is 'modelopt'")
    fitting = [each for each in _LAYOUTS if all(_fits(weight, each) for weight in doubtful)]
    if format == "auto" and (is_marked or not is_diffusers):
        format = "comfyui" if is_marked or fitting == ["blocked"] else "modelopt"
        if len(fitting) > 1 and not is_marked and not is_by_modelopt(declared):
            raise ValueError(
                f"{doubtful[0].where}: ModelOpt or ComfyUI could have written it, and they order "
                "the values differently. Pass format='modelopt' or format='comfyui' to "
                "load_layers, or put ModelOpt's hf_quant_config.json beside the file"
            )
    if layout != "auto":
        return Dialect(format == "comfyui", layout)
    if format == "comfyui":
        return Dialect(True, "blocked")
    if is_diffusers and len(fitting) > 1:
        raise ValueError(
            f"{doubtful[0].where}: ModelOpt may have swizzled its scales, and the file does not "
            "say. Pass format='modelopt' to load_layers, with layout='blocked' if it was exported "
            "with enable_swizzle_layout, and layout='linear' if not"
        )
    return Dialect(False, "blocked" if fitting == ["blocked"] else "linear")


def _fits(weight: Stored, layout: str) -> bool:
    if len(weight.shape) != 2 or "weight_scale" not in weight.entries:
        return layout == "linear"  # stacked experts, or damage that the adapter names
    return weight.entries["weight_scale"].shape == scale_shape(layout, *weight.shape)
