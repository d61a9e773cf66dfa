"""Steps in when peft wraps one of our layers, since peft has no registry for other libraries'.

torch calls a hook whenever any module is given a child. A peft wrapper's first act is to take the
layer as its child, so the hook runs before the wrapper has read or changed anything.
"""

import functools

import torch

from .frozen import FrozenLayer


@functools.cache
def install() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    if name not in ("base_layer", "original_module") or child is None:
        return
    kinds = {kind.__name__ for kind in type(parent).__mro__ if kind.__module__.startswith("peft.")}
    if "ModulesToSaveWrapper" in kinds:
        if any(isinstance(each, FrozenLayer) for each in child.modules()):
            raise TypeError(
                f"modules_to_save cannot train this {type(child).__name__}, because its weights "
                "are quantized. Put it in target_modules, or leave it in floats when quantizing"
            )
    elif kinds and getattr(child, "is_shard", False):
        raise TypeError(
            "peft cannot adapt a tensor-parallel shard: each rank would train and add its own "
            "part. Adapt the whole model, and call nvfp4_cutlass.merge_adapters before sharding"
        )
    elif "ParamWrapper" in kinds and _holds_experts(child):
        from .expert_lora import take_over

        take_over(parent)


def _holds_experts(module: torch.nn.Module) -> bool:
    """Returns whether `module` is a RoutedExperts, or peft's wrappers around one."""
    return hasattr(getattr(module, "get_base_layer", lambda: module)(), "stacked_shape")
