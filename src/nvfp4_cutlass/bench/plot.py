"""Draws the distance to the limit against M, and the speed-up over cuBLAS. Needs matplotlib."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from .measure import Measurement

_LINES = {
    "ours": {"color": "tab:green", "label": "nvfp4_cutlass"},
    "humming_best": {"color": "tab:red", "label": "Humming at its best"},
    "humming": {"color": "tab:orange", "label": "Humming's defaults"},
}


def by_tokens(
    measurements: Sequence[Measurement], name: str
) -> tuple[dict[int, list[float]], dict[int, list[float]]]:
    """Returns by M and layer a contender's time over the limit, and its speed-up on cuBLAS."""
    distances, speed_ups = defaultdict(list), defaultdict(list)
    for each in sorted(measurements, key=lambda each: each.problem.m):
        if time := each.microseconds.get(name):
            distances[each.problem.m].append(time / each.limit)
            speed_ups[each.problem.m].append(each.microseconds["cublas"] / time)
    return distances, speed_ups


def draw(measurements: Sequence[Measurement], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    panels = figure.subplots(1, 2)
    for name, style in _LINES.items():
        for panel, ratios in zip(panels, by_tokens(measurements, name), strict=True):
            if ratios:
                means = [statistics.geometric_mean(layers) for layers in ratios.values()]
                panel.plot(list(ratios), means, marker="o", **style)
            if name == "ours":
                low, high = ([end(layers) for layers in ratios.values()] for end in (min, max))
                panel.fill_between(list(ratios), low, high, color=style["color"], alpha=0.15)
    labels = ("time over an H100's limit", "speed-up over cuBLAS, 16-bit")
    for panel, label in zip(panels, labels, strict=True):
        panel.axhline(1, color="0.2", linewidth=0.6)
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter("{x:g}")
        panel.set(xlabel="M", ylabel=label)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(f"{title}: the layers' geometric mean, and our range")
    figure.savefig(path)
