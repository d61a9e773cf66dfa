"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import glob
import posixpath
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from ..checkpoint.files import PathLike, indexed_files

OPTIONS = ("revision", "token", "cache_dir", "force_download", "local_files_only")
# The tokenizer, the processor, the other settings and the licence.
_COMPANIONS = (
    "*.json", "*.txt", "*.model", "*.model.v*", "*.spm", "*.tiktoken", "*.jinja", "LICENSE*",
    "NOTICE*", "additional_chat_templates/*.jinja",
)  # fmt: skip


class ModelFiles:
    """Settings come at once and weights on request, so that a refusal costs no long download."""

    def __init__(self, name: PathLike, subfolder: str, options: dict[str, Any]) -> None:
        self._name, self._subfolder, self._options = name, subfolder, options
        path = Path(name).expanduser()
        self.is_local = path.is_dir()
        if self.is_local:
            self.folder = path / subfolder
        elif path.exists():
            raise ValueError(f"{path}: is a file; pass the model's folder, or use load_layers")
        elif not isinstance(name, str):
            raise FileNotFoundError(f"{path}: no such folder")
        else:
            self._download_settings(name)

    def _download_settings(self, name: str) -> None:
        try:
            self._download(["*config.json", "*.safetensors.index*.json"])
        except errors.HFValidationError:
            raise FileNotFoundError(f"{name}: no such folder") from None
        except errors.GatedRepoError:
            raise
        except (errors.RepositoryNotFoundError, errors.LocalEntryNotFoundError) as error:
            raise FileNotFoundError(
                f"{name}: no such folder, and the Hugging Face Hub gave no such model: {error}"
            ) from error

    def _download(self, patterns: Iterable[str]) -> None:
        if not self.is_local:
            wanted = [posixpath.join(glob.escape(self._subfolder), each) for each in patterns]
            root = huggingface_hub.snapshot_download(
                str(self._name), allow_patterns=wanted, **self._options
            )
            self.folder = Path(root) / self._subfolder

    def weights(self, variant: str | None) -> Path:
        """What to open as a Checkpoint."""
        infix = f".{variant}" if variant else ""
        single, index = f"model{infix}.safetensors", f"model.safetensors.index{infix}.json"
        if (self.folder / index).is_file():
            shards = [f.relative_to(self.folder) for f in indexed_files(self.folder / index)]
            # Some producers leave the 16-bit model's index beside their single file.
            self._download(map(glob.escape, [single, *map(Path.as_posix, shards)]))
        else:
            self._download([glob.escape(single)] if variant else [single, "model-*.safetensors"])
        if not variant:
            return self.folder
        return self.folder / (index if (self.folder / index).is_file() else single)

    def companions(self) -> list[Path]:
        """The files that stay the same whatever the weights' format."""
        self._download(_COMPANIONS)
        found = {file for pattern in _COMPANIONS for file in self.folder.glob(pattern)}
        return sorted(
            file
            for file in found
            if file.is_file() and file.name != "config.json" and ".index." not in file.name
        )

    def has_adapter(self) -> bool:
        return (self.folder / "adapter_config.json").is_file()

    def adapter(self) -> Path:
        self._download(["adapter_model.*"])
        return self.folder
