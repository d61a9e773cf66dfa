"""Checks what a folder holds already, so that a save leaves one whole model in it."""

import contextlib
import filecmp
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from . import staging
from .files import DIFFUSERS_STEM, PathLike, indexed_files, read_json
from .refusals import some_of

# These are the weights, and the settings that describe them.
MODEL_FILES = (
    "model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors",
    "pytorch_model*.bin", "pytorch_model.bin.index.json", "config.json", "generation_config.json",
    "hf_quant_config.json", "quantization_config.json", "quantize_config.json",
    f"{DIFFUSERS_STEM}.safetensors", f"{DIFFUSERS_STEM}.safetensors.index.json",
    f"{DIFFUSERS_STEM}-*-of-?????.safetensors", f"{DIFFUSERS_STEM}.bin",
    f"{DIFFUSERS_STEM}.bin.index.json", f"{DIFFUSERS_STEM}-*-of-?????.bin",
)  # fmt: skip
# Loaders read these beside a model: its tokenizer, template, processor and pooling.
TOKENIZER_FILES = (
    "tokenizer*.json", "tokenizer.model*", "special_tokens_map.json", "added_tokens.json",
    "vocab*.json", "vocab.txt", "merges.txt", "bpe.codes", "spiece.model", "sentencepiece*.model",
    "tiktoken.model", "*.tiktoken", "*.spm", "tekken.json", "normalizer.json", "chat_template.*",
    "additional_chat_templates", "*processor_config.json", "audio_tokenizer_config.json",
    "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json",
)  # fmt: skip
_IDENTITY = (
    "model_type", "vocab_size", "hidden_size", "num_hidden_layers", "bos_token_id", "eos_token_id",
)  # fmt: skip


class Destination:
    """Guards the folder of a save. Making one raises each refusal that needs no written file.

    Args:
        sources: files that the save must not replace.
        companions: by their paths in the folder, the files that are copied with the model. With
            None, the caller saves the tokenizer, so the folder may keep one.
    """

    def __init__(
        self,
        path: PathLike,
        overwrite: bool,
        sources: Iterable[Path] = (),
        companions: Mapping[Path, Path] | None = None,
    ) -> None:
        self.path, self._overwrite = Path(path).expanduser().resolve(), overwrite
        self._sources, self._companions = list(sources), companions
        if self.path.exists() and not self.path.is_dir():
            raise FileExistsError(f"{self.path}: already exists, and is not a folder")
        staging.recover(self.path)
        self._displaced(companions or {})

    def staged(self) -> contextlib.AbstractContextManager[Path]:
        """Gives a folder to write in. Its files enter the destination if no error is raised."""
        return staging.staged(self.path, self._displaced_by)

    def check_tokenizer(self, config: Mapping[str, Any]) -> None:
        """Refuses to leave the tokenizer of a model that is replaced beside another model."""
        old, tokenizer = self.path / "config.json", self._matching(TOKENIZER_FILES)
        if not tokenizer or not old.is_file():
            return
        with contextlib.suppress(ValueError):
            if _identity(read_json(old)) == _identity(config):
                return
        raise FileExistsError(
            f"{self.path}: holds another model, whose {_names(tokenizer)} would be loaded with "
            "this one. Pass another folder, or remove them and save the tokenizer after the model"
        )

    def _displaced_by(self, new: Path) -> list[Path]:
        files = filter(Path.is_file, new.rglob("*"))
        return self._displaced({file.relative_to(new): file for file in files})

    def _displaced(self, arriving: Mapping[Path, Path]) -> list[Path]:
        """Returns what must leave the folder, or raises if some of it may not."""
        model = self._model_files()
        self._check_bystanders(model)
        others = {self.path / own.parts[0] for own in arriving}
        if self._companions is not None:
            others.update(self._matching(TOKENIZER_FILES))
        leaving = list(dict.fromkeys([*model, *sorted(filter(os.path.lexists, others))]))
        names = {file.name for file in leaving}
        for source in self._sources:
            if any(step.name in names and self._holds(step) for step in _steps_to(source)):
                raise ValueError(
                    f"{self.path}: saving there would destroy {source}, which this model is made "
                    "from; pass another folder"
                )
        lost = [file for file in leaving if file in model or not self._returns(file, arriving)]
        if lost and not self._overwrite:
            raise FileExistsError(
                f"{self.path}: already exists, and holds {_names(lost)}. Pass another folder, or "
                "replace them with overwrite=True (--overwrite)"
            )
        return leaving

    def _check_bystanders(self, model: list[Path]) -> None:
        """Refuses files that would change the saved model, but are not ours to delete."""
        if (self.path / "adapter_config.json").exists():
            raise FileExistsError(
                f"{self.path}: holds a peft adapter, which loaders would apply to this model, even "
                "if it is merged already. Pass another folder, or move the adapter"
            )
        if strays := [file for file in self._matching(["*.safetensors"]) if file not in model]:
            raise FileExistsError(
                f"{self.path}: holds {_names(strays)}, which a server would load as a part of this "
                "model. Pass another folder, or move them"
            )

    def _model_files(self) -> list[Path]:
        shards: list[Path] = []
        with contextlib.suppress(OSError, ValueError):
            shards += indexed_files(self.path / "model.safetensors.index.json")
        here = [file for file in shards if file.parent == self.path and os.path.lexists(file)]
        return self._matching(MODEL_FILES) + here

    def _matching(self, patterns: Iterable[str]) -> list[Path]:
        files = (file for pattern in patterns for file in sorted(self.path.glob(pattern)))
        return [file for file in files if not file.name.startswith(".")]

    def _holds(self, file: Path) -> bool:
        return file.parent.exists() and file.parent.samefile(self.path)

    def _returns(self, leaving: Path, arriving: Mapping[Path, Path]) -> bool:
        """Tells whether each file at or under `leaving` is replaced by an equal one."""
        files = filter(Path.is_file, [leaving, *leaving.rglob("*")])
        twins = ((file, arriving.get(file.relative_to(self.path))) for file in files)
        return all(twin and filecmp.cmp(file, twin, shallow=False) for file, twin in twins)


def _names(files: Iterable[Path]) -> str:
    return some_of(file.name for file in files)


def _identity(config: Mapping[str, Any]) -> list[object]:
    sections = (config, config.get("text_config") or {})
    return [section.get(key) for section in sections for key in _IDENTITY]


def _steps_to(file: Path) -> Iterator[Path]:
    """Yields each file, folder and link that opening `file` passes through."""
    pending = [file.absolute()]
    seen: set[Path] = set()
    while pending:
        path = pending.pop()
        for step in {path, *path.parents} - seen:
            seen.add(step)
            yield step
            if step.is_symlink():
                pending.append(step.parent.resolve() / step.readlink())
