"""Chooses the files and the class for from_pretrained, then calls transformers' loader."""

import copy
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping

from ...checkpoint.files import Checkpoint, Entry, PathLike, read_json
from ...checkpoint.limits import check_counts
from ...formats.dtypes import activation_dtypes
from .. import hub
from ..arguments import Loading
from .placement import Placement
from .quantizer import Request, set_quantization_config

# Where `architectures` is of no use, the first of these that knows the config gives the class.
_MAPPINGS = (
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "MODEL_FOR_CAUSAL_LM_MAPPING",
    "MODEL_MAPPING",
)


class _Unread(NamedTuple):
    """Lets transformers read a tensor only when it needs it, as it does a safetensors slice."""

    entry: Entry

    def __getitem__(self, index: Any) -> torch.Tensor:  # type: ignore[override]
        return self.entry.read()[index]

    def get_dtype(self) -> str:
        return self.entry.dtype

    def get_shape(self) -> list[int]:
        return list(self.entry.shape)


def load(loading: Loading, keywords: dict[str, Any]) -> Any:
    given, device, dtype, activations = loading
    files, name, options = given, given.name, given.options
    if given.has_adapter() and not (given.folder / "config.json").is_file():
        name = str(read_json(given.folder / "adapter_config.json").get("base_model_name_or_path"))
        files = hub.ModelFiles(name, "", options | {"revision": None})
    model_class, config, keywords = _architecture(files.folder, keywords)
    files.check_declarations()
    if files is given and given.has_adapter():
        _check_not_merged(name, given.folder, config)
    if keywords.get("generation_config") is None:
        keywords["generation_config"] = _generation_config(files.folder, config)
    checkpoint = files.checkpoint(keywords.pop("variant", None))
    set_quantization_config(config, Request(checkpoint, device, activations, dtype is not None))
    stored_dtype = config.dtype if config.dtype in activation_dtypes(torch.device("cpu")) else None
    try:
        result = model_class.from_pretrained(
            None,
            config=config,
            state_dict={key: _Unread(entry) for key, entry in checkpoint.entries.items()},
            dtype=dtype or stored_dtype or torch.bfloat16,
            **keywords,
        )
    except (KeyError, ZeroDivisionError) as error:
        raise _bad_setting(files.folder, model_class, error) from error
    model = result[0] if isinstance(result, tuple) else result
    model.name_or_path = model.config.name_or_path = os.fspath(name)
    if given.has_adapter():
        model.load_adapter(str(given.adapter()), keywords.get("adapter_name"))
    return result


def _check_not_merged(name: PathLike, folder: Path, config: Any) -> None:
    """Refuses to apply an adapter twice. The model's own save_pretrained can leave it there."""
    base = str(read_json(folder / "adapter_config.json").get("base_model_name_or_path"))
    is_for_this = base == os.fspath(name) or Path(base).resolve() == folder.resolve()
    if getattr(config, "has_merged_adapters", False) and not is_for_this:
        raise ValueError(
            f"{folder}: holds a model with merged adapters, beside an adapter that was made for "
            f"{base!r} and may be one of them. Move the adapter to a folder of its own"
        )


def skeleton(folder: Path) -> Any:
    """Returns the model that a folder's config.json describes, without weights."""
    model_class, config, _ = _architecture(folder, {})
    set_quantization_config(config, None)
    del config.quantization_config
    with torch.device("meta"):
        try:
            return model_class(config).eval()
        except (KeyError, ZeroDivisionError) as error:
            raise _bad_setting(folder, model_class, error) from error


def load_floats(checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> Any:
    """Returns the whole model of a checkpoint whose entries are all floats."""
    empty = skeleton(checkpoint.folder)
    state = {key: _Unread(entry) for key, entry in checkpoint.entries.items()}
    return type(empty).from_pretrained(
        None, config=empty.config, state_dict=state, dtype=dtype, device_map=device
    )


def check_loadable(checkpoint: Checkpoint) -> str:
    """Raises what from_pretrained would before it reads a weight, or returns the class's name."""
    model = skeleton(checkpoint.folder)
    Placement(model, checkpoint, get_model_conversion_mapping(model))
    return type(model).__name__


def _bad_setting(folder: Path, model_class: type, error: Exception) -> ValueError:
    """Explains what transformers raises for an unknown activation or a count of zero."""
    cause = f"does not know {error}" if isinstance(error, KeyError) else "divides by a size of 0"
    return ValueError(f"{folder / 'config.json'}: {model_class.__name__} {cause}")


def _architecture(folder: Path, keywords: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """Returns the model's class, its config, and the keywords that were not for the config."""
    file, config = folder / "config.json", keywords.pop("config", None)
    if isinstance(config, transformers.PreTrainedConfig):
        check_counts("config", config.to_dict())
        return _model_class(file, config.to_dict()), copy.deepcopy(config), keywords
    if config is not None:
        file = Path(config) / "config.json" if os.path.isdir(config) else Path(config)
    if not file.is_file():
        raise FileNotFoundError(f"{file}: is missing; for layers without a model, use load_layers")
    content = read_json(file)
    check_counts(file, content | keywords)
    model_class = _model_class(file, content)
    content["architectures"] = [model_class.__name__]
    try:
        config, rest = _config_class(model_class, content).from_dict(
            content, return_unused_kwargs=True, **keywords
        )
    except Exception as error:  # Its validation raises many unrelated types.
        raise ValueError(f"{file}: {error}") from error
    return model_class, config, rest


def _model_class(file: Path, content: dict[str, Any]) -> Any:
    names, kind = content.get("architectures"), content.get("model_type")
    first = str(names[0]) if isinstance(names, list) and names else ""
    named: Any = getattr(transformers, first, None)
    if hasattr(named, "config_class"):
        return named
    if isinstance(kind, str) and kind in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[kind]
        for mapping in (getattr(transformers, name) for name in _MAPPINGS):
            if config_class in mapping:
                return mapping[config_class]
    raise ValueError(
        f"{file}: transformers {transformers.__version__} knows neither the architectures "
        f"{names!r} nor the model_type {kind!r}. Upgrade it; code from a checkpoint is never run"
    )


def _config_class(model_class: Any, content: dict[str, Any]) -> Any:
    """Returns the model_type's own config class if it borrows this model, as Sarvam's does GLM's.

    Only that class knows the checkpoint's settings, and the names of its tensors.
    """
    kind, usual = content.get("model_type"), model_class.config_class
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        return usual
    own = transformers.CONFIG_MAPPING[kind]
    if own.__module__ == usual.__module__:
        return usual
    models = (getattr(transformers, name).get(own, None) for name in _MAPPINGS)
    return own if any(getattr(each, "config_class", None) is usual for each in models) else usual


def _generation_config(folder: Path, config: Any) -> Any:
    file = folder / "generation_config.json"
    if not file.is_file():
        return transformers.GenerationConfig.from_model_config(config)
    content = read_json(file)
    for key, value in content.items():
        tokens = value if isinstance(value, list) else [value]
        if key.endswith("_token_id") and not all(isinstance(t, int | None) for t in tokens):
            raise ValueError(f"{file}: {key} must be an integer or a list of them, got {value!r}")
    return transformers.GenerationConfig.from_dict(content)
