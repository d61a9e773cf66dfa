"""Shows any model that can be quantized as a checkpoint of floats, reading nothing it need not."""

import functools
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers.modeling_utils import load_state_dict, str_to_torch_dtype

from ...checkpoint import settings
from ...checkpoint.files import Checkpoint, Entry
from ...checkpoint.reader import Reader
from ...checkpoint.survey import Stored, survey
from ..hub import ModelFiles

_DTYPE_NAMES = {dtype: name for name, dtype in str_to_torch_dtype.items()}


class Computed(Entry):
    """This entry's values come from a function, and not straight from its file."""

    compute: Callable[[], torch.Tensor]

    def read(self) -> torch.Tensor:
        return self.compute()


def computed(entry: Entry, compute: Callable[[], torch.Tensor], **changes: Any) -> Entry:
    result = Computed(*entry._replace(**changes))
    result.compute = compute
    return result


class View(Checkpoint):
    """Presents any entries as a checkpoint."""

    def __init__(self, folder: Path, entries: dict[str, Entry]) -> None:
        self.path = self.folder = folder
        self.metadata, self.entries = {}, entries


def open_source(files: ModelFiles) -> Checkpoint:
    """Returns the safetensors weights or, if there are none, those that torch.save wrote."""
    try:
        return files.checkpoint()
    except FileNotFoundError:
        if any(files.folder.glob("model*.safetensors")) or not (pickles := files.pickled_weights()):
            raise
    return View(files.folder, {k: v for file in pickles for k, v in _pickled(file).items()})


def _pickled(file: Path) -> dict[str, Entry]:
    try:
        tensors = load_state_dict(file, weights_only=True)  # This maps the file, and runs no code.
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{file}: is damaged, or holds more than tensors: {cause}") from None
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise ValueError(f"{file}: must hold a state dict, and nothing but tensors in it")
    return {
        key: computed(Entry(file, 0, t.nbytes, _DTYPE_NAMES[t.dtype], tuple(t.shape)), t.clone)
        for key, t in tensors.items()
    }


def with_fp8_decoded(checkpoint: Checkpoint, dtype: torch.dtype) -> Checkpoint:
    """Raises ValueError if the checkpoint has weights in any other quantized format."""
    entries = dict(checkpoint.entries)
    declared = settings.declarations(checkpoint.folder, checkpoint.metadata)
    reader = Reader(checkpoint, declared, [])
    for stored in survey(checkpoint):
        if stored.kind != "FP8":
            raise ValueError(
                f"{stored.where}: is quantized already, as {stored.kind}; pass the 16-bit or FP8 "
                "model"
            )
        try:
            reader.outline(stored)
        except ValueError as error:
            raise ValueError(f"{stored.where}: {error}") from None
        for part, key in stored.keys.items():
            if part != "bias":
                del entries[key]
        data = stored.entries[stored.main_part]
        entries[stored.keys[stored.main_part]] = computed(
            data,
            functools.partial(_decode, reader, stored, dtype),
            dtype=_DTYPE_NAMES[dtype],
            nbytes=data.nbytes * dtype.itemsize,
        )
    return View(checkpoint.folder, entries)


def _decode(reader: Reader, stored: Stored, dtype: torch.dtype) -> torch.Tensor:
    weight = reader.read(stored).weight
    if len(weight.shape) == 2:
        return weight.dequantize(dtype)
    values = torch.empty(weight.shape, dtype=dtype, device="cpu")
    for expert, own in enumerate(values):  # All of them at once would be large in float32.
        own.copy_(weight[expert].dequantize())
    return values
