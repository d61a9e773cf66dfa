"""from_pretrained: a transformers model whose quantized layers stay in 4 bits."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from ..formats.dtypes import activation_dtypes, check_dtype
from ..nn.convert import replace_layer
from ..nn.linear import NVFP4Linear
from ..ops.arguments import check_mode
from ..runtime.device import default_device
from .files import Checkpoint, PathLike, read_json
from .layers import Device, read_layers
from .survey import layer_error, survey


def from_pretrained(
    name_or_path: PathLike,
    *,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    activations: str = "16bit",
) -> Any:
    """Loads an NVFP4 checkpoint as a transformers model, in eval mode.

    Args:
        name_or_path: a folder, or a model's name on the Hugging Face Hub.
        device: by default the current GPU, or else the CPU.
        dtype: of the activations and the unquantized weights. By default the checkpoint's, but
            bf16 in place of fp32 on a GPU.
        activations: "16bit", or "nvfp4" to quantize each layer's input too.
    """
    check_mode(activations)
    try:
        import transformers
    except ImportError as error:
        raise ImportError(
            "from_pretrained needs transformers: pip install 'nvfp4-cutlass[transformers]'"
        ) from error
    device = default_device() if device is None else torch.device(device)
    allowed_dtypes = activation_dtypes(device)
    if dtype is not None:
        check_dtype("dtype", dtype, allowed_dtypes)

    checkpoint = Checkpoint(_folder_of(name_or_path))
    model_class, config = _architecture(transformers, checkpoint.folder / "config.json")
    generation_config = _generation_config(transformers, checkpoint.folder, config)
    dtype = dtype or (config.dtype if config.dtype in allowed_dtypes else torch.bfloat16)
    for key in survey(checkpoint, "auto")[1]:
        if "experts" in key.split("."):
            raise layer_error(checkpoint, key, "mixture-of-experts layers are not supported")
    layers, other_keys = read_layers(checkpoint, "auto", device, show_progress=True)

    # transformers renames, ties and casts as each architecture needs. In place of a quantized
    # weight it gets one zero, expanded, whose address later shows where that weight belongs.
    stand_ins = {
        name: torch.zeros(1, dtype=dtype).expand(layer.weight.shape)
        for name, layer in layers.items()
    }
    state = {key: checkpoint.tensor(key) for key in other_keys}
    for name, layer in layers.items():
        state[f"{name}.weight"] = stand_ins[name]
        if layer.bias is not None:
            state[f"{name}.bias"] = checkpoint.tensor(f"{name}.bias")
    try:
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=dtype,
            generation_config=generation_config,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are reported below, with the checkpoint's name
        )
    except KeyError as error:  # how transformers meets an unknown activation, for one
        raise ValueError(
            f"{checkpoint.folder / 'config.json'}: {model_class.__name__} does not know {error}"
        ) from error
    _check_report(checkpoint, report)
    for layer in layers.values():
        layer.activations = activations
        layer.to(dtype)
    _install(checkpoint, model, layers, stand_ins)
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_path)
    return model.to(device).eval()


def _folder_of(name_or_path: PathLike) -> Path:
    path = Path(name_or_path).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise ValueError(f"{path}: is a file; pass the model's folder, or use load_layers")
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    if isinstance(name_or_path, str):
        try:
            wanted = ["*config.json", "model*.safetensors", "model*.index.json"]
            return Path(snapshot_download(name_or_path, allow_patterns=wanted))
        except HFValidationError:
            pass  # not a Hub name either
    raise FileNotFoundError(f"{path}: no such folder")


def _architecture(transformers: Any, file: Path) -> tuple[Any, Any]:
    """The model's class, and its config as if it were not quantized."""
    if not file.is_file():
        raise FileNotFoundError(f"{file}: is missing; for layers without a model, use load_layers")
    settings = read_json(file)
    for section in (settings, settings.get("text_config")):
        if isinstance(section, dict):
            section.pop("quantization_config", None)
    names = settings.get("architectures")
    name = names[0] if isinstance(names, list) and names else None
    model_class: Any = getattr(transformers, str(name), None)
    if not hasattr(model_class, "config_class"):
        raise ValueError(
            f"{file}: architectures must name a model of transformers {transformers.__version__}, "
            f"got {names!r}. Code from a checkpoint is never run"
        )
    try:
        return model_class, model_class.config_class.from_dict(settings)
    except Exception as error:  # its validation raises many unrelated types
        raise ValueError(f"{file}: {error}") from error


def _generation_config(transformers: Any, folder: Path, config: Any) -> Any:
    file = folder / "generation_config.json"
    if not file.is_file():
        return transformers.GenerationConfig.from_model_config(config)
    settings = read_json(file)
    for key, value in settings.items():
        tokens = value if isinstance(value, list) else [value]
        if key.endswith("_token_id") and not all(isinstance(t, int | None) for t in tokens):
            raise ValueError(f"{file}: {key} must be an integer or a list of them, got {value!r}")
    return transformers.GenerationConfig.from_dict(settings)


def _check_report(checkpoint: Checkpoint, report: dict[str, Any]) -> None:
    mismatched = [
        f"{key} is {list(stored)}, not {list(wanted)}"
        for key, stored, wanted in report["mismatched_keys"]
    ]
    for cause, keys in (
        ("has tensors whose shapes contradict config.json", mismatched),
        ("lacks tensors that the model needs", report["missing_keys"]),
        ("has tensors that the model has no place for", report["unexpected_keys"]),
    ):
        if keys:
            more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
            raise ValueError(f"{checkpoint.path}: {cause}: {'; '.join(sorted(keys)[:3])}{more}")


def _install(
    checkpoint: Checkpoint,
    model: Any,
    layers: dict[str, NVFP4Linear],
    stand_ins: dict[str, torch.Tensor],
) -> None:
    holders = defaultdict(list)
    for key, parameter in model.named_parameters(remove_duplicate=False):
        holders[parameter.data_ptr()].append(key.removesuffix(".weight"))
    modules = dict(model.named_modules(remove_duplicate=False))
    for stored_name, layer in layers.items():
        # A stand-in that transformers had to cast has another address.
        for name in holders.get(stand_ins[stored_name].data_ptr(), [stored_name]):
            if type(modules.get(name)) is not torch.nn.Linear:
                raise ValueError(
                    f"{checkpoint.path}: layer {stored_name!r}: is quantized, but {name!r} is not "
                    f"a plain torch.nn.Linear in {type(model).__name__}, which is not supported"
                )
            replace_layer(model, name, layer)
