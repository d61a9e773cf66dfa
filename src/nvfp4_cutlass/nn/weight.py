"""The NVFP4Tensor that a layer shows as its `.weight`."""

from typing import Any

import torch

from ..formats.tensor import NVFP4Tensor
from ..runtime.torch_private import pytree


class LayerWeight(NVFP4Tensor):
    """A view of a layer's buffers, with what transformers and peft ask of any `.weight`.

    The layer has checked the parts, so this is cheap enough to make for each call. A kept one
    would go stale when something swaps the buffers, as offloading and functional_call do.
    """

    __slots__ = ("dtype",)
    requires_grad = False

    def __init__(
        self,
        data: torch.Tensor,
        scales: torch.Tensor,
        global_scale: torch.Tensor,
        layout: str,
        dtype: torch.dtype,
    ) -> None:
        self._data, self._scales, self._global_scale = data, scales, global_scale
        self._layout = layout
        self.dtype = dtype  # of the activations: models cast their input to it

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "dtype": self.dtype}

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        if isinstance(state, dict):
            self.dtype = state["dtype"]


pytree.register_pytree_node(
    LayerWeight,
    lambda weight: (
        [NVFP4Tensor(weight.data, weight.scales, weight.global_scale, weight.layout)],
        None,
    ),
    lambda children, _: next(iter(children)),
)
torch.serialization.add_safe_globals([LayerWeight])
