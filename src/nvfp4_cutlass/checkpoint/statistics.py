"""Recognizes what calibration measured of activations and of the key-value cache.

A quantizer divides by such a scale and multiplies by it again, so a model that leaves those values
in 16 bits can do without it. Producers spell the names in many ways, but all of them name what was
measured and the statistic.
"""

import re
import warnings
from collections.abc import Container, Iterable, Sequence

from .files import Checkpoint

_SCALE = r"(global_)?(scales?|scaling_factors?)(_2|_inv)?"
_RANGE = r"a?(max|min)|absmax|(max|min)_vals?"
# A dot comes only after an observer's name: "query.scale" may belong to a layer named query.
_STATISTIC = rf"(_+|_(quantizer|observer)[._]+)({_SCALE}|{_RANGE}|zero_points?|offset)$"
_ATTENTION = r"[qkv]|kv|query|key|value|prob|softmax"
_ACTIVATIONS = r"input|output|act|activations?"

_OF_CACHE = re.compile(
    rf"(^|\.)({_ATTENTION})(_cache|_output)?{_STATISTIC}|_bmm_quantizer\.\w+$"
    # These are the offsets of ModelOpt's affine cache. Elsewhere, such a name is a real bias.
    r"|_proj\w*\.[kv]_bias$"
)
_OF_ACTIVATIONS = re.compile(rf"[._](({_ACTIVATIONS}){_STATISTIC}|scale_(input|output)$|amax$)")


def is_cache_calibration(key: str) -> bool:
    """Returns whether the tensor serves to quantize the key-value cache or attention's operands."""
    return bool(_OF_CACHE.search(key))


def is_calibration(key: str, shape: Sequence[int] = (), channels: Container[int] = ()) -> bool:
    """Returns whether the tensor serves only to quantize activations or the cache.

    `channels` has the numbers of inputs and outputs of the tensor's layer. A scale with an entry
    for each does not count: its inverse may have been folded into the weight, as SmoothQuant's is,
    and then the layer is wrong without it.
    """
    if is_cache_calibration(key):
        return True
    is_per_channel = any(size > 1 and size in channels for size in shape[-1:])
    if is_per_channel and not re.search(rf"[._]({_RANGE})$", key):
        return False
    return bool(_OF_ACTIVATIONS.search(key))


def warn_of_cache_calibration(checkpoint: Checkpoint, unused_keys: Iterable[str]) -> None:
    if key := next(filter(is_cache_calibration, unused_keys), None):
        warnings.warn(
            f"{checkpoint.path}: the key-value cache is not quantized, so {key!r} and the other "
            "cache scales go unused",
            stacklevel=3,
        )
