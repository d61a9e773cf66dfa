"""Makes transformers' own loaders send FP4 checkpoints to us.

transformers' registry refuses a second handler for a method such as compressed-tensors, of which
only the FP4 checkpoints are ours. So we step in just before it looks the method up.
"""

import functools
import os
from typing import Any

from transformers import modeling_utils

from ...checkpoint.files import Checkpoint
from ...checkpoint.limits import check_counts
from ...checkpoint.settings import OWN_METHOD, mentions_fp4
from ...checkpoint.survey import FP4_KINDS, survey
from .quantizer import Request, set_quantization_config

_METHODS = ("modelopt", "compressed-tensors", "mxfp4", "auto-round", "fp8", "fouroversix")


@functools.cache
def register() -> None:
    usual = modeling_utils.get_hf_quantizer  # type: ignore[attr-defined]

    @functools.wraps(usual)
    def choose(config: Any, quantization_config: Any, *args: Any, **keywords: Any) -> Any:
        # A caller who passes a quantization_config has asked for its handler.
        if quantization_config is None and _is_ours(config):
            check_counts(f"{config.name_or_path}'s config", config.to_dict())
            set_quantization_config(config, Request())
        return usual(config, quantization_config, *args, **keywords)

    modeling_utils.get_hf_quantizer = choose  # type: ignore[attr-defined]
    _guard_plain_loads()


def _guard_plain_loads() -> None:
    """Stops a load of FP4 files that were found too late, since it would leave random weights.

    transformers chooses a handler before it has resolved a name on the Hub, or a subfolder.
    """
    owner: Any = modeling_utils.PreTrainedModel
    usual = owner._load_pretrained_model

    @functools.wraps(usual)
    def load(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **keywords: Any
    ) -> Any:
        if load_config.hf_quantizer is None and checkpoint_files and _holds_fp4(checkpoint_files):
            raise ValueError(
                f"{checkpoint_files[0]}: holds FP4 weights, but its config.json declares no format "
                "that transformers knows. Load it with nvfp4_cutlass.from_pretrained"
            )
        return usual(model, state_dict, checkpoint_files, load_config, **keywords)

    owner._load_pretrained_model = staticmethod(load)


def _is_ours(config: Any) -> bool:
    sections = (config, config.get_text_config(decoder=True))
    declared = (getattr(section, "quantization_config", None) for section in sections)
    settings: Any = next(filter(None, declared), {})
    if not isinstance(settings, dict):
        return False
    method = str(settings.get("quant_method", "modelopt"))  # ModelOpt's older exports name none.
    if method == OWN_METHOD or not method.startswith(_METHODS):
        return False
    if method == "fouroversix":  # Its other formats have the same tensors as its NVFP4.
        is_nvfp4 = (settings.get("weight_dtype") or settings.get("dtype")) == "nvfp4"
        return is_nvfp4 and not settings.get("keep_master_weights")
    # DeepSeek-V4 declares FP8, and says beside that section that its experts are FP4.
    experts = {"expert_dtype": getattr(sections[1], "expert_dtype", None)}
    if mentions_fp4(experts | settings):
        return True
    # Older exports, ours among them, say nothing in config.json.
    return os.path.isdir(config.name_or_path) and _holds_fp4(config.name_or_path)


def _holds_fp4(path: str | list[str]) -> bool:
    try:
        weights = survey(Checkpoint(path))
    except (OSError, ValueError):
        return False  # transformers may know what to make of it
    return any(w.kind in FP4_KINDS and w.data_part and len(w.keys) > 1 for w in weights)
