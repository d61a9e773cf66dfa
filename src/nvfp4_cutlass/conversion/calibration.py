"""What each weight's inputs are like, from running the float model."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..checkpoint.refusals import some_of
from ..formats.dtypes import kind_of
from ..formats.feedback import Moments
from ..formats.scaling import largest_of
from .targets import Target

Batch = torch.Tensor | Mapping[str, Any]


@dataclass
class Seen:
    largest: torch.Tensor  # of all the experts together, so that it serves those never reached
    moments: Moments | None


Observations = dict[str, dict[str, Seen]]  # by the target's first name, then by its input's


@torch.no_grad()
def observe(
    model: torch.nn.Module, targets: list[Target], batches: Iterable[Batch], wants_moments: bool
) -> Observations:
    """Leaves out the targets that no batch reaches, and the model as it was."""
    if isinstance(batches, str | Mapping) or not isinstance(batches, Iterable):
        raise TypeError(f"calibration must be an iterable of batches, got {kind_of(batches)}")
    found: Observations = {}
    keep: torch.Tensor | None = None

    def note(target: Target, module: object, args: tuple[Any, ...], keywords: Any) -> None:
        weight, _ = next(iter(target.sides().values()))
        # accelerate brings the inputs to the weight's device only after this hook.
        given = [each for each in (*args, *keywords.values()) if isinstance(each, torch.Tensor)]
        with torch.autocast(weight.device.type, enabled=False):
            for name, index, x in target.inputs([t.to(weight.device) for t in given], keep):
                inputs = found.setdefault(target.names[0], {})
                if name not in inputs:
                    shape = (weight.shape[:-2].numel(), x.shape[-1], target.longest_span)
                    moments = Moments(*shape, x.device) if wants_moments else None
                    inputs[name] = Seen(largest_of(x), moments)
                seen = inputs[name]
                seen.largest = torch.maximum(seen.largest, largest_of(x))
                if seen.moments is not None:
                    seen.moments.add(x, index)

    device = next(model.parameters()).device
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        for target in targets:
            hook = functools.partial(note, target)
            undo.enter_context(target.module.register_forward_pre_hook(hook, with_kwargs=True))
        for batch in batches:
            args, keywords = _arguments(batch, device)
            mask = keywords.get("attention_mask")
            keep = mask.flatten() != 0 if getattr(mask, "ndim", 0) == 2 else None  # type: ignore[union-attr]
            model(*args, **keywords)
    _check(found)
    return found


def _arguments(batch: object, device: torch.device) -> tuple[list[Any], dict[str, Any]]:
    if isinstance(batch, torch.Tensor):
        return [torch.atleast_2d(batch).to(device)], {}
    if isinstance(batch, Mapping):
        return [], {k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in batch.items()}
    raise TypeError(
        "each batch of calibration must be a tensor of ids or a dict of the model's arguments, "
        f"got {kind_of(batch)}"
    )


def _check(found: Observations) -> None:
    if not found:
        raise ValueError("calibration holds no batch, or none that reaches a layer to be quantized")
    if spoiled := [
        name
        for name, inputs in found.items()
        if not all(seen.largest.square().isfinite() for seen in inputs.values())
    ]:
        raise ValueError(
            f"calibration gave NaN or infinity as the input of {some_of(spoiled)}; if the model is "
            "float16, try bfloat16"
        )
