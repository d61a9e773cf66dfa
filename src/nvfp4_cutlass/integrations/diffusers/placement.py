"""Places a checkpoint's tensors in a diffusers model, once they have the model's names."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from ...checkpoint.files import Checkpoint
from ...checkpoint.layers import readable_layers
from ...checkpoint.parsers import Parts
from ...checkpoint.reader import Reader, decoded_linear
from ...checkpoint.survey import Stored
from .. import placement
from ..sites import DenseSite
from .defaults import needs_float32
from .stand_ins import StandIn, as_if_float


class _Float32Site(DenseSite):
    """The model calls this layer in float32, which the kernels do not take, so it is decoded."""

    def build(
        self, reader: Reader, device: torch.device, activations: str, shared: dict[Any, Parts]
    ) -> torch.nn.Module:
        return decoded_linear(self._read(reader, shared), self.module.bias, self.dtype).to(device)


class Placement(placement.Placement):
    """Takes `state` as as_if_float made it, after any conversion to diffusers' names."""

    def __init__(
        self,
        model: Any,
        checkpoint: Checkpoint,
        state: Mapping[str, Any],
        needs_fp4: bool = True,
        **choices: str,
    ) -> None:
        self._model, self._state = model, state
        weights = [each.source.stored for each in state.values() if isinstance(each, StandIn)]
        super().__init__(checkpoint, weights, model.state_dict(), needs_fp4, **choices)
        self.float_keys = self._provided

    def _place_all(self, weights: list[Stored]) -> None:
        for key, value in self._state.items():
            if key not in self._shapes:
                self._unplaced[key] = [key]
            elif not isinstance(value, StandIn):
                self._provide(key, value.shape)
            elif key.endswith(".weight") and len(value.shape) == 2:
                self._add_site(key.removesuffix(".weight"), value)
            else:
                self._provided.add(key)  # Do not report it as missing too.
                self._refusals.add_layer(
                    value.source.stored.where,
                    "it is quantized, but is not the one weight of a module, which is not "
                    "supported",
                )

    def _add_site(self, name: str, weight: StandIn) -> None:
        is_linear = isinstance(self._model.get_submodule(name), torch.nn.Linear)
        kind = _Float32Site if is_linear and needs_float32(self._model, name) else DenseSite
        rows, stored = weight.rows(), weight.source.stored
        site = kind(self._model, name, None if rows is None else lambda _: ([stored], rows))
        site.weights.append(stored)
        self._sites[name] = site

    def _reportable(self, covered: set[str]) -> tuple[set[str], set[str]]:
        excused = self._model._keys_to_ignore_on_load_unexpected or ()
        unexpected = {key for key in self._unplaced if not any(re.search(p, key) for p in excused)}
        return self._shapes.keys() - covered, unexpected

    def set_dtype(self, dtype: torch.dtype) -> None:
        """Gives the layers their dtype, since from_single_file builds the model in float32."""
        for name, site in self._sites.items():
            site.dtype = torch.float32 if needs_float32(self._model, name) else dtype


def value_shapes(checkpoint: Checkpoint, **choices: str) -> dict[Stored, torch.Size]:
    """Returns the shape of each quantized weight, or raises ValueError if any cannot be read."""
    reader, weights = readable_layers(checkpoint, skip_unsupported=None, **choices)
    return {stored: reader.outline(stored).weight.shape for stored in weights}


def of_folder(
    model: Any, checkpoint: Checkpoint, needs_fp4: bool = True, **choices: str
) -> Placement:
    """Places a checkpoint whose tensors have diffusers' names already."""
    shapes = value_shapes(checkpoint, **choices) if needs_fp4 else {}
    entries = checkpoint.entries
    state = as_if_float(
        checkpoint, shapes, lambda key: entries[key].empty("meta"), model.state_dict()
    )
    return Placement(model, checkpoint, state, needs_fp4, **choices)
