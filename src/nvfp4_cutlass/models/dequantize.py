"""Turns a model's quantized layers back into float ones."""

from typing import Any, TypeVar

import torch

from ..checkpoint.reader import decoded_linear, parts_of
from ..checkpoint.refusals import Refusals
from ..formats.dtypes import kind_of
from ..integrations import diffusers_models, transformers_models
from ..integrations.sites import move_accelerate_hook
from ..integrations.transformers import expert_modules
from ..nn.holder import WeightHolder
from .layers import quantized_layers, sides_of

Model = TypeVar("Model", bound=torch.nn.Module)


@torch.no_grad()
def dequantize_model(model: Model) -> Model:
    """Puts float layers with the decoded weights in place of ours, and returns `model`."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {kind_of(model)}")
    layers, refusals = quantized_layers(model), Refusals(type(model).__name__, "dequantize")
    if model in layers:
        raise TypeError("model is a single layer; call its weight's dequantize")
    if not layers:
        refusals.add("it has no quantized layer")
    for layer, (name, *_) in layers.items():
        if getattr(layer, "is_shard", False):
            refusals.add_layer(f"layer {name!r}", "it is a tensor-parallel shard")
        elif not isinstance(layer, torch.nn.Linear) and not hasattr(layer, "predecessor"):
            refusals.add_layer(f"layer {name!r}", "it did not replace a float module")
    refusals.raise_if_any()
    # Some models keep a few parameters in fp32.
    dtypes = (p.dtype for p in model.parameters() if p.is_floating_point())
    dtype = min(dtypes, key=lambda each: each.itemsize, default=torch.bfloat16)
    while layers:
        layer, names = layers.popitem()
        module = _float_module(layer, dtype).train(layer.training)
        move_accelerate_hook(layer, module)
        for name in names:
            model.set_submodule(name, module)
            expert_modules.set_block_class(model, name, module, is_ours=False)
    for each in transformers_models(model).values():
        from ..integrations.transformers.quantizer import detach_quantizer

        detach_quantizer(each)
    for each in diffusers_models(model).values():
        from ..integrations.diffusers import quantizer

        quantizer.detach_quantizer(each)
    return model


def float_linear(layer: Any, dtype: torch.dtype) -> torch.nn.Linear:
    """Returns a Linear with the layer's decoded weight, which shares the layer's bias."""
    return decoded_linear(parts_of(layer), layer.bias, dtype)


def _float_module(layer: Any, dtype: torch.dtype) -> torch.nn.Module:
    if isinstance(layer, torch.nn.Linear):
        return float_linear(layer, layer.weight.dtype)
    module: torch.nn.Module = layer.predecessor
    if isinstance(layer, WeightHolder):
        weight: Any = layer.weight
        module.weight = torch.nn.Parameter(weight.dequantize(weight.dtype))
        return module.to(weight.device)
    sides = sides_of(layer)
    down = sides["down"].weight
    architecture = expert_modules.architecture_of(module, down.shape)
    for name in expert_modules.parameter_names(architecture):
        n, k = architecture.shape(name.partition("_proj")[0])
        matrix = (k, n) if architecture.stacking.is_transposed else (n, k)
        shape = (architecture.experts, *((n,) if name.endswith("bias") else matrix))
        values = torch.empty(shape, dtype=dtype, device=down.device)
        module.register_parameter(name, torch.nn.Parameter(values))
    for side, (floats, bias) in expert_modules.float_sides(module, architecture).items():
        for expert, own in enumerate(floats):
            own.copy_(sides[side].weight[expert].dequantize())
        if bias is not None and (stored := sides[side].bias) is not None:
            bias.copy_(stored)
    return module
