"""What is measured."""

from ..kernels.call import Problem

_LAYERS = [(7168, 16384), (4096, 7168), (7168, 2048), (4096, 4096), (28672, 4096)]
_TOKENS = [1, 8, 16, 32, 64, 128, 256, 512, 1024, 4096]

SUITES = {
    # The GPU MODE tasks' benchmark shapes, NVFP4 x NVFP4.
    "nvfp4": [
        Problem(1, 7168, 16384, 1, "nvfp4"),
        Problem(1, 4096, 7168, 8, "nvfp4"),
        Problem(1, 7168, 2048, 4, "nvfp4"),
        *(Problem(128, n, k, 1, "nvfp4") for n, k in _LAYERS[:3]),
    ],
    # Linear layers from decode to prefill, with bf16 activations.
    "grid": [Problem(m, n, k, 1, "bf16") for n, k in _LAYERS for m in _TOKENS],
}
