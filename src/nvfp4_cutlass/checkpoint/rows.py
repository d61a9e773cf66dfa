"""Joins stored weights along their rows, and takes rows or padding out. No value changes."""

from collections.abc import Sequence

import torch

from ..formats import fp8
from ..formats.codes import BLOCK
from ..formats.fp8 import FP8Tensor
from ..formats.joining import cat
from ..formats.tensor import NVFP4Tensor
from .parsers import ROW_PADDING, Parts


def check_joinable(pieces: Sequence[Parts]) -> None:
    """Raises ValueError if the shapes and formats show that one layer cannot hold the pieces."""
    aspects: dict[str, set[object]] = {
        "format": {type(piece.weight) for piece in pieces},
        "number of inputs": {piece.weight.shape[1:] for piece in pieces},
        "having a pre_quant_scale": {piece.pre_quant_scale is None for piece in pieces},
    }
    for aspect, values in aspects.items():
        if len(values) > 1:
            raise ValueError(f"the parts that are joined into it differ in {aspect}")


def join_rows(pieces: Sequence[Parts]) -> Parts:
    """Returns one matrix with the rows of all the pieces, and without their biases."""
    if len(pieces) == 1:
        return pieces[0]
    smoothing = [piece.pre_quant_scale for piece in pieces if piece.pre_quant_scale is not None]
    if not all(torch.equal(each, smoothing[0]) for each in smoothing):
        raise ValueError("the parts that are joined into it differ in pre_quant_scale")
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
    return parts._replace(
        weight=weight,
        bias=None if parts.bias is None else parts.bias[index],
        input_scale=None if parts.input_scale is None else parts.input_scale.clone(),
    )


def is_padded(shape: Sequence[int], wanted: Sequence[int]) -> bool:
    """Returns whether ComfyUI or ModelOpt may have stored a matrix of the wanted shape in `shape`.

    Both pad the rows to 16. ComfyUI pads the columns to 16, and ModelOpt may pad them to 32.
    """
    if len(shape) != 2 or len(wanted) != 2:
        return False
    (rows, k), (n, columns) = shape, wanted
    if rows not in (n, n + -n % ROW_PADDING):
        return False
    if columns % BLOCK and k == columns + -columns % BLOCK:
        raise ValueError(f"its {columns} inputs are padded to {k}, which is not supported")
    return k == columns or (columns % BLOCK == 0 and k == columns + -columns % (2 * BLOCK))


def without_padding(parts: Parts, shape: Sequence[int]) -> Parts:
    """Returns the first rows and columns of an NVFP4 matrix, if the others hold only zeros."""
    weight = parts.weight
    if list(weight.shape) == list(shape):
        return parts
    assert isinstance(weight, NVFP4Tensor)
    (n, k), data = shape, weight.data.view(torch.uint8)
    if any((padding & 0x77).any() for padding in (data[n:], data[:, k // 2 :])):
        raise ValueError(
            f"its shape contradicts config.json: the weight is {list(weight.shape)}, not "
            f"{list(shape)}, and the rest is no padding of zeros"
        )
    narrow = NVFP4Tensor(data[:, : k // 2], weight.scales[:, : k // BLOCK], weight.global_scale)
    return select_rows(parts._replace(weight=narrow), slice(n))


def _with_fewest_global_scales(weight: NVFP4Tensor) -> NVFP4Tensor:
    scale = torch.as_tensor(weight.global_scale)
    if (scale != scale[:1]).any():
        return weight
    return NVFP4Tensor(weight.data, weight.scales, scale[:1].clone())
