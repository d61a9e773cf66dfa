"""Holds the steps of the quantize command that are the same for every library's models."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..checkpoint.files import read_json
from ..checkpoint.parsers import Parts
from ..checkpoint.settings import SECTIONS, mentions_fp4
from .calibration import Observations
from .choice import Choice
from .encoding import encode_set
from .targets import Target

if TYPE_CHECKING:
    from ..integrations.hub import ModelFiles

_PIECE_VALUES = 1 << 24


@dataclass
class Summary:
    bytes_before: int = 0
    bytes_after: int = 0
    layers: int = 0
    values: int = 0
    left_float: list[str] = field(default_factory=list)
    # Each layer has the sum of its squared errors, and that of its squared weights.
    squares: dict[str, tuple[float, float]] = field(default_factory=dict)

    def note_floats(self, model: torch.nn.Module) -> None:
        linears = (n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear))
        self.left_float = [name for name in linears if name not in self.squares]


def quantize_stored(
    targets: list[Target],
    read: Callable[[str], torch.Tensor],
    method: str,
    activations: str,
    observed: Observations,
    summary: Summary,
) -> Iterator[tuple[Target, dict[str, Parts]]]:
    """Yields the weights of a weightless model's targets. `read` gives a parameter by its name."""
    for target in targets:
        for part in target.parameter_names():
            values = read(f"{target.names[0]}.{part}")
            setattr(target.module, part, torch.nn.Parameter(values, requires_grad=False))
        try:
            target.check()
        except (TypeError, ValueError) as error:
            raise ValueError(f"layer {target.names[0]!r}: {error}") from None
    encoded = encode_set(targets, method, activations, observed)
    for target, sides in zip(targets, encoded, strict=True):
        _note(summary, target, sides)
        yield target, sides
        target.module.to_empty(device="meta", recurse=False)


def chosen_targets(
    files: "ModelFiles", model: torch.nn.Module, out: Path, ignore: Sequence[str]
) -> list[Target]:
    """Returns what the command will quantize, or refuses the job from the settings alone."""
    if out.expanduser().resolve() == files.folder.resolve():
        raise ValueError(f"{out}: is the model's own folder; pass another")
    _check_not_packed(str(files.name), read_json(files.folder / "config.json"))
    choice = Choice(model, [..., *ignore])
    try:
        choice.raise_if_refused(lambda patterns: f"pass --ignore {shlex.join(patterns)}")
    except TypeError as error:  # Here the fault lies in a file, not in the calling code.
        raise ValueError(str(error)) from None
    return choice.targets


def _check_not_packed(name: str, config: dict[str, Any]) -> None:
    """Refuses, before any weight is downloaded, a model whose config declares integers or FP4."""
    for settings in filter(None, map(config.get, SECTIONS)):
        method = settings.get("quant_method") if isinstance(settings, dict) else None
        if method in ("gptq", "awq", "bitsandbytes") or mentions_fp4({"": settings}):
            raise ValueError(f"{name}: is quantized already; pass the 16-bit or FP8 model")


def without_quantization(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a config without the settings of an FP8 source, which may be in any section."""
    return {
        key: without_quantization(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in SECTIONS
    }


def _note(summary: Summary, target: Target, sides: dict[str, Parts]) -> None:
    error = total = 0.0
    for side, (floats, _) in target.sides().items():
        step = max(1, _PIECE_VALUES // floats[0].numel())
        for piece in (slice(first, first + step) for first in range(0, len(floats), step)):
            wanted = floats[piece].float()
            error += float((sides[side].weight[piece].dequantize() - wanted).square().sum())  # type: ignore[index]
            total += float(wanted.square().sum())
        summary.layers += floats.shape[:-2].numel()
        summary.values += floats.numel()
    summary.squares[target.names[0]] = (error, total)
