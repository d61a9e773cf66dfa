"""Shows an FP8 checkpoint as one of floats, which are decoded only when they are read."""

import functools

import torch

from . import settings
from .files import DTYPE_NAMES, Checkpoint
from .reader import Reader
from .survey import Stored, survey
from .views import View, computed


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
            dtype=DTYPE_NAMES[dtype],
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
