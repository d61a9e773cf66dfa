"""What layers with frozen NVFP4 weights share."""

from collections.abc import Callable
from typing import Any

import torch

from ..tuning.models import KernelLayer
from . import checks, sharing


class FrozenLayer(KernelLayer):
    """Its buffers move but never change type, and its state dict is checked before it loads."""

    _buffers: dict[str, Any]
    # Whether its producer meant its input to be quantized, however we run it. Saving says so again.
    is_meant_to_quantize = False

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Behind .to(), .half() and the like."""
        frozen = {id(buffer) for buffer in self._buffers.values()}

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in frozen and (probe := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(probe.device)
            return fn(tensor)

        return super()._apply(convert, recurse)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        sharing.note_borrowed(self)  # layers that are copied together still share what they did

    def _held(self) -> dict[str, torch.Tensor]:
        """Tensors with the names, types and shapes of the state dict's."""
        return {name: t for name, t in (self._buffers | self._parameters).items() if t is not None}

    def _optional_scales(self) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of the scales that a state dict may bring to a layer without them."""
        return {}

    def _adapt_state(self, state: dict[str, Any], prefix: str) -> None:
        """Fits a checked state dict to our buffers, if they differ."""

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        version = torch.tensor(checks.FORMAT_VERSION, dtype=torch.int32)
        destination[prefix + "format_version"] = version

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        # Module.load_state_dict hands us a copy of the dict, which we may change.
        held = self._held()
        device = next(self.buffers()).device
        added = {
            name: torch.empty(shape, dtype=torch.float32, device=device)
            for name, shape in self._optional_scales().items()
            if name not in held and prefix + name in state_dict
        }
        held |= added
        given = {
            n: state_dict[prefix + n] for n in (*held, "format_version") if prefix + n in state_dict
        }
        try:
            checks.check_state(given, held)
        except ValueError as error:
            error_msgs.append(f"layer {prefix[:-1]!r}: {error}")
            return
        for name, buffer in added.items():
            self.register_buffer(name, buffer)
        for name, value in given.items():
            # One of the two may be by row.
            if name.endswith("_global_scale") and value.shape != held[name].shape:
                setattr(self, name, held[name].new_empty(value.shape))
        self._adapt_state(state_dict, prefix)
        if not local_metadata.get("assign_to_params_buffers"):
            for name, tensor in (self._buffers | self._parameters).items():
                if tensor is not None and prefix + name in state_dict:
                    sharing.make_writable(self, name)
        if state_dict.pop(prefix + "format_version", None) is None and strict:
            missing_keys.append(prefix + "format_version")
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
