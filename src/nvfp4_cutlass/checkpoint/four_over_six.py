"""Reads what a Four Over Six checkpoint says of a weight outside its codes and scales."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..formats.codes import BLOCK
from .files import Checkpoint
from .survey import Stored

DATA_PART = "quantized_weight_values"
METADATA_PART = "quantized_weight_metadata"
# By each rule, a weight's largest magnitude is this code times this block scale.
_LARGEST_PRODUCTS = {
    **dict.fromkeys(("mse", "mae", "abs_max"), 6 * 256),
    "static_6": 6 * 448,
    "static_4": 4 * 448,
}


class Encoding(NamedTuple):
    rows: int  # The stored codes may be padded beyond these rows and columns.
    columns: int
    is_blocked: bool
    amax_divisor: float  # The stored amax divided by this is the global scale.


def encoding_of(stored: Stored, checkpoint: Checkpoint, declared: Mapping[str, Any]) -> Encoding:
    """Reads the weight's few bytes of metadata, and its settings in config.json."""
    settings = declared.get("config.json", {}).get("quantization_config") or {}
    if settings.get("quant_method") != "fouroversix":
        raise ValueError(
            "Four Over Six wrote it, and its values depend on the quantization_config in its "
            "config.json, which is missing"
        )
    overrides = settings.get("module_config_overrides") or {}
    for name in overrides:  # transformers may store a layer under another name than the model's.
        if not any(f"{name}.{part}" in checkpoint.entries for part in (DATA_PART, "weight")):
            raise ValueError(f"module_config_overrides names {name!r}, which is no stored layer")
    # An override replaces all of the general settings, not only those that it names.
    settings = overrides.get(stored.name, settings)
    dtype = settings.get("weight_dtype") or settings.get("dtype", "nvfp4")
    if dtype != "nvfp4":
        raise ValueError(f"its format is Four Over Six's {dtype}, which is not supported")
    rule = settings.get("weight_scale_rule") or settings.get("scale_rule", "mse")
    if rule not in _LARGEST_PRODUCTS:
        raise ValueError(f"its scale_rule is {rule!r}, not one of {', '.join(_LARGEST_PRODUCTS)}")
    adjustment = 16 / 17 if settings.get("weight_round_style") == "stochastic_unbiased" else 1

    entry = stored.entries.get(METADATA_PART)
    if entry is None or entry.shape not in ((4,), (6,)):
        raise ValueError(f"{METADATA_PART} is missing, or does not hold four or six numbers")
    rows, columns, padded_rows, padded_columns, *flags = map(int, entry.read().tolist())
    is_within = 0 < rows <= padded_rows and 0 < columns <= padded_columns
    if not is_within or stored.shape != (padded_rows, padded_columns / 2) or columns % BLOCK:
        raise ValueError(
            f"{METADATA_PART} gives the shape {[rows, columns]}, which needs K to be a multiple of "
            f"16 and does not fit codes of shape {list(stored.shape)}"
        )
    # The shorter, older metadata has no flags, and its scales are always blocked.
    return Encoding(rows, columns, not flags or flags[1] == 1, _LARGEST_PRODUCTS[rule] * adjustment)
