"""Registers our name with vLLM, and hands over to the config of the checkpoint's producer."""

from typing import Any, NoReturn

import vllm
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from . import settings


@register_quantization_config(settings.NAME)
class Entry(QuantizationConfig):
    def __new__(cls) -> NoReturn:
        # vLLM makes an instance only for a checkpoint that declares no quantization.
        raise settings.refusal(settings.NO_NVFP4)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: object = None, user_quant: object = None, *_: object, **__: object
    ) -> str | None:
        """Any release of vLLM may ask this about any quantized model, so it takes any arguments."""
        if user_quant != settings.NAME:
            return None
        settings.check_version(vllm.__version__)
        return settings.NAME

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> QuantizationConfig:
        settings.check_version(vllm.__version__)
        kind = settings.kind_of_checkpoint(config)
        from .configs import BY_KIND

        return BY_KIND[kind].from_config(config)
