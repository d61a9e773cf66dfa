"""Reads the files of a checkpoint: safetensors, an index of shards, and JSON settings."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from .limits import MOST_SHARDS

PathLike = str | os.PathLike[str]
DIFFUSERS_STEM = "diffusion_pytorch_model"  # diffusers' files have this where others have "model".

_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2, "BOOL": torch.bool, "C64": torch.complex64,
    "I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64,
    "U8": torch.uint8, "U16": torch.uint16, "U32": torch.uint32, "U64": torch.uint64,
}  # fmt: skip
DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


class Entry(NamedTuple):
    """Holds what a file's header says of one tensor."""

    file: Path
    start: int
    nbytes: int
    dtype: str  # This is safetensors' name, such as "U8" or "F8_E4M3".
    shape: tuple[int, ...]  # A pair of F4 values counts as one element, as in torch.

    def empty(self, device: str) -> torch.Tensor:
        if self.dtype not in _DTYPES:
            raise ValueError(f"it has a tensor of type {self.dtype}, which is not supported")
        return torch.empty(self.shape, dtype=_DTYPES[self.dtype], device=device)

    def read(self) -> torch.Tensor:
        """Returns a copy on the CPU. A mapped tensor would change or crash if its file changed."""
        tensor = self.empty("cpu")
        with self.file.open("rb") as stream:
            stream.seek(self.start)
            if stream.readinto(tensor.flatten().view(torch.uint8).numpy().data) != tensor.nbytes:
                raise ValueError(f"{self.file.name} was truncated while it was being read")
        return tensor


class Checkpoint:
    """Holds the headers of a file, a folder, an index or a list of files."""

    def __init__(self, path: PathLike | Sequence[PathLike]) -> None:
        files: dict[Path, list[str]]
        if isinstance(path, str | os.PathLike):
            self.path = Path(path).expanduser()
            if not self.path.exists():
                raise FileNotFoundError(f"{self.path}: no such file or folder")
            files = _files_of(self.path)
        else:
            self.path, files = Path(path[0]).parent, {Path(file): [] for file in path}
        self.folder = self.path if self.path.is_dir() else self.path.parent
        self.metadata: dict[str, str] = {}
        self.entries: dict[str, Entry] = {}
        for file, promised in files.items():
            self._open(file, promised)

    def _open(self, file: Path, promised: list[str]) -> None:
        header, start = _header(file, f" (it holds {promised[0]!r})" if promised else "")
        self.metadata.update(header.pop("__metadata__", None) or {})
        for key, info in header.items():
            if key in self.entries:
                raise ValueError(
                    f"{file}: {key!r} is also in {self.entries[key].file.name}; pass one file or "
                    "an index"
                )
            shape = info["shape"]
            if info["dtype"] == "F4":  # A byte holds two values.
                shape[-1] //= 2
            first, end = info["data_offsets"]
            self.entries[key] = Entry(file, start + first, end - first, info["dtype"], tuple(shape))
        if absent := set(promised).difference(header):
            raise ValueError(f"{file}: lacks {min(absent)!r}, which the index places there")


def _header(file: Path, holds: str) -> tuple[dict[str, Any], int]:
    """Returns the header, and the offset at which the tensors start."""
    if not file.is_file():
        raise FileNotFoundError(f"{file}: this shard is missing{holds}")
    with file.open("rb") as stream:
        if stream.peek().startswith(b"version https://git-lfs"):
            raise ValueError(f"{file}: is a Git LFS pointer, not the weights; run `git lfs pull`")
        try:
            safe_open(file, "pt")  # This checks the header against itself and the file's length.
        except SafetensorError as error:
            raise ValueError(
                f"{file}: truncated, damaged or not a safetensors file{holds}: {error}"
            ) from None
        length = int.from_bytes(stream.read(8), "little")
        return json.loads(stream.read(length)), 8 + length


def read_json(file: Path) -> dict[str, Any]:
    try:
        # From bytes, json detects a BOM and UTF-16.
        content = json.loads(file.read_bytes(), object_hook=_untagged)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file}: not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{file}: must hold a JSON object, got a {type(content).__name__}")
    return content


def _untagged(content: dict[str, Any]) -> object:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
    return float(str(content["__float__"])) if content.keys() == {"__float__"} else content


def _files_of(path: Path) -> dict[Path, list[str]]:
    """Returns each file, with the tensors that an index says it holds."""
    if not path.is_dir():
        return indexed_files(path) if path.suffix == ".json" else {path: []}
    if (path / "model.safetensors").is_file():  # transformers prefers it to an index too
        return {path / "model.safetensors": []}
    indexes = _visible(path, "*.safetensors.index.json")
    if len(indexes) > 1:
        raise ValueError(f"{path}: has several indexes, {[i.name for i in indexes]}; pass one")
    if indexes:
        return indexed_files(indexes[0])
    if (path / f"{DIFFUSERS_STEM}.safetensors").is_file():  # Its variants may lie beside it.
        return {path / f"{DIFFUSERS_STEM}.safetensors": []}
    files = _visible(path, "*.safetensors")
    files = [file for file in files if not file.name.startswith("adapter_model")] or files
    if not files:
        raise FileNotFoundError(f"{path}: holds no .safetensors file, the only kind that is read")
    return {file: [] for file in (*files, *_promised_shards(files))}


def _promised_shards(files: list[Path]) -> Iterator[Path]:
    """Yields every shard that the names count. Without an index, only they show a missing one."""
    series = set()
    for file in files:
        match = re.fullmatch(r"(.*-)(\d+)(-of-(\d+)\.safetensors)", file.name)
        if not match or (match[1], match[3]) in series:
            continue
        stem, number, rest, count = match.groups()
        if int(count) > MOST_SHARDS:
            raise ValueError(
                f"{file}: its name counts {int(count):,} shards, but the limit is {MOST_SHARDS:,}"
            )
        series.add((stem, rest))
        for index in range(1, int(count) + 1):
            yield (shard := file.with_name(f"{stem}{index:0{len(number)}}{rest}"))
            if not shard.is_file():
                return


def _visible(folder: Path, pattern: str) -> list[Path]:
    """Returns the matching files, without the "._" ones that macOS leaves beside its copies."""
    return sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))


def indexed_files(index: Path) -> dict[Path, list[str]]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index}: must have a weight_map from tensor names to file names")
    files: dict[Path, list[str]] = {}
    for key, name in weight_map.items():
        if not isinstance(name, str) or not name or Path(name).anchor or ".." in Path(name).parts:
            raise ValueError(f"{index}: {key!r} must map to a file in this folder, got {name!r}")
        files.setdefault(index.parent / name, []).append(key)
    return files
