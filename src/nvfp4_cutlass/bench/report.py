"""Measurements as a table and as JSON."""

import importlib.metadata
from collections.abc import Sequence
from typing import Any

import torch

from .. import __version__
from .measure import Measurement

_FORMAT_VERSION = 1
_SHAPE_FIELDS = ("m", "n", "k", "batch", "activations")
_PEERS = {
    "read_only": "read",
    "cublas": "cuBLAS",
    "humming": "Humming",
    "humming_pdl": "+PDL",
    "scaled_mm": "torch",
}

LEGEND = """\
Cold L2, CUDA graphs, median. The last columns are our time over another's: below 1 is faster.
read: a kernel that only reads the weights' bytes. cuBLAS: on 16-bit operands decoded beforehand.
Humming (16-bit activations): its defaults, then the same with dependent launch.
torch (Blackwell, NVFP4 activations): its scaled_mm, on blocked scales."""
HEADER = (
    f"{'M x N x K x L':<22}{'input':<7}{'kernel':<30}{'us':>8}{'GB/s':>7}{'TFLOP/s':>9}"
    + "".join(f"{title:>9}" for title in _PEERS.values())
)


def row(measurement: Measurement) -> str:
    p, times = measurement.problem, measurement.microseconds
    ratios = (f"{times['ours'] / times[peer]:.2f}" if peer in times else "-" for peer in _PEERS)
    return (
        f"{f'{p.m}x{p.n}x{p.k}x{p.batch}':<22}{p.activations:<7}"
        f"{f'{measurement.backend} {measurement.config}':<30}{times['ours']:>8.1f}"
        f"{measurement.gigabytes_per_second:>7.0f}{measurement.teraflops:>9.1f}"
    ) + "".join(f"{ratio:>9}" for ratio in ratios)


def results(measurements: Sequence[Measurement]) -> list[dict[str, Any]]:
    return [
        {
            **{field: getattr(measurement.problem, field) for field in _SHAPE_FIELDS},
            "backend": measurement.backend,
            "config": measurement.config,
            "microseconds": measurement.microseconds,
            "gigabytes_per_second": measurement.gigabytes_per_second,
            "teraflops": measurement.teraflops,
        }
        for measurement in measurements
    ]


def as_json(results: list[dict[str, Any]], gpu_name: str, **settings: object) -> dict[str, Any]:
    versions = {
        "nvfp4_cutlass": __version__,
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
    }
    if any("humming" in name for result in results for name in result["microseconds"]):
        versions["humming"] = importlib.metadata.version("humming-kernels")
    return {
        "format_version": _FORMAT_VERSION,
        "gpu": gpu_name,
        "versions": versions,
        **settings,
        "results": results,
    }
