"""save_pretrained."""

import copy
import json
import re
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..checkpoint.adapters import Parts
from ..checkpoint.files import PathLike
from ..checkpoint.refusals import Refusals
from ..checkpoint.staging import staged
from ..checkpoint.writer import Writer, why_unwritable
from ..formats.dtypes import kind_of
from ..formats.tensor import NVFP4Tensor
from ..integrations import is_peft, transformers_models, unwrapped
from ..integrations.experts import is_experts
from ..nn.frozen import FrozenLayer
from .layers import quantized_layers, sides_of

if TYPE_CHECKING:
    from ..integrations.names import StoredNames


def save_pretrained(model: Any, path: PathLike, *, overwrite: bool = False) -> None:
    """Writes a quantized transformers model in the compressed-tensors format.

    Other files in the folder stay, and a model that is there is replaced only with `overwrite`.
    After an error, the folder is as it was.
    """
    model = unwrapped(model)
    if isinstance(model, torch.nn.Module) and any(map(is_peft, model.modules())):
        raise ValueError(
            "compressed-tensors cannot hold a peft adapter; call merge_adapters first, or save the "
            "adapter with peft and the model without it"
        )
    if not isinstance(model, torch.nn.Module) or "" not in transformers_models(model):
        raise TypeError(
            f"model must be a transformers model, got {kind_of(model)}; save any other module's "
            "state_dict"
        )
    from ..integrations.names import StoredNames

    layers = {name: layer for layer, own in quantized_layers(model).items() for name in own}
    if not layers:
        raise ValueError("model has no NVFP4Linear or NVFP4Experts; call quantize_model first")
    names, state = StoredNames(model), _float_state(model)
    sides = {name: _as_declared(layer) for name, layer in layers.items()}
    refusals = Refusals(type(model).__name__, "save")
    if meta := [key for key, tensor in state.items() if tensor.is_meta]:
        refusals.add(f"{meta[0]} is offloaded, or has no values")
    for name, layer in layers.items():
        for cause in _causes(names, name, layer, sides[name]):
            refusals.add_layer(f"layer {name!r}", f"compressed-tensors cannot hold {cause}")
    refusals.raise_if_any()

    with staged(path, overwrite) as folder:
        writer = Writer(folder)
        for key, tensor in names.floats(state, layers).items():
            writer.add_tensor(key, tensor)
        for name, layer in layers.items():
            for stored, parts in one_by_one(names, name, sides[name]):
                writer.add_layer(stored, parts, isinstance(layer, torch.nn.Embedding))
        finish(writer, model, _write_settings(model, folder), layers, names.layer)


def one_by_one(
    names: "StoredNames", name: str, sides: dict[str, Parts]
) -> Iterator[tuple[str, Parts]]:
    """By stored name. Each expert's projections are layers of their own, as in llm-compressor."""
    if "" in sides:
        yield names.layer(name), sides[""]
        return
    for expert in range(sides["up"].weight.shape[0]):
        for side, parts in sides.items():
            own = parts._replace(
                weight=parts.weight[expert],
                input_scale=None if parts.input_scale is None else parts.input_scale[expert, None],
                bias=None if parts.bias is None else parts.bias[expert],
            )
            yield names.expert(name, expert, side), own


def finish(
    writer: Writer,
    model: torch.nn.Module,
    config: dict[str, Any],
    quantized: Container[str],
    stored_name: Callable[[str], str],
    other_floats: Iterable[str] = (),
) -> None:
    """Tells the writer which layers are floats: all that a server may take for a Linear."""
    floats, aliases = list(other_floats), {}
    for name, module in model.named_modules(remove_duplicate=False):
        weight = module._parameters.get("weight")
        is_matrix = weight is not None and weight.ndim == 2
        if name in quantized:
            aliases[stored_name(name)] = name
        elif is_matrix and not isinstance(module, torch.nn.Embedding):  # routers among them
            floats.append(stored_name(name))
            aliases[floats[-1]] = name
        elif is_experts(module):
            floats.append(rf"re:{re.escape(stored_name(name))}(\..*)?$")
    writer.finish(config, floats, aliases)


def _as_declared(layer: Any) -> dict[str, Parts]:
    """Inputs are declared quantized if they are now, or were meant to be and have their scales."""
    sides = sides_of(layer)
    has_scales = all(
        parts.input_scale is not None or not isinstance(parts.weight, NVFP4Tensor)
        for parts in sides.values()
    )
    is_now = getattr(layer, "activations", None) == "nvfp4"
    return {
        side: p._replace(is_meant_to_quantize=is_now or (p.is_meant_to_quantize and has_scales))
        for side, p in sides.items()
    }


def _causes(names: "StoredNames", name: str, layer: Any, sides: dict[str, Parts]) -> set[str]:
    if getattr(layer, "is_shard", False):
        return {"a tensor-parallel shard"}
    if "" in sides and names.is_rearranged_in_loading(name):
        return {"a weight that transformers rearranges as it loads it; add it to ignore"}
    return set(filter(None, map(why_unwritable, sides.values())))


def _float_state(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    modules = model.named_modules(remove_duplicate=False)
    ours = {name for name, module in modules if isinstance(module, FrozenLayer)}
    return {k: v for k, v in model.state_dict().items() if k.rpartition(".")[0] not in ours}


def _write_settings(model: Any, folder: Path) -> dict[str, Any]:
    """Gives what config.json holds."""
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
