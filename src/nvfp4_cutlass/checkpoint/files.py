"""The files of a checkpoint: safetensors, an index of shards, and JSON settings."""

import json
import os
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

PathLike = str | os.PathLike[str]


class Checkpoint:
    """The tensors of a file, a folder or an index, by name. They are read only when asked for."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser()
        if not self.path.exists():
            raise FileNotFoundError(f"{self.path}: no such file or folder")
        self.folder = self.path if self.path.is_dir() else self.path.parent
        self.metadata: dict[str, str] = {}
        self.files: dict[str, Path] = {}  # by tensor name
        self._readers: dict[Path, Any] = {}
        for file, promised in _files_of(self.path).items():
            self._open(file, promised)

    def _open(self, file: Path, promised: list[str]) -> None:
        holds = f" (it holds {promised[0]!r})" if promised else ""
        if not file.is_file():
            raise FileNotFoundError(f"{file}: this shard is missing{holds}")
        try:
            reader = self._readers[file] = safe_open(file, "pt")
        except SafetensorError as error:
            raise ValueError(
                f"{file}: truncated, damaged or not a safetensors file{holds}: {error}"
            ) from None
        self.metadata.update(reader.metadata() or {})
        keys = reader.keys()
        for key in keys:
            if self.files.setdefault(key, file) != file:
                raise ValueError(
                    f"{file}: {key!r} is also in {self.files[key].name}; pass one file or an index"
                )
        if absent := set(promised).difference(keys):
            raise ValueError(f"{file}: lacks {min(absent)!r}, which the index places there")

    def __contains__(self, key: str) -> bool:
        return key in self.files

    def tensor(self, key: str) -> torch.Tensor:
        """On the CPU, and possibly mapped from the file."""
        tensor: torch.Tensor = self._readers[self.files[key]].get_tensor(key)
        return tensor

    def shape(self, key: str) -> list[int]:
        return list(self._readers[self.files[key]].get_slice(key).get_shape())

    def dtype(self, key: str) -> str:
        """As safetensors names it: "U8", "BF16", "F8_E4M3"."""
        return str(self._readers[self.files[key]].get_slice(key).get_dtype())

    def quantization_config(self) -> dict[str, Any]:
        """From the config.json beside the tensors. Empty if there is none."""
        file = self.folder / "config.json"
        config = read_json(file) if file.is_file() else {}
        settings = config.get("quantization_config") or {}
        if not isinstance(settings, dict):
            raise ValueError(f"{file}: quantization_config must be an object, got {settings!r}")
        return settings


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())  # from bytes, json detects a BOM and UTF-16
    except ValueError as error:
        raise ValueError(f"{file}: not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{file}: must hold a JSON object, got a {type(content).__name__}")
    return content


def _files_of(path: Path) -> dict[Path, list[str]]:
    """Each file, with the tensors that an index says it holds."""
    if not path.is_dir():
        return _indexed_files(path) if path.suffix == ".json" else {path: []}
    if (path / "model.safetensors").is_file():  # transformers prefers it to an index too
        return {path / "model.safetensors": []}
    indexes = _visible(path, "*.safetensors.index.json")
    if len(indexes) > 1:
        raise ValueError(f"{path}: has several indexes, {[i.name for i in indexes]}; pass one")
    if indexes:
        return _indexed_files(indexes[0])
    files = _visible(path, "*.safetensors")
    if not files:
        raise FileNotFoundError(f"{path}: holds no .safetensors file, the only kind that is read")
    # Without an index, only the shards' names can show that one is missing.
    for file in list(files):
        if match := re.fullmatch(r"(.*-)(\d+)(-of-(\d+)\.safetensors)", file.name):
            stem, number, rest, count = match.groups()
            files += [path / f"{stem}{i:0{len(number)}}{rest}" for i in range(1, int(count) + 1)]
    return {file: [] for file in files}


def _visible(folder: Path, pattern: str) -> list[Path]:
    """Less the "._" files that macOS leaves beside what it copies."""
    return sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))


def _indexed_files(index: Path) -> dict[Path, list[str]]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index}: must have a weight_map from tensor names to file names")
    files: dict[Path, list[str]] = {}
    for key, name in weight_map.items():
        if not isinstance(name, str) or not name or Path(name).anchor or ".." in Path(name).parts:
            raise ValueError(f"{index}: {key!r} must map to a file in this folder, got {name!r}")
        files.setdefault(index.parent / name, []).append(key)
    return files
