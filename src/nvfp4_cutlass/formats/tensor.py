"""NVFP4Tensor: packed codes together with their scales."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..runtime.torch_private import pytree
from . import codes
from .dequantize import DEQUANTIZE
from .dtypes import CODE_DTYPES, FLOAT_DTYPES, SCALE_DTYPES, check_dtype, check_tensor, kind_of
from .indexing import row_keys
from .scale_layout import blocked_size, check_layout, from_blocked, to_blocked

LARGEST_K = 2**24  # keeps offsets within a row of scales in 32 bits
GlobalScale = torch.Tensor | float | None
_PICKLE_VERSION = 2


def check_multiplier(
    name: str, value: object, row_shape: Sequence[int], device: torch.device
) -> torch.Tensor | float:
    """Checks a number, one element or an array over `row_shape`, and returns the form to keep."""
    if not isinstance(value, torch.Tensor):
        if not isinstance(value, (float, numbers.Real)):  # torch 2.8 cannot trace a union
            raise TypeError(f"{name} must be a float or a float tensor, got {kind_of(value)}")
        return float(value)
    if value.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be a float or a float tensor, got {kind_of(value)}")
    if value.numel() != 1 and not (
        value.ndim == len(row_shape)
        and all(
            size == 1 or size == full for size, full in zip(value.shape, row_shape, strict=True)
        )
    ):
        shapes = f", or shape {list(row_shape)} with any sizes replaced by 1" if row_shape else ""
        raise ValueError(f"{name} must have one element{shapes}; got shape {list(value.shape)}")
    if value.device == device:
        return value
    if value.ndim == 0 and value.device.type == "cpu":  # as in torch, this counts as a number
        return float(value)
    raise ValueError(f"{name} is on {value.device}, but must be on {device} with the data")


class NVFP4Tensor:
    """A tensor whose values are e2m1 code x e4m3 block scale x global scale.

    The tensors given are wrapped, never copied, so writing to them changes this tensor.

    Args:
        data: uint8 or float4_e2m1fn_x2 [..., rows, K/2], the even element in the low nibble.
        scales: float8_e4m3fn, or its bits as uint8. Linear scales are [..., rows, K/16]; blocked
            ones may have any shape with the right byte count.
        global_scale: None, a float, a one-element tensor, or a tensor with data.ndim - 1
            dimensions, each 1 or full size.
        layout: "linear" or "blocked".
    """

    __slots__ = ("_data", "_global_scale", "_layout", "_scales")

    def __init__(
        self,
        data: torch.Tensor,
        scales: torch.Tensor,
        global_scale: GlobalScale = None,
        layout: str = "linear",
    ) -> None:
        self._data, self._scales, self._layout = data, scales, layout
        _check_parts(data, scales, layout)
        if global_scale is not None:
            global_scale = check_multiplier(
                "global_scale", global_scale, data.shape[:-1], data.device
            )
        self._global_scale = global_scale

    @property
    def data(self) -> torch.Tensor:
        return self._data

    @property
    def scales(self) -> torch.Tensor:
        return self._scales

    @property
    def global_scale(self) -> GlobalScale:
        return self._global_scale

    @property
    def layout(self) -> str:
        return self._layout

    @property
    def shape(self) -> torch.Size:
        """Returns the logical shape, [..., rows, K]."""
        return torch.Size([*self._data.shape[:-1], self._data.shape[-1] * 2])

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def ndim(self) -> int:
        return self._data.ndim

    @property
    def nbytes(self) -> int:
        """Returns the bytes of the data, the scales, and a global scale that is a tensor."""
        return sum(part.nbytes for part in self._parts()[:3] if part is not None)

    def __getitem__(self, key: object) -> "NVFP4Tensor":
        """Indexes batches and rows with ints and slices.

        The result is a view, except for rows of blocked scales that have a step or do not start at
        a multiple of 128.
        """
        keys = row_keys(key, self.shape)
        scale = self.global_scale
        if isinstance(scale, torch.Tensor) and scale.numel() != 1:
            # An axis along which the scale repeats has a size of 1, and keeps it.
            pairs = zip(keys, scale.shape, strict=True)
            scale = scale[
                tuple(
                    k if size != 1 else 0 if isinstance(k, int) else slice(None)
                    for k, size in pairs
                )
            ]
        data = self.data[keys]
        if self.layout == "linear" or not keys:
            return NVFP4Tensor(data, self.scales[keys], scale, self.layout)
        (*lead, rows, cols), (*batches, wanted) = _scale_shape(self._data), keys
        blocked = self.scales.reshape(*lead, blocked_size(rows, cols))[tuple(batches)]
        if isinstance(wanted, slice):
            start, stop, step = wanted.indices(rows)
            if step == 1 and start % 128 == 0:  # whole bands of the blocked layout
                span = slice(blocked_size(start, cols), blocked_size(max(start, stop), cols))
                return NVFP4Tensor(data, blocked[..., span], scale, "blocked")
        linear = from_blocked(blocked, rows, cols)
        return NVFP4Tensor(data, linear[..., wanted, :], scale).to_layout("blocked")

    def clone(self) -> "NVFP4Tensor":
        """Returns a contiguous copy that shares no memory with this tensor."""

        def copy(part: torch.Tensor) -> torch.Tensor:  # torch cannot copy a strided float4 tensor
            plain = part.view(torch.uint8).clone(memory_format=torch.contiguous_format)
            return plain.view(part.dtype)

        scale = self._global_scale
        scale = scale.clone() if isinstance(scale, torch.Tensor) else scale
        return NVFP4Tensor(copy(self._data), copy(self._scales), scale, self._layout)

    def _parts(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, float, str]:
        """Returns the data, scales, global scale as a tensor times a number, and the layout."""
        scale = self._global_scale
        if isinstance(scale, float):
            return self._data, self._scales, None, scale, self._layout
        return self._data, self._scales, scale, 1.0, self._layout

    def __getstate__(self) -> dict[str, Any]:
        # As bytes, because pickle cannot load a float8 or float4 tensor.
        return {
            "version": _PICKLE_VERSION,
            "data": self._data.view(torch.uint8),
            "scales": self._scales.view(torch.uint8),
            "dtypes": (self._data.dtype, self._scales.dtype),
            "global_scale": self._global_scale,
            "layout": self._layout,
        }

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, tuple):  # version 1 is Python's default: (None, the slots by name)
            for name, value in state[1].items():
                setattr(self, name, value)
            return
        if state["version"] != _PICKLE_VERSION:
            raise ValueError(
                f"this NVFP4Tensor was pickled in format {state['version']}, but this release "
                f"reads only 1 and {_PICKLE_VERSION}; upgrade nvfp4-cutlass"
            )
        self._data = state["data"].view(state["dtypes"][0])
        self._scales = state["scales"].view(state["dtypes"][1])
        self._global_scale, self._layout = state["global_scale"], state["layout"]

    def __repr__(self) -> str:
        return (
            f"NVFP4Tensor(shape={list(self.shape)}, layout={self.layout!r}, device={self.device})"
        )

    def to(self, device: torch.device | str | int) -> "NVFP4Tensor":
        if isinstance(device, torch.dtype):
            raise TypeError(f"device must be a device; to get {device}, call dequantize({device})")
        # torch cannot copy a strided float4 tensor.
        data = self._data.view(torch.uint8).to(device).view(self._data.dtype)
        scale = self._global_scale
        if isinstance(scale, torch.Tensor):
            scale = scale.to(device)
        return NVFP4Tensor(data, self._scales.to(device), scale, self._layout)

    def to_layout(self, layout: str) -> "NVFP4Tensor":
        """Returns the same values with their scales in `layout`. The data is shared."""
        check_layout(layout)
        if layout == self._layout:
            return self
        *lead, rows, cols = _scale_shape(self._data)
        if layout == "blocked":
            scales = to_blocked(self._scales.reshape(*lead, rows, cols))
        else:
            blocked = self._scales.reshape(*lead, blocked_size(rows, cols))
            scales = from_blocked(blocked, rows, cols).view(*self._data.shape[:-1], cols)
        return NVFP4Tensor(self._data, scales, self._global_scale, layout)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Returns the values, computed in float32 (float64 if asked for) and rounded to `dtype`."""
        check_dtype("dtype", dtype, FLOAT_DTYPES)
        data, scales, array, number, layout = self._parts()
        tensors = (data, scales, None if array is None else array.detach())
        values: torch.Tensor = DEQUANTIZE.call(tensors, number, (layout, dtype))
        return values

    def validate(self) -> None:
        """Raises ValueError if a scale is NaN, infinite or negative. Waits for the GPU."""
        bits = self.to_layout("linear").scales.view(torch.uint8)
        bad = bits >= 0x7F
        if bad.any():
            first = torch.unravel_index(bad.flatten().to(torch.uint8).argmax(), bad.shape)
            byte = int(bits[first])
            raise ValueError(
                f"scales must be finite and not negative, but {int(bad.sum())} are not; the first, "
                f"at {[int(i) for i in first]}, is {'NaN' if byte & 0x7F == 0x7F else 'negative'} "
                f"(byte {byte:#04x})"
            )
        if self._global_scale is not None:
            scale = torch.as_tensor(self._global_scale).flatten()
            wrong = scale[~(scale.isfinite() & (scale >= 0))]
            if wrong.numel():
                raise ValueError(
                    f"global_scale must be finite and not negative, got {float(wrong[0])}"
                )


