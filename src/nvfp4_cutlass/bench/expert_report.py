"""Formats measurements of expert layers as a table and as JSON."""

import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from .expert_cases import BANDS
from .expert_layer import Measurement

LEGEND = """\
A whole SiLU expert layer in bf16, from ids to the summed output. Cold L2, CUDA graphs, median.
limit: two launches that read each active expert once, or run at the peak, on an H100.
Humming: its better mode, with its routing prepared beforehand, and a fused activation and sum."""
HEADER = (
    f"{'layer':<20}{'tokens':>7}{'us':>9}{'limit':>9}{'x limit':>9}{'Humming':>9}{'speed-up':>10}"
)


def row(m: Measurement) -> str:
    ours = m.microseconds["ours"]
    peer = f"{m.humming:>9.1f}{m.humming / ours:>10.2f}" if m.humming else f"{'-':>9}{'-':>10}"
    return f"{m.shape.name:<20}{m.tokens:>7}{ours:>9.1f}{m.limit:>9.1f}{ours / m.limit:>9.2f}{peer}"


def summary(measurements: Sequence[Measurement]) -> Iterator[str]:
    """Yields a line of geometric means for each band of token counts."""
    for low, high in BANDS:
        if band := [m for m in measurements if low <= m.tokens <= high]:
            distance = statistics.geometric_mean(m.microseconds["ours"] / m.limit for m in band)
            line = f"{low} to {high} tokens: {distance:.2f} x the limit"
            if leads := [m.humming / m.microseconds["ours"] for m in band if m.humming]:
                lead = statistics.geometric_mean(leads)
                line += f", {lead:.2f} x as fast as Humming (least: {min(leads):.2f})"
            yield line


def results(measurements: Sequence[Measurement]) -> list[dict[str, Any]]:
    return [{**dataclasses.asdict(m), "limit": m.limit} for m in measurements]
