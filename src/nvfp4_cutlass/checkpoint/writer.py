"""Writes a checkpoint one shard at a time, and encodes layers as compressed-tensors does."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from ..formats.codes import BLOCK
from ..formats.fp8 import FP8Tensor
from ..formats.tensor import NVFP4Tensor
from .parsers import Parts
from .producers import COMPRESSED_TENSORS as NAMES

SHARD_BYTES = 2 * 10**9
_FLOATS = {"type": "float", "symmetric": True}

# This is a layer's tensors by part, and the scheme that the config must declare for it.
Encoded = tuple[dict[str, torch.Tensor], dict[str, Any]]


def why_unwritable(parts: Parts) -> str | None:
    """Names what the format cannot hold of this weight, if anything."""
    if parts.pre_quant_scale is not None:
        return "a pre_quant_scale"
    if isinstance(parts.weight, FP8Tensor):
        return None
    if parts.is_meant_to_quantize and parts.input_scale is None:
        return (
            "NVFP4 activations without a calibrated input_scale; give quantize_model a "
            "calibration, or set activations to '16bit'"
        )
    scale = _global_scales(parts.weight).expand(parts.weight.shape[:-1])
    if (scale != scale[..., :1]).any():
        return "global scales that differ between rows, as those of a fused or MXFP4 layer do"
    if not (1 / scale).isfinite().all():
        return f"a global scale of {scale.min().item()}, because it stores the reciprocal"
    return None


def encode(parts: Parts) -> Encoded:
    weight = parts.weight
    tensors, scheme = (
        _fp8(weight, parts) if isinstance(weight, FP8Tensor) else _nvfp4(weight, parts)
    )
    return tensors | ({} if parts.bias is None else {"bias": parts.bias}), scheme


class Writer:
    def __init__(self, folder: Path, shard_bytes: int = SHARD_BYTES, stem: str = "model") -> None:
        self._folder, self._shard_bytes, self._stem = folder, shard_bytes, stem
        self._pending: dict[str, torch.Tensor] = {}
        self._pending_bytes = self.nbytes = 0
        self._shards: list[list[str]] = []

    def add_tensor(self, key: str, tensor: torch.Tensor) -> None:
        if self._pending and self._pending_bytes + tensor.nbytes > self._shard_bytes:
            self._flush()
        # safetensors refuses shared memory, and a view would keep all of its base alive.
        own = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        self._pending[key] = own.copy_(tensor.detach())
        self._pending_bytes += tensor.nbytes
        self.nbytes += tensor.nbytes

    def add_layer(self, name: str, tensors: Mapping[str, torch.Tensor]) -> None:
        for part, tensor in tensors.items():
            self.add_tensor(f"{name}.{part}", tensor)

    def finish(self, config: Mapping[str, Any]) -> None:
        """Writes config.json, and gives the shards their names."""
        self._flush()
        # This setting would send transformers to a file that only the source had.
        settings = {key: value for key, value in config.items() if key != "transformers_weights"}
        self._write_json("config.json", settings)
        count = len(self._shards)
        weight_map: dict[str, str] = {}
        for number, keys in enumerate(self._shards, 1):
            name = f"{self._stem}-{number:05}-of-{count:05}" if count > 1 else self._stem
            file = (self._folder / f"{number}.part").rename(self._folder / f"{name}.safetensors")
            shutil.copymode(self._folder / "config.json", file)  # safetensors keeps it private.
            weight_map |= dict.fromkeys(keys, file.name)
        if count > 1:
            index = {"metadata": {"total_size": self.nbytes}, "weight_map": weight_map}
            self._write_json(f"{self._stem}.safetensors.index.json", index)

    def _flush(self) -> None:
        self._shards.append(list(self._pending))
        try:
            save_file(self._pending, self._folder / f"{len(self._shards)}.part", {"format": "pt"})
        except SafetensorError as error:  # This is how it reports a full disk.
            raise OSError(f"{self._folder}: cannot write a shard: {error}") from None
        self._pending, self._pending_bytes = {}, 0

    def _write_json(self, name: str, content: object) -> None:
        (self._folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _global_scales(weight: NVFP4Tensor) -> torch.Tensor:
    scale = 1.0 if weight.global_scale is None else weight.global_scale
    return torch.as_tensor(scale).float().cpu()


def _nvfp4(weight: NVFP4Tensor, parts: Parts) -> Encoded:
    tensors = {
        NAMES.codes: weight.data,
        NAMES.block_scales: weight.to_layout("linear").scales.view(torch.float8_e4m3fn),
        NAMES.global_scale: 1 / _global_scales(weight).flatten()[:1],
    }
    blocks = {"strategy": "tensor_group", "group_size": BLOCK, "scale_dtype": "torch.float8_e4m3fn"}
    kind, inputs = {"num_bits": 4, **_FLOATS, **blocks}, None
    # vLLM has no place for an input scale in a layer that is declared weight-only.
    if parts.is_meant_to_quantize and parts.input_scale is not None:
        tensors[NAMES.input_scale] = 1 / parts.input_scale.cpu()
        inputs = kind | {"dynamic": "local"}
    return tensors, _scheme("nvfp4-pack-quantized", kind, inputs)


def _fp8(weight: FP8Tensor, parts: Parts) -> Encoded:
    tensors = {"weight": weight.data.view(torch.float8_e4m3fn), "weight_scale": weight.scale}
    weights: dict[str, Any] = {"strategy": "channel"}
    inputs: dict[str, Any] = {"strategy": "token", "dynamic": True}
    if weight.has_blocks:
        weights = {"strategy": "block", "block_structure": weight.block}
        inputs |= {"strategy": "group", "group_size": weight.block[1]}
    elif weight.scale.numel() == 1:
        weights, tensors["weight_scale"] = {"strategy": "tensor"}, weight.scale.flatten()
    if parts.is_meant_to_quantize and parts.input_scale is not None:
        inputs, tensors["input_scale"] = {"strategy": "tensor", "dynamic": False}, parts.input_scale
    kind = {"num_bits": 8, **_FLOATS}
    declared = kind | inputs if parts.is_meant_to_quantize else None
    return tensors, _scheme("float-quantized", kind | weights, declared)


def _scheme(format: str, weights: dict[str, Any], inputs: object) -> dict[str, Any]:
    return {"format": format, "weights": weights | {"dynamic": False}, "input_activations": inputs}
