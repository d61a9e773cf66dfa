"""Makes diffusers offload our weights, which are buffers, as it does other layers' parameters."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from diffusers import DiffusionPipeline
from diffusers.hooks.group_offloading import ModuleGroup

from .patching import our_layers, wrap

_ROOT_PARAMETER = "nvfp4_offloads_buffers"


def install() -> None:
    wrap(ModuleGroup, "__init__", _keep_none_in_memory)
    wrap(ModuleGroup, "_offload_to_memory", _offload_buffers_too)
    wrap(DiffusionPipeline, "enable_sequential_cpu_offload", _offload_in_sequence)


def is_on_disk(model: torch.nn.Module) -> bool:
    registries = (getattr(module, "_diffusers_hook", None) for module in model.modules())
    hooks = (registry.get_hook("group_offloading") for registry in registries if registry)
    return any(hook is not None and hook.group.offload_to_disk_path for hook in hooks)


def _offload_in_sequence(
    usual: Callable[..., None], pipeline: Any, *args: Any, **named: Any
) -> None:
    """diffusers offloads a model's buffers only if its root lists a parameter, even as None."""
    pipeline._maybe_raise_error_if_group_offload_active(raise_error=True)
    modules = (each for each in pipeline.components.values() if isinstance(each, torch.nn.Module))
    with contextlib.ExitStack() as undo:
        for model in filter(our_layers, modules):
            # accelerate fills buffers from the state dict, which lacks Blackwell's blocked scales.
            if any(name.endswith(".blocked_scales") for name, _ in model.named_buffers()):
                model.to("cpu")
            model._parameters[_ROOT_PARAMETER] = None
            undo.callback(model._parameters.pop, _ROOT_PARAMETER, None)
        usual(pipeline, *args, **named)


def _our_buffers(group: Any) -> Iterator[torch.Tensor]:
    for module in group.modules:
        for layer in our_layers(module).values():
            yield from layer.buffers(recurse=False)


def _keep_none_in_memory(usual: Callable[..., None], group: Any, *args: Any, **named: Any) -> None:
    """A group that is offloaded to disk would keep all of its buffers in memory too."""
    usual(group, *args, **named)
    if kept := getattr(group, "cpu_buffer_dict", None):
        for buffer in _our_buffers(group):
            kept.pop(buffer, None)


def _offload_buffers_too(usual: Callable[..., None], group: Any) -> None:
    """A group that keeps copies on the CPU, as with streams, would leave its buffers on the GPU."""
    usual(group)  # It waits for the GPU where that is needed.
    if copies := group.cpu_param_dict:
        for buffer in _our_buffers(group):
            buffer.data = copies[buffer]
