"""Assembles one layer's experts, whether a checkpoint stores them stacked or one by one."""

import re
from typing import NamedTuple

import torch

from ..formats.fp8 import FP8Tensor
from ..formats.joining import stack
from ..formats.tensor import NVFP4Tensor
from ..nn.holder import Weight
from .parsers import Parts, Stacking
from .reader import Reader
from .refusals import some_of
from .survey import Stored

_ROLES = {
    "gate_up": "gate_up",
    **dict.fromkeys(("gate", "w1", "fc1"), "gate"),
    **dict.fromkeys(("up", "w3", "fc3"), "up"),
    **dict.fromkeys(("down", "w2", "fc2"), "down"),
}
_NAME = re.compile(rf"(.*?)(?:\.(\d+))?\.({'|'.join(_ROLES)})(?:_projs?)?(?:\.(\d+))?")


class Slot(NamedTuple):
    role: str
    expert: int | None  # None means that the weight is a stack of all the experts.


def parse(name: str) -> tuple[str, Slot] | None:
    """Returns the owner and slot of `owner.3.up_proj`, `owner.up_proj.3` or `owner.up_proj`."""
    if not (match := _NAME.fullmatch(name)):
        return None
    number = match[2] or match[4]
    return match[1], Slot(_ROLES[match[3]], None if number is None else int(number))


class Architecture(NamedTuple):
    """Describes the sizes and the layout that the model expects of its experts."""

    experts: int
    hidden: int
    inner: int
    has_gate: bool
    has_bias: bool
    stacking: Stacking

    def shape(self, role: str) -> tuple[int, int]:
        if role == "down":
            return self.hidden, self.inner
        return self.inner * (2 if role == "gate_up" else 1), self.hidden

    def halves(self) -> dict[str, slice]:
        """Returns which rows of gate_up are the gate's, and which are up's."""
        if self.stacking.is_interleaved:
            return {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
        return {"gate": slice(self.inner), "up": slice(self.inner, None)}


class StoredExperts:
    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.weights: list[tuple[Slot, Stored]] = []

    def check(self, reader: Reader) -> int:
        """Checks from the headers that the weights make up the layer, and returns their bytes."""
        wanted, by_role = self.architecture, self._by_role()
        first = ["gate_up"] if "gate_up" in by_role else ["gate", "up"]
        roles = [*(first if wanted.has_gate else ["up"]), "down"]
        if extra := by_role.keys() - roles:
            raise ValueError(f"the model's experts have no place for a {min(extra)} weight")
        total = 0
        for role in roles:
            given = by_role.get(role, [])
            numbers = [slot.expert for slot, _ in given]
            if numbers not in ([None], list(range(wanted.experts))):
                absent = [str(n) for n in sorted(set(range(wanted.experts)).difference(numbers))]
                raise ValueError(
                    f"the {role} weight is missing, or is not quantized as the others are, for "
                    f"experts {some_of(absent)}"
                    if absent
                    else f"it has {len(given)} {role} weights for the {wanted.experts} experts of "
                    "config.json"
                )
            outlines = [reader.outline(each, self.stacking(slot, each)) for slot, each in given]
            lead = [wanted.experts] if numbers == [None] else []
            self._check_alike(role, outlines, [*lead, *wanted.shape(role)])
            total += sum(parts.weight.nbytes for parts in outlines)
        return total

    def _check_alike(self, role: str, outlines: list[Parts], shape: list[int]) -> None:
        for parts in outlines:
            if list(parts.weight.shape) != shape:
                raise ValueError(
                    f"its shape contradicts config.json: {role} is {list(parts.weight.shape)}, "
                    f"not {shape}"
                )
            if (parts.bias is not None) != self.architecture.has_bias:
                state = "lacks its" if parts.bias is None else "has no place for a"
                raise ValueError(f"the experts' {role} {state} bias")
            if parts.pre_quant_scale is not None:
                raise ValueError("experts with a pre_quant_scale are not supported")
        weights = [parts.weight for parts in outlines]
        if len({w.scale.shape if isinstance(w, FP8Tensor) else None for w in weights}) > 1:
            raise ValueError(f"the experts' {role} weights are not all in one format")

    def stacking(self, slot: Slot, stored: Stored) -> Stacking:
        """Returns how this weight lies. A square one lies as the layer's other weights do."""
        own = self.architecture.stacking
        if len(stored.shape) != 3 or stored.data_part == "weight_fp8":
            return own._replace(is_transposed=False)
        for each_slot, each in ((slot, stored), *self.weights):
            n, k = self.architecture.shape(each_slot.role)
            if n != k and each.kind == "FP8" and len(each.shape) == 3:
                return own._replace(is_transposed=each.shape[1:] == (k, n))
        return own  # No shape tells, so the weight lies as the model's own parameter does.

    def _by_role(self) -> dict[str, list[tuple[Slot, Stored]]]:
        by_role: dict[str, list[tuple[Slot, Stored]]] = {}
        for slot, stored in sorted(self.weights, key=lambda pair: pair[0].expert or 0):
            by_role.setdefault(slot.role, []).append((slot, stored))
        return by_role

    def read(self, reader: Reader, device: torch.device) -> dict[str, Parts]:
        """Returns "gate", "up" and "down", each contiguous and in memory of its own."""
        sides: dict[str, Parts] = {}
        for role, given in self._by_role().items():
            pieces = [reader.read(stored, self.stacking(slot, stored)) for slot, stored in given]
            parts = pieces[0] if given[0][0].expert is None else _stacked(pieces)
            del pieces
            sides |= self._halves(parts) if role == "gate_up" else {role: parts}
        return {
            name: parts._replace(
                weight=parts.weight.to(device),
                bias=None if parts.bias is None else parts.bias.to(device),
            )
            for name, parts in sides.items()
        }

    def _halves(self, parts: Parts) -> dict[str, Parts]:
        weight, bias, sides = parts.weight, parts.bias, {}
        for name, rows in self.architecture.halves().items():
            half = (
                weight[:, rows].clone()
                if isinstance(weight, NVFP4Tensor)
                else weight.rows(torch.arange(weight.shape[1], device=weight.device)[rows])
            )
            own_bias = None if bias is None else bias[:, rows].clone()
            sides[name] = parts._replace(weight=half, bias=own_bias)
        return sides


def _stacked(pieces: list[Parts]) -> Parts:
    weight: Weight
    if fp8 := [parts.weight for parts in pieces if isinstance(parts.weight, FP8Tensor)]:
        weight = FP8Tensor(torch.stack([w.data for w in fp8]), torch.stack([w.scale for w in fp8]))
    else:
        weight = stack(parts.weight for parts in pieces if isinstance(parts.weight, NVFP4Tensor))
    biases = [parts.bias for parts in pieces if parts.bias is not None]
    input_scale = None
    if known := [parts.input_scale for parts in pieces if parts.input_scale is not None]:
        largest = torch.stack(known).amax(0)  # This serves experts that calibration never reached.
        scales = [largest if p.input_scale is None else p.input_scale for p in pieces]
        input_scale = torch.cat(scales)
    return Parts(
        weight,
        input_scale,
        bias=torch.stack(biases) if biases else None,
        is_meant_to_quantize=any(parts.is_meant_to_quantize for parts in pieces),
    )
