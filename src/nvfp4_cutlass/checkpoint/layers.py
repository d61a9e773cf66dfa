"""load_layers."""

import warnings
from collections import defaultdict

import torch
from tqdm.auto import tqdm

from ..formats.tensor import NVFP4Tensor
from ..nn import sharing
from ..nn.checks import check_finite
from ..nn.linear import NVFP4Linear
from .adapters import ADAPTERS, Parts, StoredLayer
from .files import Checkpoint, PathLike
from .survey import layer_error, survey

Device = torch.device | str | int

# They calibrate an FP8 key-value cache, and a 16-bit cache has no use for them.
_CACHE_SCALES = (".k_scale", ".v_scale")


def load_layers(
    path: PathLike, *, format: str = "auto", device: Device = "cpu"
) -> dict[str, NVFP4Linear]:
    """The NVFP4 layers of a safetensors file, an index of shards or a folder, by name.

    `format` is "auto", "modelopt", "compressed-tensors", "torchao" or "comfyui". The layers take
    16-bit activations, and keep any calibrated input scale for `layer.activations = "nvfp4"`.
    """
    return read_layers(Checkpoint(path), format, device, show_progress=False)[0]


def read_layers(
    checkpoint: Checkpoint, format: str, device: Device, show_progress: bool
) -> tuple[dict[str, NVFP4Linear], list[str]]:
    """The layers, and the keys of the tensors that are left."""
    format, data_keys = survey(checkpoint, format)
    keys_by_layer = defaultdict(list)
    for key in checkpoint.files:
        if not key.endswith(_CACHE_SCALES):
            keys_by_layer[key.rpartition(".")[0]].append(key)
    if cache_scales := [key for key in checkpoint.files if key.endswith(_CACHE_SCALES)]:
        warnings.warn(
            f"{checkpoint.path}: the key-value cache is not quantized, so {cache_scales[0]!r} and "
            "the other cache scales go unused",
            stacklevel=3,
        )
    layers = {}
    for data_key in tqdm(data_keys, "Loading NVFP4 layers", disable=not show_progress):
        name, dot, _ = data_key.rpartition(".")
        stored = StoredLayer(checkpoint, name + dot)
        try:
            layers[name] = _build(ADAPTERS[format].read(stored), stored.optional("bias"), device)
        except (TypeError, ValueError) as error:
            raise layer_error(checkpoint, data_key, error) from None
        if unknown := set(keys_by_layer.pop(name)) - stored.used:
            raise layer_error(checkpoint, min(unknown), f"{min(unknown)!r} is not supported")
    return layers, [key for keys in keys_by_layer.values() for key in keys]


def _build(parts: Parts, bias: torch.Tensor | None, device: Device) -> NVFP4Linear:
    weight = parts.weight.to_layout("linear")
    weight.validate()
    if bias is not None:
        check_finite("bias", bias.float())

    # Copies even on the CPU: a mapped tensor would change, or crash Python, with its file.
    def own(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device, copy=True)

    global_scale = weight.global_scale
    if isinstance(global_scale, torch.Tensor):
        global_scale = own(global_scale)
    layer = NVFP4Linear(
        NVFP4Tensor(own(weight.data), own(weight.scales), global_scale),
        None if bias is None else own(bias),
        input_scale=parts.input_scale,
        pre_quant_scale=None if parts.pre_quant_scale is None else own(parts.pre_quant_scale),
    )
    sharing.note_owned(layer)
    return layer
