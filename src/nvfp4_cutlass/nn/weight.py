"""The NVFP4Tensor that a layer shows as its `.weight`."""

import torch
import torch.utils._pytree as pytree

from ..formats.tensor import NVFP4Tensor


class LayerWeight(NVFP4Tensor):
    """A view of a layer's buffers, with what transformers and peft ask of any `.weight`.

    The layer has checked the parts, so this is cheap enough to make for each call. A kept one
    would go stale when something swaps the buffers, as offloading and functional_call do.
    """

    __slots__ = ("dtype",)
    ndim = 2
    requires_grad = False

    def __init__(
        self,
        data: torch.Tensor,
        scales: torch.Tensor,
        global_scale: torch.Tensor,
        dtype: torch.dtype,
    ) -> None:
        self._data, self._scales, self._global_scale = data, scales, global_scale
        self._layout = "linear" if scales.ndim == 2 else "blocked"
        self.dtype = dtype  # of the activations: models cast their input to it


pytree.register_pytree_node(
    LayerWeight,
    lambda weight: (
        [NVFP4Tensor(weight.data, weight.scales, weight.global_scale, weight.layout)],
        None,
    ),
    lambda children, _: next(iter(children)),
)
