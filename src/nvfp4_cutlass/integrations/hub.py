"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import glob
import json
import posixpath
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from ..checkpoint import settings
from ..checkpoint.destination import MODEL_FILES, TOKENIZER_FILES
from ..checkpoint.files import DIFFUSERS_STEM, Checkpoint, PathLike, indexed_files, read_json
from ..checkpoint.libraries import PIPELINE_INDEX, check_not_a_pipeline, library_of
from ..checkpoint.refusals import Refusals

OPTIONS = ("revision", "token", "cache_dir", "force_download", "local_files_only")
# These are the tokenizer, the processor, their code, the other settings and the licence.
_COMPANIONS = (
    *TOKENIZER_FILES, "*.json", "*.txt", "*.model", "*.model.v*", "*.jinja", "*.py", "spk_dict.pt",
    "LICENSE*", "NOTICE*", "additional_chat_templates/*.jinja", "*_tokenizer/*",
)  # fmt: skip


class ModelFiles:
    """Downloads settings at once and weights on request, so that a refusal comes quickly."""

    def __init__(self, name: PathLike, subfolder: str, options: dict[str, Any]) -> None:
        self.name, self.subfolder, self.options = name, subfolder, options
        path = Path(name).expanduser()
        self.is_local = path.is_dir()
        if self.is_local:
            self.folder = path / subfolder
        elif path.exists():
            raise ValueError(
                f"{path}: is a file; pass the model's folder, or use load_layers. For a diffusion "
                "model, call register_diffusers() and then its class's from_single_file"
            )
        elif not isinstance(name, str):
            raise FileNotFoundError(f"{path}: no such folder")
        else:
            self._download_settings(name)

    def _download_settings(self, name: str) -> None:
        try:
            self._download(["*config.json", "*.index*.json", PIPELINE_INDEX])
        except errors.HFValidationError:
            raise FileNotFoundError(f"{name}: no such folder") from None
        except errors.GatedRepoError:
            raise
        except (errors.RepositoryNotFoundError, errors.LocalEntryNotFoundError) as error:
            raise FileNotFoundError(
                f"{name}: no such folder, and the Hugging Face Hub gave no such model: {error}"
            ) from error

    def _download(self, patterns: Iterable[str]) -> Exception | None:
        """Offline, makes do with the cache, and returns the error that says what it lacks."""
        if self.is_local:
            return None
        wanted = [posixpath.join(glob.escape(self.subfolder), each) for each in patterns]
        lack = None
        try:
            root = huggingface_hub.snapshot_download(
                str(self.name), allow_patterns=wanted, **self.options
            )
        except errors.LocalEntryNotFoundError as error:
            # transformers caches only the files that it reads, so its snapshots are incomplete.
            if not hasattr(error, "snapshot_path"):
                raise
            root, lack = error.snapshot_path, error
        self.folder = Path(root) / self.subfolder
        return lack

    def library(self) -> str:
        """Returns whose model this is. Raises ValueError for a whole pipeline."""
        if (file := self.folder / "config.json").is_file():
            return library_of(file)
        check_not_a_pipeline(self.folder, self.name)
        return "transformers"

    def check_declarations(self) -> None:
        """Refuses what the settings alone show to be unsupported, before any download."""
        if not self.is_local:
            refusals = Refusals(self.name if isinstance(self.name, str) else self.folder)
            refusals.add(*settings.unsupported(settings.declarations(self.folder, {})))
            refusals.raise_if_any()

    def checkpoint(self, variant: str | None = None) -> Checkpoint:
        """Returns the safetensors weights that the model's library would load."""
        stem = DIFFUSERS_STEM if self.library() == "diffusers" else "model"
        infix = f".{variant}" if variant else ""
        single, index = f"{stem}{infix}.safetensors", f"{stem}.safetensors.index{infix}.json"
        if named := self._named_weights():
            single = index = named
        if index.endswith(".json") and (self.folder / index).is_file():
            # Some producers leave the 16-bit model's index beside their single file.
            self._download([glob.escape(single), *self._shard_patterns(index)])
        elif variant or named:
            self._download([glob.escape(single)])
        else:
            self._download([single, f"{stem}-*.safetensors"])
        if not variant and not named and stem == "model":
            return Checkpoint(self.folder)
        return Checkpoint(self.folder / (index if (self.folder / index).is_file() else single))

    def pickled_weights(self) -> list[Path]:
        """Returns the files of a model that torch.save wrote, or none."""
        single, index = "pytorch_model.bin", "pytorch_model.bin.index.json"
        has_index = (self.folder / index).is_file()
        self._download([single, *(self._shard_patterns(index) if has_index else ())])
        if (self.folder / single).is_file():
            return [self.folder / single]
        return list(indexed_files(self.folder / index)) if has_index else []

    def _named_weights(self) -> str | None:
        file = self.folder / "config.json"
        name = read_json(file).get("transformers_weights") if file.is_file() else None
        return None if name is None else _inside(name, f"{file}: transformers_weights")

    def _shard_patterns(self, index: str) -> list[str]:
        shards = indexed_files(self.folder / index)
        return [glob.escape(file.relative_to(self.folder).as_posix()) for file in shards]

    def companions(self) -> dict[Path, Path]:
        """Returns the files that do not depend on the weights' format, by their relative paths."""
        lack = self._download(_COMPANIONS)
        folders = [glob.escape(folder) for folder in self._module_folders()]
        if folders:
            lack = self._download([f"{folder}/*" for folder in folders]) or lack
        if lack:
            warnings.warn(f"only the cached files are copied. {lack}", stacklevel=2)
        patterns = [*_COMPANIONS, *(f"{folder}/**/*" for folder in folders)]
        found = {file for pattern in patterns for file in self.folder.glob(pattern)}
        found -= {self.folder / name for name in MODEL_FILES if name != "generation_config.json"}
        return {
            file.relative_to(self.folder): file
            for file in sorted(found)
            if file.is_file() and not file.name.startswith(".")
            if file.parent != self.folder or ".index." not in file.name
        }

    def _module_folders(self) -> list[str]:
        """Returns the folders that sentence-transformers loads after the model."""
        if not (file := self.folder / "modules.json").is_file():
            return []
        try:
            paths = [module["path"] for module in json.loads(file.read_bytes())]
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{file}: must list modules that have a path: {error!r}") from None
        return [_inside(path, f"{file}: a path") for path in paths if path not in ("", ".", "./")]

    def has_adapter(self) -> bool:
        return (self.folder / "adapter_config.json").is_file()

    def adapter(self) -> Path:
        self._download(["adapter_model.*"])
        return self.folder


def _inside(name: object, setting: str) -> str:
    if not isinstance(name, str) or Path(name).anchor or ".." in Path(name).parts:
        raise ValueError(f"{setting} must lie in the model's folder, got {name!r}")
    return Path(name).as_posix()