def _scale_shape(data: torch.Tensor) -> tuple[int, ...]:
    """Returns the shape [..., rows, cols] of the linear scales. A vector counts as one row."""
    return (*(data.shape[:-1] or (1,)), data.shape[-1] * 2 // codes.BLOCK)


def _check_parts(data: torch.Tensor, scales: torch.Tensor, layout: str) -> None:
    check_layout(layout)
    check_tensor("data", data, CODE_DTYPES)
    check_tensor("scales", scales, SCALE_DTYPES)
    if data.ndim == 0 or data.shape[-1] * 2 % codes.BLOCK or data.shape[-1] * 2 > LARGEST_K:
        raise ValueError(
            f"data must have shape [..., rows, K/2] with K a multiple of 16, at most {LARGEST_K}; "
            f"got {list(data.shape)}"
        )
    if scales.device != data.device:
        raise ValueError(f"scales are on {scales.device}, but data is on {data.device}")
    *lead, rows, cols = _scale_shape(data)
    if layout == "linear":
        if scales.shape != (*data.shape[:-1], cols):
            raise ValueError(
                f"scales must have shape {[*data.shape[:-1], cols]} for data of shape "
                f"{list(data.shape)} in the linear layout, got {list(scales.shape)}"
            )
        return
    needed = math.prod(lead) * blocked_size(rows, cols)
    if scales.numel() != needed:
        raise ValueError(
            f"scales must hold {needed} bytes for data of shape {list(data.shape)} in the blocked "
            f"layout, got {scales.numel()}"
        )
    if not scales.is_contiguous() and _is_permuted(scales):
        raise ValueError(
            "blocked scales are a permuted view, so their order in memory and their logical order "
            "differ and either could be meant. Permute them back, or call .contiguous()"
        )


def _is_permuted(tensor: torch.Tensor) -> bool:
    strides = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    strides = [step for step in strides if step]
    return strides != sorted(strides, reverse=True)


def _flatten(tensor: NVFP4Tensor) -> tuple[list[Any], tuple[str, float | None]]:
    scale = tensor.global_scale
    if scale is None or isinstance(scale, float):
        return [tensor.data, tensor.scales], (tensor.layout, scale)
    return [tensor.data, tensor.scales, scale], (tensor.layout, None)


def _flatten_with_keys(tensor: NVFP4Tensor) -> tuple[list[Any], Any]:
    leaves, context = _flatten(tensor)
    keys = map(pytree.GetAttrKey, ("data", "scales", "global_scale"))
    return list(zip(keys, leaves, strict=False)), context


def _unflatten(leaves: Iterable[Any], context: tuple[str, float | None]) -> NVFP4Tensor:
    # No checks: tree_map may put anything in the leaves.
    tensor = object.__new__(NVFP4Tensor)
    tensor._data, tensor._scales, *array = leaves
    tensor._global_scale = array[0] if array else context[1]
    tensor._layout = context[0]
    return tensor


pytree.register_pytree_node(
    NVFP4Tensor,
    _flatten,
    _unflatten,
    serialized_type_name="nvfp4_cutlass.NVFP4Tensor",
    flatten_with_keys_fn=_flatten_with_keys,
)
torch.serialization.add_safe_globals([NVFP4Tensor])
