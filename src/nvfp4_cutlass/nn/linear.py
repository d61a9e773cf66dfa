"""NVFP4Linear."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from .. import dispatch, registration
from ..formats.quantize import INPUT_DTYPES, quantize
from ..formats.tensor import NVFP4Tensor, kind_of
from ..functional import gemm
from ..gpu import gpu_of
from . import quantized_input
from .weight import LayerWeight

FORMAT_VERSION = 1  # of the state_dict
_FIRST_BLOCKED_ARCH = 100


def check_activations(activations: object) -> None:
    if activations not in ("16bit", "nvfp4"):
        raise ValueError(f"activations must be '16bit' or 'nvfp4', got {activations!r}")


def check_format_version(version: torch.Tensor) -> None:
    if not version.is_meta and version.flatten().tolist() != [FORMAT_VERSION]:
        raise ValueError(
            f"format_version is {version.tolist()}, but this release reads only {FORMAT_VERSION}; "
            "upgrade nvfp4-cutlass"
        )


# peft adapts only subclasses of torch's Linear.
class NVFP4Linear(torch.nn.Linear):
    """x @ weight.T + bias, with a frozen NVFP4 weight. Gradients reach x and the bias.

    Args:
        weight: [N, K]. Its data is shared, not copied.
        bias: [N].
        activations: "16bit", or "nvfp4" to quantize the input too.
        input_scale: the calibrated global scale of a quantized input. Without one, each call
            fits its own.
        pre_quant_scale: [K]; multiplies the input first.
    """

    _buffers: dict[str, Any]
    weight_data: torch.Tensor
    weight_scales: torch.Tensor
    weight_global_scale: torch.Tensor
    input_scale: torch.Tensor | None
    pre_quant_scale: torch.Tensor | None
    bias: torch.nn.Parameter | None  # type: ignore[assignment]
    is_shard = False

    def __init__(
        self,
        weight: NVFP4Tensor,
        bias: torch.Tensor | None = None,
        *,
        activations: str = "16bit",
        input_scale: torch.Tensor | float | None = None,
        pre_quant_scale: torch.Tensor | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)  # Linear's would allocate a dense weight
        if not isinstance(weight, NVFP4Tensor):
            raise TypeError(
                f"weight must be an NVFP4Tensor (see from_linear), got {kind_of(weight)}"
            )
        if len(weight.shape) != 2:
            raise ValueError(f"weight must have shape [N, K], got {list(weight.shape)}")
        self.out_features, self.in_features = weight.shape
        self.split_sizes: tuple[int, ...] = (self.out_features,)
        self.activations = activations
        device = weight.device
        if bias is not None:
            _check_vector("bias", bias, self.out_features, device)
            bias = (
                bias if isinstance(bias, torch.nn.Parameter) else torch.nn.Parameter(bias.detach())
            )
        if pre_quant_scale is not None:
            _check_vector("pre_quant_scale", pre_quant_scale, self.in_features, device)
            pre_quant_scale = _as_buffer(pre_quant_scale, device)
        if input_scale is not None:
            input_scale = _checked_input_scale(input_scale, device)
        global_scale = 1.0 if weight.global_scale is None else weight.global_scale
        self.register_buffer("weight_data", weight.data.view(torch.uint8).contiguous())
        self.register_buffer("weight_scales", _scales_in(weight, _layout_for(device)))
        self.register_buffer("weight_global_scale", _as_buffer(global_scale, device))
        self.register_buffer("input_scale", input_scale)
        self.register_buffer("pre_quant_scale", pre_quant_scale)
        self.register_parameter("bias", bias)
        self._dtype: torch.dtype = getattr(
            weight, "dtype", torch.bfloat16 if bias is None else bias.dtype
        )

    @staticmethod
    def from_linear(linear: torch.nn.Linear, *, activations: str = "16bit") -> "NVFP4Linear":
        """Quantizes a float layer, which stays as it is."""
        if not isinstance(linear, torch.nn.Linear) or isinstance(linear, NVFP4Linear):
            raise TypeError(f"linear must be a float torch.nn.Linear, got {kind_of(linear)}")
        check_quantizable(linear)
        bias = linear.bias
        if bias is not None:
            bias = torch.nn.Parameter(bias.detach().clone(), bias.requires_grad)
        layer = NVFP4Linear(quantize(linear.weight), bias, activations=activations)
        layer._dtype = linear.weight.dtype
        return layer.train(linear.training)

    @staticmethod
    def fuse(layers: Iterable["NVFP4Linear"]) -> "NVFP4Linear":
        """One layer in place of several that read the same input, such as q, k and v.

        Each keeps its global scale. `output.split(fused.split_sizes, -1)` parts the results.
        """
        parts = list(layers)
        _check_fusable(parts)
        first = parts[0]
        weight = NVFP4Tensor(
            torch.cat([part.weight_data for part in parts]),
            torch.cat([_scales_in(part.weight, "linear") for part in parts]),
            torch.cat([part.weight_global_scale.expand(part.out_features) for part in parts]),
        )
        bias = None
        if biases := [part.bias for part in parts if part.bias is not None]:
            pieces = [
                biases[0].new_zeros(part.out_features) if part.bias is None else part.bias
                for part in parts
            ]
            bias = torch.nn.Parameter(torch.cat(pieces).detach(), biases[0].requires_grad)
        # The largest calibrated scale saturates for none of the parts.
        calibrated = [part.input_scale for part in parts if part.input_scale is not None]
        fused = NVFP4Linear(
            weight,
            bias,
            activations=first.activations,
            input_scale=torch.cat(calibrated).max() if calibrated else None,
            pre_quant_scale=first.pre_quant_scale,
        )
        fused.split_sizes, fused._dtype = tuple(part.out_features for part in parts), first._dtype
        return fused

    @property
    def weight(self) -> LayerWeight:  # type: ignore[override]
        buffers = self._buffers  # Module.__getattr__ takes a microsecond for each
        return LayerWeight(
            buffers["weight_data"],
            buffers["weight_scales"],
            buffers["weight_global_scale"],
            self._dtype,
        )

    @property
    def activations(self) -> str:
        return self._activations

    @activations.setter
    def activations(self, activations: str) -> None:
        check_activations(activations)
        self._activations = activations

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x, bias = self._prepared(input), self._parameters["bias"]
        buffers = self._buffers
        if self._activations != "16bit":
            return quantized_input.multiply(x, buffers["input_scale"], self.weight, bias, x.dtype)
        # What gemm would do, less its unpacking: decoding a token is bound by the host.
        data, scales = buffers["weight_data"], buffers["weight_scales"]
        tensors = (x, None, None, data, scales, buffers["weight_global_scale"], None, bias, None)
        if not registration.can_bypass(tensors):
            return gemm(x, self.weight, bias=bias)
        layout = "linear" if scales.ndim == 2 else "blocked"
        return dispatch.multiply(tensors, 1.0, (False, "linear", layout, None, "auto", None))

    def _prepared(self, x: torch.Tensor) -> torch.Tensor:
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"input must be a float tensor, got {kind_of(x)}")
        if x.ndim == 0 or x.shape[-1] != self.in_features:
            raise ValueError(
                f"input must have shape [..., {self.in_features}], got {list(x.shape)}"
            )
        if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        scale = self._buffers["pre_quant_scale"]
        return x if scale is None else (x * scale).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activations={self.activations!r}"

    def reset_parameters(self) -> None:
        raise TypeError("an NVFP4Linear's weight is frozen; make a new layer with from_linear")

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Behind .to(), .half() and the like. Our buffers move, but never change type."""
        frozen = {id(buffer) for buffer in self._buffers.values()}

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in frozen and (probe := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(probe.device)
            return fn(tensor)

        self._dtype = fn(self.weight_data.new_empty(0, dtype=self._dtype)).dtype
        super()._apply(convert, recurse)
        self._arrange_scales()
        return self

    def _arrange_scales(self) -> None:
        layout = _layout_for(self.weight_data.device)
        if layout != self.weight.layout:
            self.weight_scales = _scales_in(self.weight, layout)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.weight.layout == "blocked":
            destination[prefix + "weight_scales"] = _scales_in(self.weight, "linear")
        destination[prefix + "format_version"] = torch.tensor(FORMAT_VERSION, dtype=torch.int32)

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
        try:
            self._adapt_state(state_dict, prefix)
        except ValueError as error:
            error_msgs.append(f"layer {prefix[:-1]!r}: {error}")
            return
        if state_dict.pop(prefix + "format_version", None) is None and strict:
            missing_keys.append(prefix + "format_version")
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        self._arrange_scales()

    def _adapt_state(self, state: dict[str, Any], prefix: str) -> None:
        """Checks a stored weight before any of it is copied, and fits it to our buffers."""
        if prefix + "format_version" in state:
            check_format_version(state[prefix + "format_version"])
        keys = [prefix + name for name in ("weight_data", "weight_scales", "weight_global_scale")]
        absent = [key for key in keys if key not in state]
        if len(absent) == len(keys):
            return
        if absent:
            raise ValueError(f"a weight's parts load only together, and {absent[0]} is missing")
        for name, buffer in self.named_buffers(recurse=False):
            if (given := state.get(prefix + name, buffer).dtype) != buffer.dtype:
                raise ValueError(f"{name} must be {buffer.dtype}, got {given}")
        data, scales, global_scale = (state[key] for key in keys)
        stored = NVFP4Tensor(data, scales, global_scale.to(data.device))
        if stored.shape != self.weight.shape:
            raise ValueError(
                f"the weight must have shape {list(self.weight.shape)}, got {list(stored.shape)}"
            )
        if not data.is_meta:
            stored.validate()
        state[keys[1]] = _scales_in(stored, self.weight.layout)
        if global_scale.shape != self.weight_global_scale.shape:  # one of the two is per row
            self.weight_global_scale = self.weight_global_scale.new_empty(global_scale.shape)


def check_quantizable(linear: torch.nn.Linear) -> None:
    weight = linear.weight
    if weight.dtype not in INPUT_DTYPES:
        raise TypeError(f"the weight must be float16, bfloat16 or float32, got {weight.dtype}")
    if weight.shape[1] % 16:
        raise ValueError(f"in_features must be a multiple of 16, got {weight.shape[1]}")
    has_values = weight.numel() and not weight.is_meta
    if has_values and not torch.stack(torch.aminmax(weight.detach())).isfinite().all():
        raise ValueError("the weight holds NaN or infinity")


def _layout_for(device: torch.device) -> str:
    gpu = gpu_of(device)
    return "blocked" if gpu is not None and gpu.arch >= _FIRST_BLOCKED_ARCH else "linear"


def _scales_in(weight: NVFP4Tensor, layout: str) -> torch.Tensor:
    """As bytes. Blocked scales are flat, which is how LayerWeight tells the layouts apart."""
    scales = weight.to_layout(layout).scales.view(torch.uint8).contiguous()
    return scales.flatten() if layout == "blocked" else scales


def _as_buffer(scale: torch.Tensor | float, device: torch.device) -> torch.Tensor:
    return torch.as_tensor(scale, dtype=torch.float32, device=device).detach().flatten().clone()


def _check_vector(name: str, vector: object, size: int, device: torch.device) -> None:
    if not isinstance(vector, torch.Tensor) or not vector.is_floating_point():
        raise TypeError(f"{name} must be a float tensor, got {kind_of(vector)}")
    if vector.shape != (size,):
        raise ValueError(f"{name} must have shape [{size}], got {list(vector.shape)}")
    if vector.device != device:
        raise ValueError(f"{name} is on {vector.device}, but must be on {device} with the weight")


def _checked_input_scale(scale: object, device: torch.device) -> torch.Tensor:
    if not isinstance(scale, torch.Tensor | float | int):
        raise TypeError(f"input_scale must be a float or a float tensor, got {kind_of(scale)}")
    buffer = _as_buffer(scale, device)
    if buffer.numel() != 1:
        raise ValueError(f"input_scale must have one element, got {buffer.numel()}")
    if not buffer.is_meta and not 0 < buffer.item() < torch.inf:
        raise ValueError(f"input_scale must be positive and finite, got {buffer.item()}")
    return buffer


def _check_fusable(parts: list[NVFP4Linear]) -> None:
    if not parts:
        raise ValueError("layers must not be empty")
    for part in parts:
        if not isinstance(part, NVFP4Linear):
            raise TypeError(f"layers must all be NVFP4Linear, got {kind_of(part)}")
        if part.is_shard:
            raise ValueError("layers must not be tensor-parallel shards; fuse first, then shard")
    shared: dict[str, list[object]] = {
        "in_features": [part.in_features for part in parts],
        "device": [str(part.weight.device) for part in parts],
        "activations": [part.activations for part in parts],
        "having an input_scale": [part.input_scale is not None for part in parts],
        "having a pre_quant_scale": [part.pre_quant_scale is not None for part in parts],
    }
    for name, values in shared.items():
        if len(set(values)) > 1:
            raise ValueError(f"layers must agree in {name}, got {values}")
    scales = [part.pre_quant_scale for part in parts if part.pre_quant_scale is not None]
    if not all(torch.equal(scale, scales[0]) for scale in scales):
        raise ValueError("layers must agree in pre_quant_scale, since they share one input")
