"""A plan is a call that was worked out once: what to allocate, and what to launch.

A plan holds sizes, strides and kernels. It holds no tensor and nothing derived from a tensor's
contents, so callers may overwrite or free their tensors at will.
"""

import ctypes
import functools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .. import jit
from .device import allocator
from .kernel import Struct, fields_of
from .memory import ceil_div
from .placeholders import NUMBER, address_of, locate, map_leaves, tensors_in
from .torch_private import current_stream

Tensors = tuple[torch.Tensor | None, ...]
_Run = Callable[[list[Any], Tensors], None]
_SCRATCH_ALIGNMENT = 512  # as torch's allocator gives


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Launch:
    """A kernel launch, whose `args` hold placeholders' addresses and perhaps NUMBER."""

    name: str
    entry: jit.Entry
    args: Struct

    def buffers(self) -> list[int]:
        packed = bytes(self.args)
        found = (
            _read(packed, at, "P") for at, _, code in _patchable(type(self.args)) if code == "P"
        )
        return [locate(address)[0] for address in found if address]


@dataclass(frozen=True)
class InTorch:
    """A call of function(*args), in which real tensors replace the placeholders."""

    function: Callable[..., object]
    args: tuple[object, ...]

    def buffers(self) -> list[int]:
        return [locate(address_of(view))[0] for view in tensors_in(self.args) if view.numel()]


Step = Launch | InTorch


class _View(NamedTuple):
    slot: int
    offset: int  # in elements
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


class Plan:
    """Runs steps on a call's tensors.

    Args:
        starts: for each of those tensors, where its placeholder starts within its buffer.
        fresh: the buffers that follow them: the results, and scratch, which has only a size.
        returned: the buffers to return.
    """

    __slots__ = ("_allocators", "_constants", "_displaced", "_gpu", "_returned", "_runs")

    def __init__(
        self,
        device: torch.device,
        starts: Sequence[int],
        fresh: Sequence[Result | int],
        steps: Sequence[Step],
        returned: Sequence[int],
    ) -> None:
        # A run's slots are the call's tensors, the results, and one allocation for all scratch.
        places = {buffer: (buffer, -start) for buffer, start in enumerate(starts)}
        results = {b: each for b, each in enumerate(fresh, len(starts)) if isinstance(each, Result)}
        places |= {buffer: (slot, 0) for slot, buffer in enumerate(results, len(starts))}
        sizes = {b: each for b, each in enumerate(fresh, len(starts)) if isinstance(each, int)}
        offsets, total = _arrange_scratch(sizes, steps)
        allocated = [*results.values(), *([Result((total,), torch.uint8)] if total else [])]
        slots = len(starts) + len(allocated)
        places |= {buffer: (slots - 1, offset) for buffer, offset in offsets.items()}

        linker = _Linker(device, places, slots)
        self._allocators = [allocator(*result, device) for result in allocated]
        self._runs = [linker.link(step) for step in steps]
        self._constants, self._displaced = linker.constants, linker.displaced
        self._gpu = device.index if device.type == "cuda" else None
        self._returned = operator.itemgetter(*(places[buffer][0] for buffer in returned))

    def run_on(self, tensors: Sequence[torch.Tensor], number: float | None = None) -> Any:
        """Runs the plan for a caller that keeps it, and has checked the tensors' geometry."""
        return self.run(tuple(tensors), [tensor.data_ptr() for tensor in tensors], number)

    def run(self, tensors: Tensors, values: list[Any], number: float | None) -> Any:
        """Runs the steps. `values` holds each tensor's address, and gains the other values."""
        for allocate in self._allocators:
            fresh = allocate()
            tensors += (fresh,)
            values.append(fresh.data_ptr())
        values += (
            NUMBER if number is None else number,
            0 if self._gpu is None else current_stream(self._gpu),
        )
        values += self._constants
        for index, slot in self._displaced:
            values[index] += values[slot]
        for run in self._runs:
            run(values, tensors)
        return self._returned(tensors)


