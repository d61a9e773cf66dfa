"""Saves a quantized transformers model in the compressed-tensors format."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..checkpoint.declaration import Declaration
from ..checkpoint.destination import Destination
from ..checkpoint.files import PathLike
from ..checkpoint.parsers import Parts
from ..checkpoint.refusals import Refusals
from ..checkpoint.survey import FP4_KINDS, survey
from ..checkpoint.writer import Encoded, Writer, encode, why_unwritable
from ..formats.dtypes import kind_of
from ..formats.tensor import NVFP4Tensor
from ..integrations import diffusers_models, is_peft, transformers_models, unwrapped
from ..nn.frozen import FrozenLayer
from ..nn.routed import RoutedExperts
from . import servers
from .export import declare_rest, stored_layers
from .layers import quantized_layers, sides_of

if TYPE_CHECKING:
    from ..integrations.transformers.names import StoredNames


def save_pretrained(
    model: Any,
    path: PathLike,
    *,
    overwrite: bool = False,
    for_servers: bool = True,
    draft_head: bool = True,
) -> None:
    """Writes a quantized transformers model in the compressed-tensors format.

    A diffusers model is written in this library's own format, and takes only `overwrite`. After an
    error, the folder is as it was.

    Args:
        overwrite: whether to replace a model that the folder holds. Its other files stay.
        for_servers: whether to refuse a model that vLLM or SGLang would misread or reject. False
            allows what only this library reads rightly.
        draft_head: whether to write the draft (MTP) head of the checkpoint that was loaded.
    """
    model = unwrapped(model)
    if isinstance(model, torch.nn.Module) and "" in diffusers_models(model):
        from . import diffusion

        return diffusion.save(model, path, overwrite)
    layers = _checked_layers(model)
    from ..integrations.transformers.extras import extras_of
    from ..integrations.transformers.names import StoredNames

    names, state = StoredNames(model), _float_state(model)
    sides = {name: _as_declared(layer) for name, layer in layers.items()}
    refusals = Refusals(type(model).__name__, "save")
    if meta := [key for key, tensor in state.items() if tensor.is_meta]:
        refusals.add(f"{meta[0]} is offloaded, or has no values")
    for name, layer in layers.items():
        for cause in _causes(names, name, layer, sides[name]):
            refusals.add_layer(f"layer {name!r}", f"compressed-tensors cannot hold {cause}")
    refusals.raise_if_any()
    destination = Destination(path, overwrite, _unquantized_source(model))
    extras = extras_of(model, draft_head)

    def encoded() -> Iterator[tuple[str, Encoded]]:
        for name in layers:
            for stored_name, parts in stored_layers(names, name, sides[name]):
                yield stored_name, encode(parts)
        yield from extras.layers.items()

    declaration = Declaration(extras.cache_scheme)
    for name, stored in encoded():
        declaration.add_layer(name, stored)
    floats = names.floats(state, layers) | extras.floats
    modules = {names.layer(name) for name, _ in model.named_modules(remove_duplicate=False)}
    unseen = {key: t.shape for key, t in floats.items() if key.rpartition(".")[0] not in modules}
    declare_rest(declaration, model, layers, names.layer, unseen)
    if for_servers:
        servers.check(model, layers, declaration, "for_servers=False")

    with destination.staged() as folder:
        config = _write_settings(model, folder)
        destination.check_tokenizer(config)
        writer = Writer(folder)
        for key, tensor in floats.items():
            writer.add_tensor(key, tensor)
        for name, (tensors, _) in encoded():
            writer.add_layer(name, tensors)
        writer.finish(config | {"quantization_config": declaration.config()})


def _checked_layers(model: Any) -> dict[str, torch.nn.Module]:
    """Returns the quantized layers by name, if `model` is of a kind that can be saved."""
    if isinstance(model, torch.nn.Module) and any(map(is_peft, model.modules())):
        raise ValueError(
            "compressed-tensors cannot hold a peft adapter; call merge_adapters first, or save the "
            "adapter with peft and the model without it"
        )
    if not isinstance(model, torch.nn.Module) or "" not in transformers_models(model):
        raise TypeError(
            f"model must be a transformers model or a diffusers one, got {kind_of(model)}; call a "
            "pipeline's own save_pretrained, and save any other module's state_dict"
        )
    layers = {name: layer for layer, own in quantized_layers(model).items() for name in own}
    if not layers:
        raise ValueError("model has no NVFP4Linear or NVFP4Experts; call quantize_model first")
    return layers


def _unquantized_source(model: Any) -> list[Path]:
    """Returns the files that the model was loaded from, if they hold more precise weights."""
    from ..integrations.transformers.extras import source_of

    if (source := source_of(model)) is None:
        return [*Path(model.name_or_path).glob("pytorch_model*.bin")] if model.name_or_path else []
    if any(stored.kind in FP4_KINDS for stored in survey(source)):
        return []
    return sorted({entry.file for entry in source.entries.values()})


def _as_declared(layer: Any) -> dict[str, Parts]:
    """Inputs are declared quantized if they are now, or were meant to be and have their scales."""
    sides = sides_of(layer)
    fp4 = [parts for parts in sides.values() if isinstance(parts.weight, NVFP4Tensor)]
    has_scales = all(parts.input_scale is not None for parts in fp4)
    is_now = getattr(layer, "activations", None) == "nvfp4"
    return {
        side: p._replace(is_meant_to_quantize=is_now or (p.is_meant_to_quantize and has_scales))
        for side, p in sides.items()
    }


def _causes(names: "StoredNames", name: str, layer: Any, sides: dict[str, Parts]) -> set[str]:
    if getattr(layer, "is_shard", False):
        return {"a tensor-parallel shard"}
    if "" not in sides:
        return set(filter(None, map(why_unwritable, sides.values())))
    if names.is_rearranged_in_loading(name) and len(names.stored_rows(name, 0)) == 1:
        return {"a weight that transformers splits or permutes as it loads it; add it to ignore"}
    return set(filter(None, (why_unwritable(own) for _, own in stored_layers(names, name, sides))))


def _float_state(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    modules = model.named_modules(remove_duplicate=False)
    ours = {name for name, module in modules if isinstance(module, FrozenLayer | RoutedExperts)}
    return {k: v for k, v in model.state_dict().items() if k.rpartition(".")[0] not in ours}


def _write_settings(model: Any, folder: Path) -> dict[str, Any]:
    """Writes the model's settings and any code of its own, and returns what config.json holds."""
    from transformers.dynamic_module_utils import custom_object_save

    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    if model._auto_class is not None:
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        # Its own save_pretrained refuses settings that work, such as an unused temperature.
        file = folder / "generation_config.json"
        model.generation_config.to_json_file(file, use_diff=True, keys_to_pop=["compile_config"])
    return json.loads((folder / "config.json").read_bytes())  # type: ignore[no-any-return]
