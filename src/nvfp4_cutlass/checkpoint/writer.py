"""Writes the compressed-tensors format, holding one shard at a time."""

import json
import shutil
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ..formats.codes import BLOCK
from ..formats.fp8 import FP8Tensor
from ..formats.tensor import NVFP4Tensor
from .adapters import Parts
from .fused import fused_sets
from .refusals import some_of

SHARD_BYTES = 2 * 10**9
_FLOATS = {"type": "float", "symmetric": True}


def why_unwritable(parts: Parts) -> str | None:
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


class Writer:
    def __init__(self, folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
        self._folder, self._shard_bytes = folder, shard_bytes
        self._pending: dict[str, torch.Tensor] = {}
        self._pending_bytes = self.nbytes = 0
        self._shards: list[list[str]] = []
        self._schemes: dict[str, list[str]] = defaultdict(list)  # layers, by their scheme as JSON
        self._shared: dict[str, object] = {}  # what a server needs to be equal within a fused set
        self._embeddings: set[str] = set()

    def add_tensor(self, key: str, tensor: torch.Tensor) -> None:
        if self._pending and self._pending_bytes + tensor.nbytes > self._shard_bytes:
            self._flush()
        # A copy, since safetensors refuses shared memory, and a view would keep all of its base.
        own = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        self._pending[key] = own.copy_(tensor.detach())
        self._pending_bytes += tensor.nbytes
        self.nbytes += tensor.nbytes

    def add_layer(self, name: str, parts: Parts, is_embedding: bool = False) -> None:
        weight = parts.weight
        tensors, scheme = (
            _fp8(weight, parts) if isinstance(weight, FP8Tensor) else _nvfp4(weight, parts)
        )
        for part, tensor in (tensors | {"bias": parts.bias}).items():
            if tensor is not None:
                self.add_tensor(f"{name}.{part}", tensor)
        self._schemes[json.dumps(scheme)].append(name)
        scales = [float(t) for part, t in tensors.items() if part.endswith("_global_scale")]
        self._shared[name] = (scheme["format"], *scales)
        if is_embedding:
            self._embeddings.add(name)

    def finish(
        self, config: Mapping[str, Any], floats: Iterable[str], aliases: Mapping[str, str]
    ) -> None:
        """Writes config.json, and names the shards.

        Args:
            floats: the layers that are not quantized, as compressed-tensors' `ignore` lists them.
            aliases: other names of layers. Servers match the stored name, and transformers its own.
        """
        floats = list(floats)
        self._warn_of_unshared_scales(floats)
        self._flush()
        quantization = self._quantization_config(floats, aliases)
        self._write_json("config.json", {**config, "quantization_config": quantization})
        count = len(self._shards)
        weight_map: dict[str, str] = {}
        for number, keys in enumerate(self._shards, 1):
            name = f"model-{number:05}-of-{count:05}" if count > 1 else "model"
            file = (self._folder / f"{number}.part").rename(self._folder / f"{name}.safetensors")
            shutil.copymode(self._folder / "config.json", file)  # safetensors keeps it private
            weight_map |= dict.fromkeys(keys, file.name)
        if count > 1:
            index = {"metadata": {"total_size": self.nbytes}, "weight_map": weight_map}
            self._write_json("model.safetensors.index.json", index)

    def _flush(self) -> None:
        self._shards.append(list(self._pending))
        save_file(self._pending, self._folder / f"{len(self._shards)}.part", {"format": "pt"})
        self._pending, self._pending_bytes = {}, 0

    def _write_json(self, name: str, content: object) -> None:
        (self._folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def _quantization_config(self, floats: list[str], aliases: Mapping[str, str]) -> dict[str, Any]:
        def spelled(names: Iterable[str]) -> list[str]:
            return list(dict.fromkeys(n for name in names for n in (name, aliases.get(name, name))))

        groups = {}
        # A name wins over a class, so the largest group need not list its layers.
        by_size = sorted(self._schemes.items(), key=lambda item: -len(item[1]))
        for index, (scheme, names) in enumerate(by_size):
            listed = spelled(name for name in names if index or name in self._embeddings)
            groups[f"group_{index}"] = {
                **json.loads(scheme),
                "targets": listed if index else ["Linear", *listed],
            }
        formats = {group["format"] for group in groups.values()}
        return {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": spelled(floats),
        }

    def _warn_of_unshared_scales(self, floats: list[str]) -> None:
        unshared = [
            ", ".join(names)
            for names in fused_sets([*self._shared, *floats], only_certain=True)
            if len({self._shared.get(name) for name in names}) > 1
        ]
        if unshared:
            warnings.warn(
                "vLLM and SGLang fuse these layers, but their global scales, input scales or "
                f"formats differ, so a server will misread or refuse them: {some_of(unshared)}. "
                "quantize_model gives equal scales to the layers that one call converts",
                stacklevel=4,
            )


def _global_scales(weight: NVFP4Tensor) -> torch.Tensor:
    scale = 1.0 if weight.global_scale is None else weight.global_scale
    return torch.as_tensor(scale).float().cpu()


def _nvfp4(weight: NVFP4Tensor, parts: Parts) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    tensors = {
        "weight_packed": weight.data,
        "weight_scale": weight.to_layout("linear").scales.view(torch.float8_e4m3fn),
        "weight_global_scale": 1 / _global_scales(weight).flatten()[:1],
    }
    blocks = {"strategy": "tensor_group", "group_size": BLOCK, "scale_dtype": "torch.float8_e4m3fn"}
    kind, inputs = {"num_bits": 4, **_FLOATS, **blocks}, None
    # vLLM has no place for an input scale in a layer that is declared weight-only.
    if parts.is_meant_to_quantize and parts.input_scale is not None:
        tensors["input_global_scale"] = 1 / parts.input_scale.cpu()
        inputs = kind | {"dynamic": "local"}
    return tensors, _scheme("nvfp4-pack-quantized", kind, inputs)


def _fp8(weight: FP8Tensor, parts: Parts) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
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
