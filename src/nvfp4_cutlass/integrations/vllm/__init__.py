"""The vLLM plug-in: `--quantization nvfp4_cutlass`.

vLLM calls `register` in every process, whether or not its user wants us. So this imports as little
of vLLM as it can, and the rest waits until we are asked for.
"""

import warnings


def register() -> None:
    try:
        from . import entry  # noqa: F401
    except Exception as error:  # vLLM would not start if this were raised.
        from .settings import NAME, VLLM_VERSION

        warnings.warn(
            f"--quantization {NAME} is not available, because it needs vLLM {VLLM_VERSION} and "
            f"this one's interface differs: {error!r}",
            stacklevel=2,
        )
