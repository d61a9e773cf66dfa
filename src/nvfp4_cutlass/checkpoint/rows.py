"""Joins stored weights along their rows, and takes rows out of one. No value changes."""

from collections.abc import Sequence

import torch

from ..formats import fp8
from ..formats.fp8 import FP8Tensor
from ..formats.joining import cat
from ..formats.tensor import NVFP4Tensor
from .parsers import Parts


def check_joinable(pieces: Sequence[Parts]) -> None:
    """Raises ValueError if the shapes and formats show that one layer cannot hold the pieces."""
    aspects: dict[str, set[object]] = {
        "format": {type(piece.weight) for piece in pieces},
        "number of inputs": {piece.weight.shape[1:] for piece in pieces},
        "having a pre_quant_scale": {piece.pre_quant_scale is None for piece in pieces},
    }
    for aspect, values in aspects.items():
        if len(values) > 1:
            raise ValueError(f"the parts that transformers joins into it differ in {aspect}")


def join_rows(pieces: Sequence[Parts]) -> Parts:
    """Returns one matrix with the rows of all the pieces, and without their biases."""
    if len(pieces) == 1:
        return pieces[0]
    smoothing = [piece.pre_quant_scale for piece in pieces if piece.pre_quant_scale is not None]
    if not all(torch.equal(each, smoothing[0]) for each in smoothing):
        raise ValueError("the parts that transformers joins into it differ in pre_quant_scale")
    weights = [piece.weight for piece in pieces]
    eight_bit = [weight for weight in weights if isinstance(weight, FP8Tensor)]
    four_bit = [weight for weight in weights if isinstance(weight, NVFP4Tensor)]
    # The pieces read one input, and the largest of their scales saturates for none of them.
    calibrated = [piece.input_scale for piece in pieces if piece.input_scale is not None]
    return Parts(
        fp8.cat(eight_bit) if eight_bit else _with_fewest_global_scales(cat(four_bit)),
        torch.stack(calibrated).amax(0) if calibrated else None,
        pieces[0].pre_quant_scale,
        is_meant_to_quantize=all(piece.is_meant_to_quantize for piece in pieces),
    )


def select_rows(parts: Parts, rows: torch.Tensor | slice) -> Parts:
    """Returns a copy of these rows of a matrix and of its bias."""
    weight = parts.weight
    index = torch.arange(weight.shape[0], device=weight.device)[rows]
    if isinstance(weight, FP8Tensor):
        weight = weight.rows(index).with_fewest_scales()
    else:
        scale = 1.0 if weight.global_scale is None else weight.global_scale
        by_row = torch.as_tensor(scale, device=weight.device).flatten().expand(weight.shape[0])
        data, bits = weight.data.view(torch.uint8), weight.to_layout("linear").scales
        taken = NVFP4Tensor(data[index], bits.view(torch.uint8)[index], by_row[index])
        weight = _with_fewest_global_scales(taken)
    return parts._replace(weight=weight, bias=None if parts.bias is None else parts.bias[index])


def _with_fewest_global_scales(weight: NVFP4Tensor) -> NVFP4Tensor:
    scale = torch.as_tensor(weight.global_scale)
    if (scale != scale[:1]).any():
        return weight
    return NVFP4Tensor(weight.data, weight.scales, scale[:1].clone())
