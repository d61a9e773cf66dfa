"""Lists each producer's names for the tensors of an NVFP4 weight."""

from typing import NamedTuple

import torch


class Producer(NamedTuple):
    codes: str
    block_scales: str
    global_scale: str
    input_scale: str
    divides: bool = False  # It stores the reciprocals of the global scale and the input scale.

    @property
    def weight_parts(self) -> tuple[str, str, str]:
        return self.codes, self.block_scales, self.global_scale

    def multiplier(self, scale: torch.Tensor) -> torch.Tensor:
        return 1 / scale if self.divides else scale


MODELOPT = Producer("weight", "weight_scale", "weight_scale_2", "input_scale")
COMPRESSED_TENSORS = Producer(
    "weight_packed", "weight_scale", "weight_global_scale", "input_global_scale", divides=True
)
TORCHAO = Producer(
    "_weight_qdata", "_weight_scale", "_weight_per_tensor_scale", "_weight_act_per_tensor_scale"
)
BY_FORMAT = {
    "modelopt": MODELOPT, "compressed-tensors": COMPRESSED_TENSORS, "torchao": TORCHAO,
    "comfyui": MODELOPT,
}  # fmt: skip