class _Linker:
    """Makes steps into functions of a run's values: addresses, number, stream and constants."""

    def __init__(self, device: torch.device, places: dict[int, tuple[int, int]], slots: int):
        self._device, self._places = device, places
        self._number, self._stream = slots, slots + 1
        self.constants: list[object] = []
        self.displaced: list[tuple[int, int]] = []  # constants to which a slot's address is added

    def link(self, step: Step) -> _Run:
        return self._launch(step) if isinstance(step, Launch) else self._in_torch(step)

    def _constant(self, value: object) -> int:
        self.constants.append(value)
        return self._stream + len(self.constants)

    def _slot_and_offset(self, address: int) -> tuple[int, int]:
        buffer, offset = locate(address)
        slot, start = self._places[buffer]
        return slot, start + offset

    def _source(self, name: str, code: str, held: Any) -> int | None:
        """Returns the index of the value that a field takes at run time, or None if it is fixed."""
        if code == "f":
            return self._number if math.isnan(held) else None
        if name == "stream":
            return self._stream
        if not held:
            return None
        slot, offset = self._slot_and_offset(held)
        if offset == 0:
            return slot
        self.displaced.append((self._constant(offset), slot))
        return self.displaced[-1][0]

    def _launch(self, step: Launch) -> _Run:
        # The struct as runs of fixed bytes, with a field to fill between each two.
        packed, layout, sources, done = bytes(step.args), "", [], 0
        for at, field, code in _patchable(type(step.args)):
            if (source := self._source(field, code, _read(packed, at, code))) is not None:
                if at > done:
                    layout += f"{at - done}s"
                    sources.append(self._constant(packed[done:at]))
                layout += code
                sources.append(source)
                done = at + struct.calcsize(code)
        pack = struct.Struct(f"{layout}{len(packed) - done}s").pack
        pick = operator.itemgetter(*sources, self._constant(packed[done:]))
        name, entry = step.name, step.entry

        def launch(values: list[Any], _: Tensors) -> None:
            if failure := entry(pack(*pick(values))):
                raise launch_error(name, failure)

        return launch

    def _view(self, leaf: object) -> object:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if leaf.numel() == 0:  # it may lie nowhere
            return torch.empty(leaf.shape, dtype=leaf.dtype, device=self._device)
        slot, offset = self._slot_and_offset(address_of(leaf))
        return _View(slot, offset // leaf.element_size(), leaf.shape, leaf.stride(), leaf.dtype)

    def _in_torch(self, step: InTorch) -> _Run:
        function, args, number = step.function, map_leaves(self._view, step.args), self._number

        def call(values: list[Any], tensors: Any) -> None:
            def real(leaf: object) -> object:
                if isinstance(leaf, _View):
                    whole = tensors[leaf.slot].view(leaf.dtype)
                    start = whole.storage_offset() + leaf.offset
                    return whole.as_strided(leaf.shape, leaf.strides, start)
                return values[number] if isinstance(leaf, float) and math.isnan(leaf) else leaf

            function(*map_leaves(real, args))

        return call


def launch_error(name: str, failure: bytes) -> RuntimeError:
    return RuntimeError(f"{name} failed to launch: {failure.decode()}")


@functools.cache
def _patchable(kind: type[Struct]) -> list[tuple[int, str, str]]:
    """Returns the offset, name and format code of each pointer and float, nested ones too."""
    found = []
    for name, field, offset in fields_of(kind):
        if issubclass(field, Struct):
            found += [(offset + at, *rest) for at, *rest in _patchable(field)]
        elif field in (ctypes.c_void_p, ctypes.c_float):
            found.append((offset, name, field._type_))
    return found  # type: ignore[return-value]


def _read(packed: bytes, offset: int, code: str) -> Any:
    return struct.unpack_from(code, packed, offset)[0]


def _arrange_scratch(sizes: dict[int, int], steps: Sequence[Step]) -> tuple[dict[int, int], int]:
    """Returns each buffer's offset and the total. Room is reused after a buffer's last step."""
    if not sizes:
        return {}, 0
    uses = [[buffer for buffer in step.buffers() if buffer in sizes] for step in steps]
    last_use = {buffer: index for index, used in enumerate(uses) for buffer in used}
    offsets: dict[int, int] = {}
    live: list[int] = []
    for index, used in enumerate(uses):
        for buffer in used:
            if buffer in offsets:
                continue
            start = 0
            for other in sorted(live, key=offsets.__getitem__):
                if start + sizes[buffer] <= offsets[other]:
                    break
                end = offsets[other] + sizes[other]
                start = ceil_div(end, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
            offsets[buffer] = start
            live.append(buffer)
        live = [buffer for buffer in live if last_use[buffer] > index]
    total = max((start + sizes[buffer] for buffer, start in offsets.items()), default=0)
    return offsets, ceil_div(total, 8) * 8  # so that it can be viewed as any type
