"""Presents tensors that are computed, or are in memory already, as a checkpoint."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from .files import DTYPE_NAMES, Checkpoint, Entry


class Computed(Entry):
    """This entry's values come from a function, and not straight from its file."""

    compute: Callable[[], torch.Tensor]

    def read(self) -> torch.Tensor:
        return self.compute()


def computed(entry: Entry, compute: Callable[[], torch.Tensor], **changes: Any) -> Entry:
    result = Computed(*entry._replace(**changes))
    result.compute = compute
    return result


def entry_of(tensor: torch.Tensor, file: Path) -> Entry:
    """Returns an entry that reads a copy of the tensor. Errors will name `file`."""
    dtype = DTYPE_NAMES.get(tensor.dtype, str(tensor.dtype))
    entry = Entry(file, 0, tensor.nbytes, dtype, tuple(tensor.shape))
    return computed(entry, lambda: entry.empty("cpu").copy_(tensor.detach()))


class View(Checkpoint):
    """Presents any entries as a checkpoint."""

    def __init__(
        self, folder: Path, entries: dict[str, Entry], metadata: Mapping[str, str] | None = None
    ) -> None:
        self.path = self.folder = folder
        self.metadata, self.entries = dict(metadata or {}), entries


def with_entries(checkpoint: Checkpoint, entries: dict[str, Entry]) -> Checkpoint:
    """Returns a checkpoint with these entries, and with the place and settings of the given one."""
    view = View(checkpoint.folder, entries, checkpoint.metadata)
    view.path = checkpoint.path
    return view
