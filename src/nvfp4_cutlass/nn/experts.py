"""NVFP4Experts."""

from collections.abc import Callable
from typing import Any

import torch

from ..dispatch.selection import scale_layout_for
from ..formats.codes import BLOCK
from ..formats.dtypes import FLOAT_TYPES, HALF_DTYPES
from ..formats.tensor import NVFP4Tensor
from ..kernels.activation import ClampedSwiGLU, as_options
from ..kernels.base.call import Problem
from ..ops import arguments
from ..ops.moe import MOE, check_experts
from ..runtime.device import gpu_of
from ..runtime.torch_private import may_autocast
from . import sharing
from .frozen import FrozenLayer

_PARTS = ("data", "scales", "global_scale")
_SIDES = ("gate", "up", "down")
# In the order of the operator's table.
_BUFFERS = [f"{side}_{part}" for side in _SIDES for part in _PARTS] + [f"{s}_bias" for s in _SIDES]


def _scales_in(weight: NVFP4Tensor, layout: str) -> torch.Tensor:
    return weight.to_layout(layout).scales.view(torch.uint8).detach()


class NVFP4Experts(FrozenLayer):
    """The experts of one layer, frozen. Called as (x, topk_ids, topk_weights); see moe.

    Codes are shared, not copied, and so are scales that are in the layout that the GPU reads. x may
    be [..., H], with [..., k] routing.
    """

    _layout = "linear"  # of the scales; the state dict's are always linear

    def __init__(
        self,
        gate: NVFP4Tensor | None,
        up: NVFP4Tensor,
        down: NVFP4Tensor,
        *,
        activation: str | ClampedSwiGLU = "silu",
        activations: str = "16bit",
        gate_bias: torch.Tensor | None = None,
        up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
    ) -> None:
        super().__init__()
        given = {"up": up, "down": down} if gate is None else {"gate": gate, "up": up, "down": down}
        for name, tensor in given.items():
            if not isinstance(tensor, NVFP4Tensor):
                raise arguments.not_nvfp4(name, tensor)
        biases = {"gate": gate_bias, "up": up_bias, "down": down_bias}
        self.num_experts, self.intermediate_size, self.hidden_size = check_experts(given, biases)
        as_options(activation, gate is not None)
        arguments.check_mode(activations)
        self.activation, self._activations = activation, activations
        self._layout = scale_layout_for(gpu_of(up.device), activations, True)
        held = {f"{s}_bias": bias.detach() for s, bias in biases.items() if bias is not None}
        for side, tensor in given.items():
            scale = 1.0 if tensor.global_scale is None else tensor.global_scale
            scale = torch.as_tensor(scale, dtype=torch.float32, device=tensor.device)
            held[f"{side}_data"] = tensor.data.view(torch.uint8).detach()
            held[f"{side}_scales"] = _scales_in(tensor, self._layout)
            held[f"{side}_global_scale"] = scale.detach().clone()
        for name in _BUFFERS:
            if name in held and held[name].device != up.device:
                raise ValueError(f"{name} is on {held[name].device}, but up is on {up.device}")
            self.register_buffer(name, held.get(name))
        sharing.note_borrowed(self)

    def _side(self, side: str) -> NVFP4Tensor:
        data, scales, global_scale = (self._buffers[f"{side}_{part}"] for part in _PARTS)
        return NVFP4Tensor(data, scales, global_scale, self._layout)

    def _sides(self) -> dict[str, NVFP4Tensor]:
        return {s: self._side(s) for s in _SIDES if self._buffers[f"{s}_data"] is not None}

    @property
    def activations(self) -> str:
        return self._activations

    @activations.setter
    def activations(self, activations: str) -> None:
        arguments.check_mode(activations)
        self._activations = activations
        self._arrange_scales()

    @property
    def gate(self) -> NVFP4Tensor | None:
        return None if self._buffers["gate_data"] is None else self._side("gate")

    @property
    def up(self) -> NVFP4Tensor:
        return self._side("up")

    @property
    def down(self) -> NVFP4Tensor:
        return self._side("down")

    def forward(
        self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor
    ) -> torch.Tensor:
        if isinstance(x, torch.Tensor):
            if may_autocast() and torch.is_autocast_enabled(x.device.type):
                x = x.to(torch.get_autocast_dtype(x.device.type))
            if x.ndim > 2:
                ids, weights = (t.flatten(0, -2) for t in (topk_ids, topk_weights))
                return self.forward(x.flatten(0, -2), ids, weights).view(x.shape)
        buffers = self._buffers
        activation = as_options(self.activation, buffers["gate_data"] is not None)
        result: torch.Tensor = MOE.call(
            (x, *[buffers[name] for name in _BUFFERS], topk_ids, topk_weights, None),
            None,
            (1.0, 1.0, 1.0, *[self._layout] * 3, *activation, self._activations == "nvfp4"),
        )
        return result

    def _problems(self, dtype: torch.dtype) -> list[Problem]:
        if dtype not in HALF_DTYPES:
            return []
        kind = "nvfp4" if self.activations == "nvfp4" else FLOAT_TYPES[dtype].name
        features = frozenset(["gate"] * (self._buffers["gate_data"] is not None))
        first = Problem(1, self.intermediate_size, self.hidden_size, 1, kind, dtype, features)
        return [first.as_expert_layer(self.num_experts, top_k=1)]

    def _arrange_scales(self) -> None:
        wanted = scale_layout_for(gpu_of(self._buffers["up_data"].device), self._activations, True)
        if wanted != self._layout:
            sides = self._sides()
            self._buffers.update({f"{s}_scales": _scales_in(w, wanted) for s, w in sides.items()})
            self._layout = wanted

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._arrange_scales()
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._layout != "linear":
            for side, weight in self._sides().items():
                destination[f"{prefix}{side}_scales"] = _scales_in(weight, "linear")

    def _held(self) -> dict[str, torch.Tensor]:
        held = super()._held()
        for side, weight in self._sides().items():
            shape = (*weight.shape[:2], weight.shape[2] // BLOCK)
            held[f"{side}_scales"] = held[f"{side}_scales"].new_empty(()).expand(shape)
        return held

    def _optional_scales(self) -> dict[str, tuple[int, ...]]:
        return {f"{side}_input_scale": (self.num_experts,) for side in self._sides()}

    def _adapt_state(self, state: dict[str, Any], prefix: str) -> None:
        for side in _SIDES:
            if self._layout != "linear" and (name := f"{prefix}{side}_scales") in state:
                stored = NVFP4Tensor(state[f"{prefix}{side}_data"], state[name])
                state[name] = _scales_in(stored, self._layout)

    def _load_from_state_dict(self, *args: Any, **keywords: Any) -> None:
        super()._load_from_state_dict(*args, **keywords)
        self._arrange_scales()  # assigning may have changed the device

    def extra_repr(self) -> str:
        names = ("num_experts", "hidden_size", "intermediate_size", "activation", "activations")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
