"""save_pretrained: writes the compressed-tensors format."""

import copy
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from ..formats.codes import BLOCK
from ..formats.dtypes import kind_of
from ..nn.frozen import FrozenLayer
from ..nn.linear import NVFP4Linear
from .files import PathLike, read_json

_FORMAT = "nvfp4-pack-quantized"
_NVFP4 = {
    "num_bits": 4,
    "type": "float",
    "symmetric": True,
    "strategy": "tensor_group",
    "group_size": BLOCK,
    "scale_dtype": "torch.float8_e4m3fn",
}


def save_pretrained(model: Any, path: PathLike) -> None:
    """Writes a transformers model with NVFP4Linear layers to a new or empty folder.

    The folder appears whole or not at all.
    """
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "save_pretrained"):
        raise TypeError(
            f"model must be a transformers model, got {kind_of(model)}; save any other module's "
            "state_dict"
        )
    for name, module in model.named_modules():
        if isinstance(module, FrozenLayer) and not isinstance(module, NVFP4Linear):
            raise ValueError(
                f"layer {name!r}: only NVFP4Linear layers are written as compressed-tensors, and "
                f"this is a {type(module).__name__}; use model.save_pretrained"
            )
    layers = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, NVFP4Linear)
    }
    if not layers:
        raise ValueError("model has no NVFP4Linear; call quantize_model first")
    state = model.state_dict()
    for name, layer in layers.items():
        if cause := _refusal(name, layer):
            raise ValueError(f"layer {name!r}: compressed-tensors cannot hold {cause}")
        own = {key: state.pop(f"{name}.{key}") for key in layer.state_dict()}
        state.update({f"{name}.{key}": value for key, value in _converted(layer, own).items()})

    target = Path(path).expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(f"{target}: already exists; pass a new or empty folder")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as private:
        staged = Path(private) / "model"  # unlike its parent, it gets the usual permissions
        _write(model, state, _quantization_config(model, layers), staged)
        staged.replace(target)


def _refusal(name: str, layer: NVFP4Linear) -> str | None:
    if name.endswith(".base_layer"):
        return "a peft adapter; save that with peft, and the model without it"
    if layer.is_shard:
        return "a tensor-parallel shard"
    if layer.pre_quant_scale is not None:
        return "a pre_quant_scale"
    if layer.activations == "nvfp4" and layer.input_scale is None:
        return "NVFP4 activations without a calibrated input_scale; set activations to '16bit'"
    scale = layer.weight_global_scale
    if (scale != scale[:1]).any():
        return "global scales that differ between rows, as those of a fused or MXFP4 layer do"
    if not (1 / scale).isfinite().all():
        return f"a global scale of {scale[0].item()}, because it stores the reciprocal"
    return None


def _converted(layer: NVFP4Linear, own: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    tensors = {
        "weight_packed": own["weight_data"],
        "weight_scale": own["weight_scales"].view(torch.float8_e4m3fn),
        "weight_global_scale": 1 / own["weight_global_scale"][:1].cpu(),
    }
    if layer.activations == "nvfp4":
        tensors["input_global_scale"] = 1 / own["input_scale"].cpu()
    if "bias" in own:
        tensors["bias"] = own["bias"]
    return tensors


def _quantization_config(model: torch.nn.Module, layers: dict[str, NVFP4Linear]) -> dict[str, Any]:
    modes = sorted({layer.activations for layer in layers.values()})
    groups = {}
    for index, mode in enumerate(modes):
        names = [name for name, layer in layers.items() if layer.activations == mode]
        groups[f"group_{index}"] = {
            "format": _FORMAT,
            "targets": ["Linear"] if len(modes) == 1 else names,
            "weights": {**_NVFP4, "dynamic": False},
            "input_activations": {**_NVFP4, "dynamic": "local"} if mode == "nvfp4" else None,
        }
    return {
        "quant_method": "compressed-tensors",
        "format": _FORMAT,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [
            name
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear) and name not in layers
        ],
    }


def _write(
    model: Any, state: dict[str, torch.Tensor], quantization: dict[str, Any], folder: Path
) -> None:
    plain = copy.copy(model)
    vars(plain).pop("hf_quantizer", None)  # it would put its own state dict in place of this one
    plain.save_pretrained(folder, state_dict=state)
    file = folder / "config.json"
    config = {**read_json(file), "quantization_config": quantization}
    file.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    # Else a power cut could keep the rename and lose the contents.
    for written in filter(Path.is_file, folder.iterdir()):
        with written.open("r+b") as stream:
            os.fsync(stream.fileno())
