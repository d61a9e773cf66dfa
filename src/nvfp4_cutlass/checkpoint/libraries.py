"""Tells a folder of diffusers' from one of transformers', without importing either."""

from pathlib import Path

from .files import read_json

PIPELINE_INDEX = "model_index.json"


def library_of(config_file: Path) -> str:
    config = read_json(config_file)
    is_diffusers = "_class_name" in config and "architectures" not in config
    return "diffusers" if is_diffusers else "transformers"


def components_of(folder: Path) -> list[str]:
    """Returns the subfolders of a pipeline that hold a model, or none if it is no pipeline."""
    if not (folder / PIPELINE_INDEX).is_file():
        return []
    listed = read_json(folder / PIPELINE_INDEX)
    return sorted(f.parent.name for f in folder.glob("*/config.json") if f.parent.name in listed)


def check_not_a_pipeline(folder: Path, name: object) -> None:
    if components := components_of(folder):
        raise ValueError(
            f"{name}: is a whole pipeline. Pass one of its models as subfolder (--subfolder): "
            f"{', '.join(components)}. After register_diffusers(), the pipeline's own "
            "from_pretrained loads all of it"
        )
