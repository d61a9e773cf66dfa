"""Has a parser for each producer, which turns its tensors into a weight and its other scales."""

import json
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from ..formats import mxfp4
from ..formats.codes import BLOCK, BLOCK_BYTES
from ..formats.fp8 import FP8Tensor
from ..formats.scale_layout import from_blocked
from ..formats.tensor import NVFP4Tensor
from ..nn.checks import check_format_version
from ..nn.holder import Weight
from . import damage, four_over_six
from .dialect import Dialect, padded_scale_shape, scale_shape
from .producers import COMPRESSED_TENSORS, MODELOPT, TORCHAO
from .settings import unsupported

ROW_PADDING = 16  # ComfyUI, and ModelOpt on request, pad a weight's rows to a multiple of this.


class Stacking(NamedTuple):
    """Describes what the shapes of stacked experts do not show of their layout."""

    is_transposed: bool = False  # Only FP8 needs this, since FP4's scales show it.
    is_interleaved: bool = False  # The rows of gate and up alternate, and do not lie in halves.


class Parts(NamedTuple):
    weight: Weight
    input_scale: torch.Tensor | None = None
    pre_quant_scale: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    rounding: float = 0.0  # This is the most that parsing changed any value.
    is_meant_to_quantize: bool = False  # The producer meant the layer's input to be quantized.


# This is what the checkpoint says of one weight, besides its tensors.
Description = str | four_over_six.Encoding | None


