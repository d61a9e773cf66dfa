"""Opens the weights of a transformers model that is to be quantized, however they were saved."""

import pickle
from pathlib import Path

import torch
from transformers.modeling_utils import load_state_dict

from ...checkpoint.files import Checkpoint, Entry
from ...checkpoint.views import View, entry_of
from ..hub import ModelFiles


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
    return {key: entry_of(tensor, file) for key, tensor in tensors.items()}
