"""Which layers of a checkpoint are quantized, and by whom. The tensors decide, not the config."""

from .adapters import ADAPTERS, OWN_FORMAT, comfyui_scale_shape
from .files import Checkpoint

FORMATS = ("auto", *(name for name in ADAPTERS if name != OWN_FORMAT))

_PLAIN_FLOATS = ("F16", "BF16", "F32", "F64")
_DATA_NAMES = {adapter.data_name for adapter in ADAPTERS.values()}
_SCALE_NAMES = {
    "weight_scale", "weight_scale_2", "weight_global_scale", "weight_scales",
    "_weight_scale", "_weight_per_tensor_scale",
}  # fmt: skip
_FOREIGN_ENDINGS = {
    "qweight": "GPTQ or AWQ",
    "_proj_blocks": "MXFP4",
    "weight.absmax": "bitsandbytes",
}


def layer_error(checkpoint: Checkpoint, key: str, cause: object) -> ValueError:
    return ValueError(f"{checkpoint.files[key]}: layer {key.rpartition('.')[0]!r}: {cause}")


def survey(checkpoint: Checkpoint, format: str) -> tuple[str, list[str]]:
    """The format, and the key of each layer's packed data."""
    if format not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}; got {format!r}")
    _refuse_other_formats(checkpoint)
    keys = [key for key in checkpoint.files if _is_packed(checkpoint, key)]
    packed_layers = {key.rpartition(".")[0] for key in keys}
    for key in checkpoint.files:
        layer, _, name = key.rpartition(".")
        if name in _SCALE_NAMES and layer not in packed_layers:
            raise layer_error(checkpoint, key, f"it has a {name}, but its packed weight is missing")
    if not keys:
        raise ValueError(
            f"{checkpoint.path}: holds no NVFP4 layer. Load a 16-bit model as usual, then call "
            "quantize_model"
        )
    if format == "auto":
        format = _detect(checkpoint, keys)
    for key in keys:
        name, wanted = key.rpartition(".")[2], ADAPTERS[format].data_name
        if name != wanted:
            raise layer_error(checkpoint, key, f"it has a {name}, where {format} has a {wanted}")
    if format == "modelopt" and _is_marked_comfyui(checkpoint):
        raise ValueError(f"{checkpoint.path}: is marked as ComfyUI's, but format is 'modelopt'")
    if checkpoint.quantization_config().get("transform_config"):
        raise ValueError(
            f"{checkpoint.folder / 'config.json'}: has a transform_config (rotations of the "
            "activations), which is not supported"
        )
    return format, keys


def _is_packed(checkpoint: Checkpoint, key: str) -> bool:
    return key.rpartition(".")[2] in _DATA_NAMES and checkpoint.dtype(key) not in _PLAIN_FLOATS


def _refuse_other_formats(checkpoint: Checkpoint) -> None:
    for key in checkpoint.files:
        layer, _, name = key.rpartition(".")
        dtype = checkpoint.dtype(key)
        other = next((kind for end, kind in _FOREIGN_ENDINGS.items() if key.endswith(end)), None)
        if name in _DATA_NAMES and dtype not in (*_PLAIN_FLOATS, "U8", "F4"):
            other = "FP8" if dtype.startswith("F8") else f"integer quantization ({dtype})"
        if other:
            raise layer_error(checkpoint, key, f"its format is {other}, not NVFP4")
        if layer.endswith("experts") and dtype == "U8":
            raise layer_error(
                checkpoint, key, "stacked mixture-of-experts weights are not supported"
            )


def _is_marked_comfyui(checkpoint: Checkpoint) -> bool:
    return "_quantization_metadata" in checkpoint.metadata or any(
        key.endswith("comfy_quant") for key in checkpoint.files
    )


def _detect(checkpoint: Checkpoint, keys: list[str]) -> str:
    name = keys[0].rpartition(".")[2]
    if name != "weight":
        return next(format for format, adapter in ADAPTERS.items() if adapter.data_name == name)
    # ModelOpt and ComfyUI use the same names, but differ in nibble order and scale layout.
    if _is_marked_comfyui(checkpoint):
        return "comfyui"
    candidates = {"modelopt", "comfyui"}
    for key in keys:
        shape = checkpoint.shape(key)
        if len(shape) != 2 or key + "_scale" not in checkpoint:
            return "modelopt"  # unreadable either way, and the adapter says why
        shapes = {"modelopt": [shape[0], shape[1] // 8], "comfyui": comfyui_scale_shape(*shape)}
        candidates = {c for c in candidates if shapes[c] == checkpoint.shape(key + "_scale")}
    if len(candidates) < 2:
        return candidates.pop() if candidates else "modelopt"
    method = str(checkpoint.quantization_config().get("quant_method"))
    if method.startswith("modelopt") or (checkpoint.folder / "hf_quant_config.json").is_file():
        return "modelopt"
    raise layer_error(
        checkpoint,
        keys[0],
        "ModelOpt or ComfyUI could have written it, and they order the values differently. Pass "
        "format='modelopt' or format='comfyui' to load_layers, or put ModelOpt's "
        "hf_quant_config.json beside the file",
    )
