"""Runs peft's LoRA on quantized experts. This module is imported only once peft has been.

peft's own wrapper adds the adapter to the stacked float weight in each call. Ours hands the two
factors to the layer, which multiplies by them beside its 4-bit products. All else stays peft's, so
the adapter's names, shapes and files are those of the 16-bit model.
"""

from typing import Any

import peft
import torch
from peft.tuners import lora

from ..ops.expert_steps import LowRank


def take_over(wrapper: torch.nn.Module) -> None:
    if not hasattr(wrapper, "get_delta_factors"):
        raise ImportError(
            f"LoRA on quantized experts needs peft 0.21 or later, but this is {peft.__version__}"
        )
    wrapper.__class__ = ParamWrapper


# peft recognizes its wrappers of parameters by this name.
class ParamWrapper(lora.ParamWrapper):
    @property
    def _experts(self) -> Any:
        """Returns our layer, or None once dequantize_model has put floats in its place."""
        layer = self.get_base_layer()
        return layer if hasattr(layer, "stacked_shape") else None

    def get_param(self) -> Any:
        """Returns a tensor with the float weight's shape, type and device, but one element."""
        held = super().get_param()
        if self._experts is None:
            return held
        return held.new_empty(()).expand(self._experts.stacked_shape(self.parameter_name))

    def updates(self) -> list[LowRank]:
        """Returns those of this wrapper's adapters that are active."""
        return [
            self._experts.low_rank(self.parameter_name, *self.get_delta_factors(name))
            for name in self.active_adapters
            if name in self.lora_A
        ]

    def forward(self, x: torch.Tensor, *args: Any, **keywords: Any) -> Any:
        if self._experts is None:
            return super().forward(x, *args, **keywords)
        self._check_forward_args(x, *args, **keywords)
        keywords.pop("adapter_names", None)
        if not self.disable_adapters:
            keywords["updates"] = (*keywords.get("updates", ()), *self.updates())
        return self.base_layer(x, *args, **keywords)

    def merge(self, *args: Any, **keywords: Any) -> None:
        if self._experts is not None:
            raise TypeError(
                "peft cannot merge an adapter into quantized experts. Use "
                "nvfp4_cutlass.merge_adapters(model), or call nvfp4_cutlass.dequantize_model first"
            )
        super().merge(*args, **keywords)
