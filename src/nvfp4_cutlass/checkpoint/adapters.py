"""One adapter for each producer: from its tensors to the arguments of NVFP4Linear."""

import json
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..formats.codes import BLOCK_BYTES
from ..formats.scale_layout import tile_counts
from ..formats.tensor import NVFP4Tensor
from ..nn.checks import check_format_version
from .files import Checkpoint


class StoredLayer:
    """The tensors under one prefix. Notes which were read, so that none is passed over."""

    def __init__(self, checkpoint: Checkpoint, prefix: str) -> None:
        self.checkpoint, self.prefix = checkpoint, prefix
        self.used: set[str] = set()

    def optional(self, name: str) -> torch.Tensor | None:
        return self.required(name) if self.prefix + name in self.checkpoint else None

    def required(self, name: str) -> torch.Tensor:
        if self.prefix + name not in self.checkpoint:
            raise ValueError(f"{name} is missing")
        self.used.add(self.prefix + name)
        return self.checkpoint.tensor(self.prefix + name)

    def codes_and_scales(
        self, data_name: str, scale_name: str
    ) -> tuple[torch.Tensor, torch.Tensor]:
        data = self.required(data_name)
        if data.dtype not in (torch.uint8, torch.float4_e2m1fn_x2):
            raise ValueError(f"{data_name} is {data.dtype}, so its format is not NVFP4")
        if data.ndim != 2:
            raise ValueError(
                f"{data_name} has shape {list(data.shape)}, not [N, K/2]; stacked "
                "mixture-of-experts weights are not supported"
            )
        scales = self.required(scale_name)
        is_per_32 = scales.ndim == 2 and scales.shape[1] * 32 == data.shape[1] * 2
        if scales.dtype == torch.float8_e8m0fnu or (scales.dtype == torch.uint8 and is_per_32):
            raise ValueError("it has one power-of-two scale for 32 values: MXFP4, not NVFP4")
        return data.view(torch.uint8), scales


class Parts(NamedTuple):
    weight: NVFP4Tensor
    input_scale: torch.Tensor | None = None
    pre_quant_scale: torch.Tensor | None = None


def comfyui_scale_shape(rows: int, row_bytes: int) -> list[int]:
    down, across = tile_counts(rows, row_bytes // BLOCK_BYTES)
    return [128 * down, 4 * across]


def _modelopt(layer: StoredLayer) -> Parts:
    data, scales = layer.codes_and_scales("weight", "weight_scale")
    weight = NVFP4Tensor(data, scales, layer.required("weight_scale_2"))
    return Parts(weight, layer.optional("input_scale"), layer.optional("pre_quant_scale"))


def _compressed_tensors(layer: StoredLayer) -> Parts:
    data, scales = layer.codes_and_scales("weight_packed", "weight_scale")
    divisor = layer.required("weight_global_scale").float()
    if not (divisor.isfinite() & (divisor > 0)).all():
        raise ValueError(f"weight_global_scale must be positive and finite, got {divisor.tolist()}")
    input_divisor = layer.optional("input_global_scale")
    input_scale = None if input_divisor is None else 1 / input_divisor.float()
    return Parts(NVFP4Tensor(data, scales, 1 / divisor), input_scale)


def _torchao(layer: StoredLayer) -> Parts:
    data, scales = layer.codes_and_scales("_weight_qdata", "_weight_scale")
    # torchao may do without a global scale, and then its metadata lists none.
    described = layer.checkpoint.metadata.get(layer.prefix + "weight")
    has_none = described is not None and '"per_tensor_scale"' not in described
    global_scale = (layer.optional if has_none else layer.required)("_weight_per_tensor_scale")
    # Its blocked shape never equals the linear one.
    layout = (
        "linear" if scales.shape == (data.shape[0], data.shape[1] // BLOCK_BYTES) else "blocked"
    )
    weight = NVFP4Tensor(data, scales, global_scale, layout)
    return Parts(weight, layer.optional("_weight_act_per_tensor_scale"))


def _comfyui(layer: StoredLayer) -> Parts:
    if (marker := layer.optional("comfy_quant")) is not None:
        settings = json.loads(bytes(marker.view(torch.uint8).tolist()))
        if not isinstance(settings, dict) or settings.get("format", "nvfp4") != "nvfp4":
            raise ValueError(f"comfy_quant says {settings}, so its format is not NVFP4")
    data, scales = layer.codes_and_scales("weight", "weight_scale")
    if list(scales.shape) != (shape := comfyui_scale_shape(*data.shape)):
        raise ValueError(f"weight_scale must have shape {shape}, got {list(scales.shape)}")
    # Rows are padded to 16, and only a bias tells how many there were.
    bias = layer.optional("bias")
    if bias is not None and 0 < len(data) - bias.numel() < 16:
        data = data[: bias.numel()]
    even_element_low = (data << 4) | (data >> 4)
    weight = NVFP4Tensor(even_element_low, scales, layer.required("weight_scale_2"), "blocked")
    return Parts(weight, layer.optional("input_scale"), layer.optional("pre_quant_scale"))


def _state_dict(layer: StoredLayer) -> Parts:
    check_format_version(layer.required("format_version"))
    data, scales = layer.codes_and_scales("weight_data", "weight_scales")
    weight = NVFP4Tensor(data, scales, layer.required("weight_global_scale"))
    return Parts(weight, layer.optional("input_scale"), layer.optional("pre_quant_scale"))


class Adapter(NamedTuple):
    data_name: str
    read: Callable[[StoredLayer], Parts]


OWN_FORMAT = "NVFP4Linear's state_dict"
ADAPTERS = {
    "modelopt": Adapter("weight", _modelopt),
    "compressed-tensors": Adapter("weight_packed", _compressed_tensors),
    "torchao": Adapter("_weight_qdata", _torchao),
    "comfyui": Adapter("weight", _comfyui),
    OWN_FORMAT: Adapter("weight_data", _state_dict),
}
