"""One adapter for each producer: from its tensors to a weight and its other scales."""

import json
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from ..formats import mxfp4
from ..formats.codes import BLOCK_BYTES
from ..formats.fp8 import FP8Tensor
from ..formats.tensor import NVFP4Tensor
from ..nn.checks import check_format_version
from ..nn.holder import Weight
from . import damage
from .dialect import Dialect, scale_shape
from .settings import unsupported


class Stacking(NamedTuple):
    """What the tensors of stacked experts do not tell of themselves."""

    is_transposed: bool = False  # needed for FP8 only: FP4's scales show it
    is_interleaved: bool = False  # gate and up take turns, and do not lie in halves


class Parts(NamedTuple):
    weight: Weight
    input_scale: torch.Tensor | None = None
    pre_quant_scale: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    rounding: float = 0.0  # the largest change of a value
    is_meant_to_quantize: bool = False  # its input


class Source:
    """The tensors of one weight, by part. Notes which were taken, so that none is passed over.

    With meta tensors, an adapter checks all that shapes and types can show.
    """

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        dialect: Dialect,
        stacking: Stacking,
        description: str | None,
    ) -> None:
        self.left = dict(tensors)
        self.dialect, self.stacking, self.description = dialect, stacking, description
        self.bias = self.optional("bias")

    def optional(self, part: str) -> torch.Tensor | None:
        return self.left.pop(part, None)

    def required(self, *names: str) -> torch.Tensor:
        """The part that has one of these names."""
        for name in names:
            if name in self.left:
                return self.left.pop(name)
        raise ValueError(f"{names[0]} is missing")

    def codes_and_scales(
        self, data_part: str, scale_part: str
    ) -> tuple[torch.Tensor, torch.Tensor]:
        data, scales = self.required(data_part).view(torch.uint8), self.required(scale_part)
        if data.ndim == scales.ndim == 3 and data.shape[1] != scales.shape[1]:
            return data.mT.contiguous(), scales.mT.contiguous()  # they were [E, K / 2, N]
        return data, scales

    def global_scale(self, part: str, data: torch.Tensor) -> torch.Tensor:
        scale = self.required(part).float()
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
        # One for the gate, and one for up.
        if self.stacking.is_interleaved:
            return scale.repeat(1, rows // 2)
        return scale.repeat_interleave(rows // 2, 1)


def _modelopt_or_comfyui(source: Source) -> Parts:
    if (marker := source.optional("comfy_quant")) is not None and not marker.is_meta:
        settings = json.loads(bytes(marker.view(torch.uint8).tolist()))
        if not isinstance(settings, dict) or settings.get("format", "nvfp4") != "nvfp4":
            raise ValueError(f"comfy_quant says {settings}, so its format is not NVFP4")
        if causes := unsupported({"comfy_quant": settings}):
            raise ValueError(causes[0])
    data, scales = source.codes_and_scales("weight", "weight_scale")
    swaps_nibbles, layout = source.dialect
    if data.ndim == 2:
        if scales.shape != (shape := scale_shape(layout, *data.shape)):
            raise ValueError(
                f"weight_scale must have shape {list(shape)}, got {list(scales.shape)}"
            )
        # Rows may be padded to 16, and only a bias tells how many there were.
        rows = len(data) if source.bias is None else source.bias.numel()
        if len(data) % 16 == 0 and 0 < len(data) - rows < 16:
            data, scales = data[:rows], scales[:rows] if layout == "linear" else scales
    if swaps_nibbles:
        data = (data << 4) | (data >> 4)
    weight = NVFP4Tensor(data, scales, source.global_scale("weight_scale_2", data), layout)
    return Parts(weight, source.optional("input_scale"), source.optional("pre_quant_scale"))


def _compressed_tensors(source: Source) -> Parts:
    data, scales = source.codes_and_scales("weight_packed", "weight_scale")
    weight = NVFP4Tensor(data, scales, 1 / source.global_scale("weight_global_scale", data))
    divisor = source.optional("input_global_scale")
    return Parts(weight, None if divisor is None else 1 / divisor.float())


def _torchao(source: Source) -> Parts:
    data, scales = source.codes_and_scales("_weight_qdata", "_weight_scale")
    # torchao may do without a global scale, and then its metadata lists none.
    has_none = source.description is not None and '"per_tensor_scale"' not in source.description
    global_scale = (source.optional if has_none else source.required)("_weight_per_tensor_scale")
    # Its blocked shape never equals the linear one.
    is_linear = scales.shape == (*data.shape[:-1], data.shape[-1] // BLOCK_BYTES)
    weight = NVFP4Tensor(data, scales, global_scale, "linear" if is_linear else "blocked")
    return Parts(weight, source.optional("_weight_act_per_tensor_scale"))


def _state_dict(source: Source) -> Parts:
    check_format_version(source.required("format_version"))
    data, scales = source.codes_and_scales("weight_data", "weight_scales")
    weight = NVFP4Tensor(data, scales, source.required("weight_global_scale"))
    return Parts(weight, source.optional("input_scale"), source.optional("pre_quant_scale"))


def _mxfp4(source: Source) -> Parts:
    if (blocks := source.optional("blocks")) is not None:  # gpt-oss's [E, N, K / 32, 16]
        data, scales = blocks.view(torch.uint8).flatten(-2), source.required("scales")
    else:
        data_part = "weight_packed" if "weight_packed" in source.left else "weight"
        data, scales = source.codes_and_scales(data_part, "weight_scale")
    weight, rounding = mxfp4.convert(data, scales)
    if not data.is_meta:
        damage.check_mxfp4(data, scales.view(torch.uint8))
    return Parts(weight, rounding=rounding)


def _fp8(source: Source) -> Parts:
    if "weight_fp8" in source.left:
        check_format_version(source.required("format_version"))
    data = source.required("weight_fp8", "weight").view(torch.uint8)
    # Despite its name, the second multiplies too.
    scale = source.required("weight_scale", "weight_scale_inv", "scale_inv")
    if scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    scale, lead = scale.float(), data.shape[:-2]
    if source.stacking.is_transposed:
        data, scale = data.mT.contiguous(), scale.mT if scale.ndim == 3 else scale
    if scale.numel() == 1:
        scale = scale.view(1, 1).expand(*lead, 1, 1)
    elif scale.ndim == 4 and not lead:  # ModelOpt's blocks are [down, 1, across, 1]
        scale = scale.squeeze((1, 3))
    while scale.ndim < data.ndim:
        scale = scale[..., None]
    weight = FP8Tensor(data, scale.contiguous())
    weight.check_shapes()
    return Parts(weight, source.optional("input_scale"))


Adapter = Callable[[Source], Parts]
BY_KIND: dict[str, Adapter] = {"MXFP4": _mxfp4, "FP8": _fp8}
BY_DATA_PART: dict[str, Adapter] = {
    "weight": _modelopt_or_comfyui,
    "weight_packed": _compressed_tensors,
    "_weight_qdata": _torchao,
    "weight_data": _state_dict,
}
