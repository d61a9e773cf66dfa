"""Saves a quantized diffusers model, and makes one from a 16-bit or FP8 checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers.utils.logging import tqdm

from ..checkpoint.destination import Destination
from ..checkpoint.files import DIFFUSERS_STEM, Checkpoint, PathLike, read_json
from ..checkpoint.fp8_source import with_fp8_decoded
from ..checkpoint.survey import FP4_KINDS, survey
from ..checkpoint.writer import SHARD_BYTES, Writer
from ..formats.dtypes import KERNEL_DTYPES
from ..integrations.diffusers.guards import guard_of
from ..integrations.diffusers.placement import of_folder
from ..integrations.diffusers.pretrained import check_loadable, skeleton
from ..integrations.diffusers.quantizer import (
    attach_quantizer,
    check_savable,
    settings_of,
)
from ..integrations.hub import ModelFiles
from .layers import quantized_layers
from .stored_floats import Summary, chosen_targets, quantize_stored, without_quantization


def save(model: Any, path: PathLike, overwrite: bool) -> None:
    if not quantized_layers(model):
        raise ValueError("model has no NVFP4Linear; call quantize_model first")
    check_savable(model)
    destination = Destination(path, overwrite, _unquantized_sources(model))
    attach_quantizer(model)
    state, _ = model.hf_quantizer.get_state_dict_and_metadata(model.state_dict())
    with destination.staged() as folder:
        model.save_config(folder)
        writer = Writer(folder, SHARD_BYTES, DIFFUSERS_STEM)
        for key, tensor in state.items():
            writer.add_tensor(key, tensor)
        writer.finish(read_json(folder / "config.json"))


def _unquantized_sources(model: Any) -> list[Path]:
    """Returns the more precise weights that the model may have been loaded from.

    diffusers remembers the folder, but not which subfolder of it.
    """
    if not (name := model.config.get("_name_or_path")) or not Path(name).is_dir():
        return []
    sources = []
    for folder in (Path(name), *filter(Path.is_dir, Path(name).iterdir())):
        files = sorted(folder.glob(f"{DIFFUSERS_STEM}*"))
        try:
            headers = [Checkpoint(file) for file in files if file.suffix == ".safetensors"]
        except ValueError:
            headers = []
        if not any(stored.kind in FP4_KINDS for each in headers for stored in survey(each)):
            sources += files
    return sources


class Job:
    """Quantizes one checkpoint, with one layer in memory at a time."""

    def __init__(
        self, files: ModelFiles, out: Path, ignore: Sequence[str], overwrite: bool
    ) -> None:
        self._config = read_json(files.folder / "config.json")
        self._model = skeleton(files.folder)
        self._targets = chosen_targets(files, self._model, out, ignore)
        sources = [files.folder / "config.json"]
        Destination(out, overwrite, sources)  # This refuses before the download.
        entries = (checkpoint := files.checkpoint()).entries
        sources += {entry.file for entry in entries.values()}
        self._destination = Destination(out, overwrite, sources)
        self._bytes_before = sum(entry.nbytes for entry in entries.values())
        # Some models keep a few tensors in float32, so the dtype is that of most of the bytes.
        sizes = dict.fromkeys((torch.bfloat16, *KERNEL_DTYPES), 0)
        for entry in entries.values():
            if (dtype := entry.empty("meta").dtype) in sizes:
                sizes[dtype] += entry.nbytes
        self._dtype = max(sizes, key=sizes.__getitem__)
        floats = with_fp8_decoded(checkpoint, self._dtype)
        needed = of_folder(self._model, floats, needs_fp4=False).float_keys
        self._entries = {key: entry for key, entry in floats.entries.items() if key in needed}

    def run(self, method: str, activations: str, device: torch.device, shard_bytes: int) -> Summary:
        summary, left = Summary(self._bytes_before), dict(self._entries)

        def read(key: str) -> torch.Tensor:
            return left.pop(key).read().to(device)

        with self._destination.staged() as folder:
            writer = Writer(folder, shard_bytes, DIFFUSERS_STEM)
            for target in tqdm(self._targets, desc="Quantizing"):
                for _, sides in quantize_stored([target], read, method, activations, {}, summary):
                    layer = target.layer(sides, activations)
                    tensors = layer.state_dict() | {"weight": guard_of(layer)}
                    writer.add_layer(target.names[0], tensors)
            for key, entry in left.items():
                writer.add_tensor(key, entry.read())
            settings = settings_of(self._dtype, {"NVFP4": False})
            writer.finish(without_quantization(self._config) | {"quantization_config": settings})
            check_loadable(Checkpoint(folder))
        summary.bytes_after = writer.nbytes
        summary.note_floats(self._model)
        return summary
