"""RoutedExperts: what both kinds of expert layer show to peft.

peft finds experts by the names of the stacked float parameters that transformers gives them, such
as `down_proj`. So a layer that replaces such a module keeps an empty parameter under each name, and
then any config, `"all-linear"` or a regex included, targets what it would on the 16-bit model.
"""

from typing import Any

import torch

from ..ops.expert_steps import LowRank
from . import checks, peft_hook

_NAMES = ("gate_up_proj", "up_proj", "down_proj")


class RoutedExperts(torch.nn.Module):
    """Is called as (x, topk_ids, topk_weights), and by peft's wrappers with `updates` too."""

    predecessor: Any  # This is the module that was replaced, without its weights. It is no child.
    num_experts: int

    def _shapes(self) -> dict[str, torch.Size]:
        """Returns [E, N, K] for "up", "down" and any "gate"."""
        raise NotImplementedError

    def stand_in_for(self, module: torch.nn.Module) -> None:
        """Lets peft adapt this layer as it would transformers' `module`."""
        vars(self)["predecessor"] = module
        device = next(self.buffers()).device
        for name in ("gate_up_proj" if "gate" in self._shapes() else "up_proj", "down_proj"):
            empty = torch.empty(0, dtype=torch.float32, device=device)
            self._parameters.setdefault(name, torch.nn.Parameter(empty, requires_grad=False))
        peft_hook.install()

    @property
    def stand_ins(self) -> list[str]:
        return [name for name in _NAMES if name in self._parameters]

    @property
    def is_transposed(self) -> bool:
        """Returns what peft would read from the replaced module, to orient its factors."""
        return getattr(vars(self).get("predecessor"), "is_transposed", False)

    @property
    def _stacks_transposed(self) -> bool:
        """Returns whether the floats were [E, K, N]. Llama 4's were, and do not say so."""
        return getattr(self.predecessor, "is_transposed", True)

    def stacked_shape(self, name: str) -> tuple[int, int, int]:
        """Returns the shape of the float parameter that `name` stands in for."""
        count, n, k = self._shapes()["down" if name == "down_proj" else "up"]
        n *= 2 if name == "gate_up_proj" else 1
        return (count, k, n) if self._stacks_transposed else (count, n, k)

    def low_rank(
        self, name: str, left: torch.Tensor, right: torch.Tensor, scaling: float
    ) -> LowRank:
        """Returns the update that adds scaling * left @ right to the float parameter `name`."""
        a, b = (left, right) if self._stacks_transposed else (right.mT, left.mT)
        if name != "gate_up_proj":
            return LowRank(a, {name.removesuffix("_proj"): b}, scaling)
        if getattr(self.predecessor, "is_concatenated", True):
            gate, up = b.chunk(2, -1)
        else:
            gate, up = b[..., ::2], b[..., 1::2]
        return LowRank(a, {"gate": gate, "up": up}, scaling)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "predecessor" in state:  # This process may not have the hook yet.
            self.stand_in_for(self.predecessor)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        """Lists the stand-ins, since offloading looks up each parameter in the state dict.

        They become empty bytes, which our loader skips if someone writes them to a file.
        """
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in () if keep_vars else self.stand_ins:
            destination[prefix + name] = getattr(self, name).new_empty(0, dtype=torch.uint8)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        if stray := checks.stray_adapter(state_dict, prefix):
            rest[-1].append(stray)
            return
        # The stand-ins hold nothing, so a state dict may lack them.
        given = (value for key, value in state_dict.items() if key.startswith(prefix))
        device = next((v.device for v in given if isinstance(v, torch.Tensor) and v.ndim), None)
        for name in self.stand_ins:
            if prefix + name not in state_dict or state_dict[prefix + name].numel() == 0:
                state_dict[prefix + name] = getattr(self, name).new_empty(0, device=device)
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
