"""Lets diffusers load LoRAs onto our layers, and refuses what it would do wrongly or by halves."""

from collections.abc import Callable
from typing import Any

from diffusers.loaders import PeftAdapterMixin
from diffusers.loaders.lora_pipeline import FluxLoraLoaderMixin

from . import guards
from .fusing import bypassed_layers
from .patching import our_layers, wrap


def install() -> None:
    wrap(PeftAdapterMixin, "load_lora_adapter", _add_unless_bypassed)
    wrap(PeftAdapterMixin, "add_adapter", _add_unless_bypassed)
    wrap(PeftAdapterMixin, "fuse_lora", _fuse_only_into_floats)
    wrap(FluxLoraLoaderMixin, "_maybe_expand_lora_state_dict", _with_guards)


def _with_guards(
    usual: Callable[..., Any], cls: type, transformer: Any, *args: Any, **named: Any
) -> Any:
    """A model whose layers were replaced by hand has none yet."""
    if our_layers(transformer):
        guards.add_to(transformer)
    return usual(cls, transformer, *args, **named)


def _add_unless_bypassed(usual: Callable[..., Any], model: Any, *args: Any, **named: Any) -> Any:
    bypassed = set(bypassed_layers(model)) if our_layers(model) else set()
    state = args[0] if args else named.get("pretrained_model_name_or_path_or_dict")
    if bypassed and isinstance(state, dict):  # An adapter may be for other layers, or fused ones.
        bypassed = {name for name in bypassed if any(f"{name}." in key for key in state)}
    if bypassed:
        raise ValueError(
            f"fuse_qkv_projections has bypassed {min(bypassed)}, so an adapter there would do "
            "nothing. Call unfuse_qkv_projections() first"
        )
    return usual(model, *args, **named)


def _fuse_only_into_floats(usual: Callable[..., Any], model: Any, *args: Any, **named: Any) -> Any:
    if adapted := [name for name in our_layers(model) if name.endswith(".base_layer")]:
        raise TypeError(
            f"fuse_lora cannot add to the quantized weight of {adapted[0].rpartition('.')[0]}. "
            "Leave the LoRA unfused, or use nvfp4_cutlass.merge_adapters(model)"
        )
    return usual(model, *args, **named)
