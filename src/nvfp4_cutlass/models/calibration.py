"""Runs the float model, and gathers statistics of each weight's inputs."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..checkpoint.refusals import some_of
from ..formats.dtypes import kind_of
from ..formats.gptq import Moments
from ..formats.scaling import largest_of
from .targets import Target

Batch = torch.Tensor | Mapping[str, Any]

# With less than this, input scales come out too small, and real inputs saturate. The measurements
# are in docs/quantizing.md.
LEAST_TOKENS = 128
_LEAST_TRIGRAMS = 16  # Counting different tokens instead would refuse DNA, which has four.


@dataclass
class Seen:
    largest: torch.Tensor  # It covers all the experts, so that it serves those never reached.
    moments: Moments | None
    rows: int = 0


Observations = dict[str, dict[str, Seen]]  # The keys are a target's first name and its input's.


@torch.no_grad()
def observe(
    model: torch.nn.Module, targets: list[Target], batches: Iterable[Batch], wants_moments: bool
) -> Observations:
    """Runs the batches, and returns what the inputs were like of each target that got enough.

    The model is left as it was.
    """
    if isinstance(batches, str | Mapping) or not isinstance(batches, Iterable):
        raise TypeError(f"calibration must be an iterable of batches, got {kind_of(batches)}")
    found: Observations = {}
    token_ids: list[torch.Tensor] = []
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
                seen.rows += len(x)
                if seen.moments is not None:
                    seen.moments.add(x, index)

    device = next(model.parameters()).device
    with evaluating(model), contextlib.ExitStack() as undo:
        for target in targets:
            hook = functools.partial(note, target)
            undo.enter_context(target.module.register_forward_pre_hook(hook, with_kwargs=True))
        for batch in batches:
            args, keywords = _arguments(batch, device)
            mask = keywords.get("attention_mask")
            keep = mask.flatten() != 0 if getattr(mask, "ndim", 0) == 2 else None  # type: ignore[union-attr]
            model(*args, **keywords)
            ids = args[0] if args else keywords.get("input_ids")
            if isinstance(ids, torch.Tensor) and not ids.is_floating_point():
                has_mask = keep is not None and len(keep) == ids.numel()
                token_ids.append((ids.flatten()[keep] if has_mask else ids).cpu())
    _check(found)
    if token_ids:
        check_enough(token_ids, "calibration")
    rows = {name: min(seen.rows for seen in inputs.values()) for name, inputs in found.items()}
    _check_count(max(rows.values()), "calibration")
    return {name: inputs for name, inputs in found.items() if rows[name] >= LEAST_TOKENS}


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Puts the model in eval mode, and afterwards gives each module its own mode back."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        yield


def check_enough(batches: Sequence[torch.Tensor], source: str) -> None:
    """Refuses token ids that are too few, or too repetitive, to stand for a model's inputs."""
    _check_count(sum(ids.numel() for ids in batches), source)
    trigrams: set[tuple[int, ...]] = set()
    for batch in batches:
        ids = batch.flatten().tolist()
        trigrams.update(zip(ids, ids[1:], ids[2:], strict=False))
        if len(trigrams) >= _LEAST_TRIGRAMS:
            return
    raise ValueError(
        f"{source} repeats itself: it has {len(trigrams)} different runs of three tokens, and at "
        f"least {_LEAST_TRIGRAMS} are needed. Give text like what the model will see"
    )


def _check_count(tokens: int, source: str) -> None:
    if tokens < LEAST_TOKENS:
        raise ValueError(
            f"{source} has too few tokens: it gives {tokens}, and at least {LEAST_TOKENS} are "
            "needed, or the input scales would clip real inputs. A few thousand are better"
        )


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
