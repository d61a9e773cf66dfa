"""Keeps the draft heads and cache scales that servers use and transformers never loads.

A model carries a note of them, so that a save can write them again. The note is a plain dict, so
a pickled model names nothing in this file. A draft head may be large, so it stays in its files
until the first save.
"""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...checkpoint import settings
from ...checkpoint.declaration import Declaration
from ...checkpoint.draft import DraftNames
from ...checkpoint.files import Checkpoint
from ...checkpoint.reader import Reader
from ...checkpoint.statistics import is_cache_calibration
from ...checkpoint.survey import survey
from ...checkpoint.writer import Encoded, encode, why_unwritable
from .. import hub

_NOTE = "nvfp4_extras"
_FP8_CACHE = {
    "num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False,
}  # fmt: skip


class Extras(NamedTuple):
    """Holds the extra tensors on the CPU, with the names and formats of compressed-tensors."""

    floats: dict[str, torch.Tensor]
    layers: dict[str, Encoded]
    cache_scheme: dict[str, Any] | None

    def tensors(self) -> dict[str, torch.Tensor]:
        return self.floats | {
            f"{name}.{part}": tensor
            for name, (tensors, _) in self.layers.items()
            for part, tensor in tensors.items()
        }


def note_extras(model: Any, checkpoint: Checkpoint) -> None:
    """Notes on `model` what it does not hold of the checkpoint that it was loaded from."""
    draft, own = DraftNames(model.config.get_text_config()), list(model.state_dict())
    entries = {} if any(map(draft.head_of, own)) else checkpoint.entries
    keys = [key for key in entries if draft.head_of(key) and not is_cache_calibration(key)]
    files = {str(entries[key].file.absolute()) for key in keys}
    vars(model)[_NOTE] = {
        "version": 1,  # Pickled models hold this dict.
        **cache_scales(model, checkpoint)[1]._asdict(),
        "unread": keys,
        "files": {file: _stamp(file) for file in sorted(files)},
        "declared": settings.declarations(checkpoint.folder, checkpoint.metadata) if keys else {},
    }


def cache_scales(model: Any, checkpoint: Checkpoint) -> tuple[set[str], Extras]:
    """Returns the keys of the checkpoint's cache scales, and what to write in their place."""
    endings = {_ending(key) for key in model.state_dict()}
    stored = {key: entry for key, entry in checkpoint.entries.items() if is_cache_calibration(key)}
    scales = {key: entry.read() for key, entry in stored.items() if _ending(key) not in endings}
    declared = settings.declarations(checkpoint.folder, checkpoint.metadata) if scales else {}
    scheme = _cache_scheme(declared)
    renamed = dict(_as_compressed_tensors(scales)) if scheme else scales
    return set(scales), Extras(renamed, {}, scheme)


def extras_of(model: Any, draft_head: bool = True) -> Extras:
    """Returns what a save must write besides the model. Raises ValueError if that is gone."""
    if _NOTE not in vars(model) and (source := source_of(model)):
        note_extras(model, source)
    if (note := vars(model).get(_NOTE)) is None:
        return Extras({}, {}, None)
    if not draft_head:
        draft = DraftNames(model.config.get_text_config())
        floats = {key: value for key, value in note["floats"].items() if not draft.head_of(key)}
        return Extras(floats, {}, note["cache_scheme"])
    if note["unread"]:
        # From here on the model keeps the head, because this save may replace its files.
        floats, layers = _read_draft(note)
        note.update(floats=note["floats"] | floats, layers=layers, unread=[], files={}, declared={})
    return Extras(note["floats"], note["layers"], note["cache_scheme"])


def source_of(model: Any) -> Checkpoint | None:
    """Returns the checkpoint that the model's name leads to, if that is on this machine."""
    options = {"local_files_only": True, "revision": getattr(model.config, "_commit_hash", None)}
    if not model.name_or_path:
        return None
    try:
        return hub.ModelFiles(model.name_or_path, "", options).checkpoint()
    except (OSError, ValueError):
        return None


def _ending(key: str) -> tuple[str, ...]:
    """Returns the part of a key that transformers' renamings seldom touch."""
    return tuple(key.split(".")[-2:])


def _stamp(file: str) -> tuple[int, int] | None:
    if not os.path.isfile(file):
        return None
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns


def _cache_scheme(declared: Mapping[str, Any]) -> dict[str, Any] | None:
    for key, value in declared.items():
        if key in ("kv_cache_scheme", "kv_cache_quant_algo"):
            if value == "FP8":
                return dict(_FP8_CACHE)
            if isinstance(value, dict) and value.get("num_bits") == 8:
                return _FP8_CACHE | value  # ModelOpt leaves out what compressed-tensors requires.
        elif isinstance(value, dict) and (found := _cache_scheme(value)):
            return found
    return None


def _as_compressed_tensors(cache: dict[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """Moves ModelOpt's scales from the projections to the attention."""
    for key, scale in cache.items():
        yield re.sub(r"\.[kv]_proj(?=\.[kv]_scale$)", "", key), torch.atleast_1d(scale)


def _read_draft(note: dict[str, Any]) -> tuple[dict[str, torch.Tensor], dict[str, Encoded]]:
    """Returns the float tensors, and the quantized layers."""
    for file, stamp in note["files"].items():
        if _stamp(file) != stamp:
            raise ValueError(
                f"{file}: held this model's draft head, but has changed or gone since the model "
                "was loaded. Load it again, or drop the head with "
                "nv.save_pretrained(model, path, draft_head=False)"
            )
    checkpoint = Checkpoint([Path(file) for file in note["files"]])
    checkpoint.entries = entries = {key: checkpoint.entries[key] for key in note["unread"]}
    weights, declared = survey(checkpoint), note["declared"]
    taken = {key for stored in weights for key in stored.keys.values()}
    floats = {key: entry.read() for key, entry in entries.items() if key not in taken}
    reader = Reader(checkpoint, declared, weights)
    read = {stored: reader.read(stored) for stored in weights}
    if not any(len(parts.weight.shape) > 2 or why_unwritable(parts) for parts in read.values()):
        layers = {stored.name: encode(parts) for stored, parts in read.items()}
        if _is_servable(layers, floats):
            return floats, layers
    # The format cannot hold this head as it is, but it can hold its values.
    for stored, parts in read.items():
        values, is_matrix = parts.weight.dequantize(), len(parts.weight.shape) == 2
        values *= 1 if parts.pre_quant_scale is None else parts.pre_quant_scale
        floats[f"{stored.name}.weight" if is_matrix else stored.name] = values.bfloat16()
        if parts.bias is not None:
            floats[stored.keys["bias"]] = parts.bias
    return floats, {}


def _is_servable(layers: dict[str, Encoded], floats: dict[str, torch.Tensor]) -> bool:
    declaration = Declaration()
    for name, layer in layers.items():
        declaration.add_layer(name, layer)
    for key in floats:
        declaration.add_float(key.removesuffix(".weight"))
    return not any(declaration.unequal_sets()) and not declaration.mixed_experts()
