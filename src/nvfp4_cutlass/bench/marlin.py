"""Runs vLLM's build of Marlin as a contender. Its tiles are those that it picks for this GPU."""

import importlib.util
import sys

import torch

from ..formats.tensor import NVFP4Tensor
from .peers import Contender, if_it_runs


class Marlin:
    """Has no contender unless vLLM is installed, and its Marlin can repack these weights here."""

    def __init__(self, weights: NVFP4Tensor, copies: int, dtype: torch.dtype) -> None:
        self._layers: list[torch.nn.Module] = []
        if importlib.util.find_spec("vllm") is None:
            return
        try:
            from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4

            layers = [_layer_with(weights, dtype) for _ in range(copies)]
            for layer in layers:
                marlin_utils_fp4.prepare_fp4_layer_for_marlin(layer)
            self._workspace = marlin_utils.get_marlin_workspace(weights.device)
        except (ImportError, AttributeError, RuntimeError) as error:
            print(f"Marlin cannot run {list(weights.shape)}: {error!r}", file=sys.stderr)
            return
        self._layers, self._shape = layers, weights.shape
        self._multiply = marlin_utils_fp4.apply_fp4_marlin_linear

    def contenders(self, x: torch.Tensor) -> dict[str, Contender]:
        def multiply(copy: int) -> torch.Tensor:
            layer = self._layers[copy]
            operands = layer.weight, layer.weight_scale, layer.weight_global_scale
            result: torch.Tensor = self._multiply(x, *operands, self._workspace, *self._shape)
            return result

        return if_it_runs("marlin", multiply) if self._layers else {}


def _layer_with(weights: NVFP4Tensor, dtype: torch.dtype) -> torch.nn.Module:
    """Returns a module with what vLLM's repacking reads of its own layers."""
    layer = torch.nn.Module()
    n, k = weights.shape
    vars(layer).update(output_size_per_partition=n, input_size_per_partition=k, params_dtype=dtype)
    for name, tensor in (
        ("weight", weights.data.view(torch.uint8)),
        ("weight_scale", weights.to_layout("linear").scales.view(torch.float8_e4m3fn)),
        ("weight_global_scale", torch.as_tensor(weights.global_scale).view(1)),
    ):
        # vLLM repacks in place, so each layer needs a copy of its own.
        layer.register_parameter(name, torch.nn.Parameter(tensor.clone(), requires_grad=False))
    return layer