class Source:
    """Hands one weight's tensors to a parser, and keeps those left over so that none is ignored.

    With meta tensors, a parser checks all that shapes and types can show.
    """

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        dialect: Dialect,
        stacking: Stacking,
        description: Description,
    ) -> None:
        self.left = dict(tensors)
        self.dialect, self.stacking, self.description = dialect, stacking, description
        self.bias = self.optional("bias")

    def optional(self, part: str) -> torch.Tensor | None:
        return self.left.pop(part, None)

    def required(self, *names: str) -> torch.Tensor:
        """Takes out and returns the first part that has one of these names."""
        for name in names:
            if name in self.left:
                return self.left.pop(name)
        raise ValueError(f"{names[0]} is missing")

    def codes_and_scales(
        self, data_part: str, *scale_parts: str
    ) -> tuple[torch.Tensor, torch.Tensor]:
        data, scales = self.required(data_part).view(torch.uint8), self.required(*scale_parts)
        if data.ndim == scales.ndim == 3 and data.shape[1] != scales.shape[1]:
            return data.mT.contiguous(), scales.mT.contiguous()  # They were [E, K / 2, N].
        return data, scales

    def linear_scales(self, data: torch.Tensor, scales: torch.Tensor, layout: str) -> torch.Tensor:
        """Returns a scale for every 16 codes. A larger block's is repeated, which is exact."""
        *lead, rows, row_bytes = data.shape
        is_padded = scales.shape == padded_scale_shape(layout, rows, row_bytes)
        if self.dialect.pads_scales and is_padded and not lead and row_bytes % BLOCK_BYTES == 0:
            if layout == "blocked":
                scales = from_blocked(scales.flatten(), rows, scales.shape[-1])
            return scales[:, : row_bytes // BLOCK_BYTES].contiguous()
        for block in self.dialect.block_sizes:
            shape = (*lead, *scale_shape(layout, rows, row_bytes, block))
            # Bytes with one for each larger block could as well be MXFP4's powers of two.
            is_plausible = block == BLOCK or scales.dtype == torch.float8_e4m3fn
            if scales.shape == shape and is_plausible and 2 * row_bytes % block == 0:
                if layout == "blocked":
                    scales = from_blocked(scales.flatten(), rows, 2 * row_bytes // block)
                return scales if block == BLOCK else scales.repeat_interleave(block // BLOCK, -1)
        if row_bytes % BLOCK_BYTES:
            raise ValueError(f"it has {2 * row_bytes} inputs, which is no multiple of 16")
        raise ValueError(
            f"weight_scale must have shape {list(shape)}, got {list(scales.shape)}. Blocks of more "
            "than 16 values need e4m3 scales, and a group_size in the config"
        )

    def comfyui_format(self) -> object:
        """Returns the format that ComfyUI's marker names, if there is one and it has been read."""
        if (marker := self.optional("comfy_quant")) is None or marker.is_meta:
            return None
        settings = json.loads(bytes(marker.view(torch.uint8).tolist()))
        if causes := unsupported({"comfy_quant": settings}):
            raise ValueError(causes[0])
        return settings.get("format") if isinstance(settings, dict) else settings

    def global_scale(self, part: str, data: torch.Tensor) -> torch.Tensor:
        return self.by_row(part, self.required(part).float(), data)

    def by_row(self, part: str, scale: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
        """Returns a scale for matrices, halves or rows with one axis for each of data's but K."""
        if data.ndim != 3:
            return scale.flatten()
        count, rows = data.shape[:2]
        if scale.numel() == 1:
            return scale.view(1, 1)
        if scale.shape[0] != count:
            raise ValueError(f"{part} must be for {count} experts, got shape {list(scale.shape)}")
        scale = scale.reshape(count, -1)
        if scale.shape[1] != 2:
            return scale
        # The gate has one scale, and up has the other.
        if self.stacking.is_interleaved:
            return scale.repeat(1, rows // 2)
        return scale.repeat_interleave(rows // 2, 1)


def _modelopt_or_comfyui(source: Source) -> Parts:
    if (named := source.comfyui_format()) not in (None, "nvfp4"):
        raise ValueError(f"comfy_quant says {named}, so its format is not NVFP4")
    data, scales = source.codes_and_scales(MODELOPT.codes, MODELOPT.block_scales)
    scales = source.linear_scales(data, scales, source.dialect.layout)
    if data.ndim == 2:
        # Rows may be padded to 16, and only a bias tells how many there were.
        rows = len(data) if source.bias is None else source.bias.numel()
        if len(data) % ROW_PADDING == 0 and 0 < len(data) - rows < ROW_PADDING:
            data, scales = data[:rows], scales[:rows]
    if source.dialect.swaps_nibbles:
        data = (data << 4) | (data >> 4)
    weight = NVFP4Tensor(data, scales, source.global_scale(MODELOPT.global_scale, data))
    return Parts(weight, source.optional(MODELOPT.input_scale), source.optional("pre_quant_scale"))


def _compressed_tensors(source: Source) -> Parts:
    names = COMPRESSED_TENSORS
    data, scales = source.codes_and_scales(names.codes, names.block_scales)
    scales = source.linear_scales(data, scales, "linear")
    weight = NVFP4Tensor(data, scales, 1 / source.global_scale(names.global_scale, data))
    divisor = source.optional(names.input_scale)
    return Parts(weight, None if divisor is None else 1 / divisor.float())


def _torchao(source: Source) -> Parts:
    data, scales = source.codes_and_scales(TORCHAO.codes, TORCHAO.block_scales)
    # torchao may do without a global scale, and then its metadata lists none.
    metadata = source.description
    has_none = isinstance(metadata, str) and '"per_tensor_scale"' not in metadata
    global_scale = (source.optional if has_none else source.required)(TORCHAO.global_scale)
    # Its blocked shape never equals the linear one.
    is_linear = scales.shape == (*data.shape[:-1], data.shape[-1] // BLOCK_BYTES)
    weight = NVFP4Tensor(data, scales, global_scale, "linear" if is_linear else "blocked")
    return Parts(weight, source.optional(TORCHAO.input_scale))


def _four_over_six(source: Source) -> Parts:
    encoding = source.description
    assert isinstance(encoding, four_over_six.Encoding)
    source.optional(four_over_six.METADATA_PART)
    data, flat = source.codes_and_scales(four_over_six.DATA_PART, "quantized_weight_scale_factors")
    if not encoding.is_blocked and flat.numel() * BLOCK_BYTES == data.numel():
        flat = flat.reshape(len(data), -1)
    padded = NVFP4Tensor(data, flat, layout="blocked" if encoding.is_blocked else "linear")
    scales = padded.to_layout("linear").scales[: encoding.rows, : encoding.columns // BLOCK]
    data = data[: encoding.rows, : encoding.columns // 2]
    global_scale = source.global_scale("quantized_weight_amax", data) / encoding.amax_divisor
    return Parts(NVFP4Tensor(data.contiguous(), scales.contiguous(), global_scale))


def _state_dict(source: Source) -> Parts:
    check_format_version(source.required("format_version"))
    data, scales = source.codes_and_scales("weight_data", "weight_scales")
    weight = NVFP4Tensor(data, scales, source.required("weight_global_scale"))
    return Parts(weight, source.optional("input_scale"), source.optional("pre_quant_scale"))


def _mxfp4(source: Source) -> Parts:
    if (blocks := source.optional("blocks")) is not None:  # gpt-oss stores [E, N, K / 32, 16].
        data, scales = blocks.view(torch.uint8).flatten(-2), source.required("scales")
    else:
        data_part = "weight_packed" if "weight_packed" in source.left else "weight"
        data, scales = source.codes_and_scales(data_part, "weight_scale", "scale")
    weight, rounding = mxfp4.convert(data, scales)
    if not data.is_meta:
        damage.check_mxfp4(data, scales.view(torch.uint8))
    return Parts(weight, rounding=rounding)


def _fp8(source: Source) -> Parts:
    if "weight_fp8" in source.left:
        check_format_version(source.required("format_version"))
    if (named := source.comfyui_format()) not in (None, "float8_e4m3fn"):
        raise ValueError(f"comfy_quant says {named}, which is not supported")
    data = source.required("weight_fp8", "weight").view(torch.uint8)
    # Despite their names, the inverses multiply too.
    scale = source.required("weight_scale", "weight_scale_inv", "scale_inv", "scale")
    if scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    if scale.dtype == torch.float8_e8m0fnu and source.dialect.layout == "blocked":
        raise ValueError("it is MXFP8 in a file with blocked scales, which is not supported")
    scale, lead = scale.float(), data.shape[:-2]
    if source.stacking.is_transposed:
        data, scale = data.mT.contiguous(), scale.mT if scale.ndim == 3 else scale
    if scale.numel() == 1:
        scale = scale.view(1, 1).expand(*lead, 1, 1)
    elif scale.ndim == 4 and not lead:  # ModelOpt's blocks are [down, 1, across, 1]
        scale = scale.squeeze((1, 3))
    elif scale.ndim < data.ndim:
        scale = source.by_row("its FP8 scale", scale, data)[..., None]
        if scale.shape[-2] not in (1, data.shape[-2]):
            raise ValueError(
                f"it has {scale.shape[-2]} FP8 scales, which is neither one nor one for each of "
                f"its {data.shape[-2]} rows"
            )
    weight = FP8Tensor(data, scale.contiguous())
    weight.check_shapes()
    return Parts(weight, source.optional("input_scale"))


Parser = Callable[[Source], Parts]
BY_KIND: dict[str, Parser] = {"MXFP4": _mxfp4, "FP8": _fp8}
BY_DATA_PART: dict[str, Parser] = {
    MODELOPT.codes: _modelopt_or_comfyui,
    COMPRESSED_TENSORS.codes: _compressed_tensors,
    TORCHAO.codes: _torchao,
    four_over_six.DATA_PART: _four_over_six,
    "weight_data": _state_dict,
}
