"""Draws speed-up against M, one panel for each layer. Needs matplotlib."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from .measure import Measurement

# Dense 16-bit TFLOP/s that an H100 or H200 sustains; on a faster GPU the limit is drawn too low.
_TENSOR_TERAFLOPS = 800
_LINES = {
    "limit": {"color": "0.5", "linestyle": "--", "label": "limit (memory or tensor cores)"},
    "ours": {"color": "tab:green", "marker": "o", "label": "nvfp4_cutlass"},
    "humming": {"color": "tab:orange", "marker": ".", "label": "Humming"},
    "humming_pdl": {"color": "tab:red", "marker": ".", "label": "Humming with PDL"},
}


def speed_ups(measurement: Measurement) -> dict[str, float]:
    """Of each contender, and of the limit, over cuBLAS on 16-bit weights."""
    times = dict(measurement.microseconds)
    times["limit"] = max(
        times["read_only"], times["ours"] * measurement.teraflops / _TENSOR_TERAFLOPS
    )
    return {name: times["cublas"] / times[name] for name in _LINES if name in times}


def draw(measurements: Sequence[Measurement], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    layers = [
        list(group)
        for _, group in itertools.groupby(measurements, lambda x: (x.problem.n, x.problem.k))
    ]
    figure = Figure(figsize=(max(6, 2.6 * len(layers)), 3.4), layout="constrained")
    panels = figure.subplots(1, len(layers), sharey=True, squeeze=False)[0]
    for panel, layer in zip(panels, layers, strict=True):
        tokens, points = [x.problem.m for x in layer], [speed_ups(x) for x in layer]
        for name in points[0]:
            panel.plot(tokens, [point[name] for point in points], **_LINES[name])
        panel.axhline(1, color="0.2", linewidth=0.6)
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter("{x:g}")
        panel.set(xlabel="M", title=f"N={layer[0].problem.n}, K={layer[0].problem.k}")
    panels[0].set(ylabel="speed-up over cuBLAS, 16-bit", ylim=(0, None))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(title)
    figure.savefig(path)
